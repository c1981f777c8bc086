"""Stack samples of a Python process."""

import json
import os
import re
import shutil
import signal
import subprocess
import sysconfig
import time

import psutil

from stallscope.harness.watchdog.collectors.base import EvidenceUnavailableError
from stallscope.reports.schema.evidence import StackSample, ThreadStack
from stallscope.reports.schema.frame import Frame

# Once Triton has compiled anything, SIGUSR1 no longer reaches faulthandler.
DUMP_SIGNAL = signal.SIGRTMIN + 3
_MAX_FRAMES = 100
_MAX_LINE_NUMBER = 10**6
_DUMPED_THREAD = re.compile(r"^(?:Current thread|Thread) (0x\w+).*\n((?:  .*\n)*)", re.M)
_CURRENT_THREAD = re.compile(r"^Current thread (0x\w+)", re.M)
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')


def read_py_spy_stacks(
    pid: int, timeout_seconds: float, pause: bool = False, native: bool = False
) -> StackSample:
    """`pause` and `native` stop the process, which can end the wait under investigation."""
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if not (program := shutil.which("py-spy", path=search_path)):
        raise EvidenceUnavailableError("py-spy is not installed")
    flags = ["--native"] if native else [] if pause else ["--nonblocking"]
    command = [program, "dump", "--json", *flags, "--pid", str(pid)]
    try:
        completed = subprocess.run(command, capture_output=True, timeout=timeout_seconds)
    except subprocess.TimeoutExpired:
        raise EvidenceUnavailableError(
            f"py-spy gave no answer within {timeout_seconds:g} s"
        ) from None
    if completed.returncode:
        raise EvidenceUnavailableError(
            "py-spy: " + completed.stderr.decode(errors="replace").partition("\n")[0]
        )
    dumped = json.loads(completed.stdout)
    if any(
        not 0 <= frame["line"] < _MAX_LINE_NUMBER for each in dumped for frame in each["frames"]
    ):
        raise EvidenceUnavailableError("py-spy: the stack changed while it was read")
    threads = [
        ThreadStack(
            name=thread["thread_name"] or "thread",
            thread_id=thread["os_thread_id"],
            holds_gil=thread["owns_gil"],
            frames=[
                Frame.create(frame["name"], frame["filename"], frame["line"])
                for frame in thread["frames"][:_MAX_FRAMES]
            ],
        )
        for thread in dumped
    ]
    threads.sort(key=lambda thread: thread.name != "MainThread" and thread.thread_id != pid)
    return StackSample(pid=pid, tool="py-spy --native" if native else "py-spy", threads=threads)


def request_faulthandler_dump(
    process: psutil.Process, descriptor: int, timeout_seconds: float
) -> StackSample:
    """Only for a process of ours that registered `DUMP_SIGNAL` to write to `descriptor`."""
    start = size = os.fstat(descriptor).st_size
    process.send_signal(DUMP_SIGNAL)
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        time.sleep(0.02)
        size, earlier = os.fstat(descriptor).st_size, size
        if start < size == earlier:
            break
    threads = _parse_dump(read_dump_from(start, descriptor))
    if not threads:
        raise EvidenceUnavailableError("the process did not answer the signal for a stack dump")
    return StackSample(pid=process.pid, tool="faulthandler", threads=threads)


def read_dump_from(start: int, descriptor: int) -> str:
    size = os.fstat(descriptor).st_size
    return os.pread(descriptor, size - start, start).decode(errors="replace")


def find_crash_frame(dump: str) -> str | None:
    """The innermost frame of the thread that died, or of the main one if that ran no Python."""
    current = _CURRENT_THREAD.search(dump)
    threads = _parse_dump(dump)
    crashed = [thread for thread in threads if current and thread.name == f"thread {current[1]}"]
    return next((thread.frames[0] for thread in crashed + threads if thread.frames), None)


def _parse_dump(dump: str) -> list[ThreadStack]:
    return [
        ThreadStack(
            name=f"thread {ident}",
            frames=[
                Frame.create(name, file, line) for file, line, name in _DUMPED_FRAME.findall(frames)
            ],
        )
        # The main thread is dumped last.
        for ident, frames in reversed(_DUMPED_THREAD.findall(dump))
    ]
