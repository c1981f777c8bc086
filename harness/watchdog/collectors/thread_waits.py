"""What each thread of a process waits for, read without attaching to it."""

import contextlib

from stallscope.harness.process.procfs import Thread, read_threads
from stallscope.harness.watchdog.deadlock.inspector import read_system_call
from stallscope.reports.schema.evidence import ThreadWait

UNREADABLE = "not readable"
_STATES = {
    "R": "running",
    "S": "sleeping",
    "D": "waiting for a device",
    "T": "stopped",
    "t": "in a debugger",
    "Z": "ended",
}


def read_thread_waits(pid: int) -> list[ThreadWait]:
    return [
        ThreadWait(
            pid=pid,
            thread_id=thread.id,
            name=thread.name,
            state=_STATES.get(thread.state, thread.state),
            wait="" if thread.state == "R" else _describe_wait(thread),
        )
        for thread in read_threads(pid)
    ]


def _describe_wait(thread: Thread) -> str:
    # `syscall` needs the right to trace, and not every kernel has either file.
    with contextlib.suppress(OSError, ValueError):
        if (call := read_system_call(thread)) and call.kind == "futex":
            timeout = "with a timeout" if call.has_timeout else "with no timeout"
            return f"a lock or condition (futex {call.arguments[0]:#x}), {timeout}"
    with contextlib.suppress(OSError):
        if (function := thread.read("wchan")) != "0":
            return function
    return UNREADABLE
