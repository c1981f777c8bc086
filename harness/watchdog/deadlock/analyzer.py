"""Proves a deadlock: every thread of a process tree is in a wait that only the tree could end.

A scan is not atomic, so one scan proves nothing. It gives a fingerprint of each thread's context
switch count. Two scans with the same fingerprint show that every thread slept between them.
"""

import hashlib
import re
import signal
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from stallscope.harness.process.procfs import Thread, read_open_files, read_status, read_threads
from stallscope.harness.process.tree import ProcessTree
from stallscope.harness.watchdog.deadlock.external_holders import require_no_external_holders
from stallscope.harness.watchdog.deadlock.inspector import (
    DeadlockNotProvenError,
    ProcessInspector,
    Wait,
    read_system_call,
)
from stallscope.harness.watchdog.deadlock.wait_graph import has_wait_cycle

_TERMINATION_SIGNALS = "INT TERM QUIT"
_INTERNAL_SIGNALS = "CHLD PIPE XFSZ ILL TRAP ABRT BUS FPE SEGV SYS"
# Importing readline installs a SIGWINCH handler. The C library reserves 32 and 33.
_IGNORED_HANDLERS = {signal.SIGWINCH, 32, 33} | {
    signal.Signals[f"SIG{name}"] for name in f"{_TERMINATION_SIGNALS} {_INTERNAL_SIGNALS}".split()
}
_CUDA_THREAD = re.compile(r"cuda(-EvtHandlr|[0-9a-f]+)")
_RECHECK_SECONDS = 2.0
# A full check reads every process of the machine, so it is limited to 1/10 of the time.
_FULL_CHECK_INTERVAL_FACTOR = 10
_SYSTEM_CALL_ATTEMPTS = 4


class DeadlockCheck(NamedTuple):
    fingerprint: str | None = None
    """Set when every thread is in a wait that only the tree or a signal could end."""
    no_proof_reason: str | None = None
    """With a fingerprint, it names a signal that the program may be waiting for."""
    has_cuda_threads: bool = False
    """The driver's threads were skipped, so the result holds only while the GPU is idle."""


@dataclass
class _Scan:
    markers: dict[int, object] = field(default_factory=dict)
    """By thread id, a value that changes if the thread runs."""
    waits: dict[int, tuple[int, Wait]] = field(default_factory=dict)
    """By thread id, the pid and the wait."""
    handled_signals: dict[int, set[int]] = field(default_factory=dict)
    has_cuda_threads: bool = False

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr(sorted(self.markers.items())).encode()).hexdigest()[:16]


class DeadlockAnalyzer:
    def __init__(
        self,
        tree: ProcessTree,
        own_signals: Collection[int] = (),
        idle_pipes: Collection[str] = (),
        may_await_shutdown: bool = False,
    ) -> None:
        """`own_signals` have stallscope's handlers. Readers of `idle_pipes` belong to a runtime.

        With `may_await_shutdown`, a wait without an owner may be one for SIGTERM or Ctrl-C.
        """
        self._tree = tree
        self._idle_pipes = frozenset(idle_pipes)
        self._ignored_handlers = _IGNORED_HANDLERS | set(own_signals)
        self._may_await_shutdown = may_await_shutdown
        self._gil_waiters: dict[int, tuple[int, int]] = {}
        self._last_check = DeadlockCheck()
        self._last_fingerprint: str | None = None
        self._next_full_check_time = 0.0

    def check_deadlock(self) -> DeadlockCheck:
        try:
            # A stale member list suffices to find a thread that is not blocked.
            pids = [each.pid for each in self._tree.get_members() if psutil.pid_exists(each.pid)]
            fingerprint = self._scan_threads(pids).fingerprint if pids else None
            now, is_unchanged = time.monotonic(), fingerprint == self._last_fingerprint
            if is_unchanged and now < self._next_full_check_time + _RECHECK_SECONDS:
                return self._last_check
            if now < self._next_full_check_time:
                raise DeadlockNotProvenError("its threads have just run")
            cpu_start = time.thread_time()
            self._last_check, self._last_fingerprint = self._run_full_check(), fingerprint
            cpu_seconds = time.thread_time() - cpu_start
            self._next_full_check_time = now + _FULL_CHECK_INTERVAL_FACTOR * cpu_seconds
            return self._last_check
        except DeadlockNotProvenError as error:
            reason = str(error)
        except PermissionError:
            reason = "its waits cannot be read by this user, who may not trace it"
        except (OSError, KeyError, ValueError) as error:
            detail = getattr(error, "strerror", None) or "unexpected format"
            reason = f"its waits cannot be read from /proc ({detail})"
        return DeadlockCheck(no_proof_reason=reason)

    def _run_full_check(self) -> DeadlockCheck:
        pids = [member.pid for member in self._tree.get_members(fresh=True)]
        scan = self._scan_threads(pids)
        parent_pids = {pid: int(read_status(Path(f"/proc/{pid}"))["PPid"]) for pid in pids}
        try:
            waiting_pids = {pid for pid, wait in scan.waits.values() if wait.is_for_child}
            if childless_pids := waiting_pids.difference(parent_pids.values()):
                raise DeadlockNotProvenError(f"process {min(childless_pids)} waits for a signal")
            waits = [wait for _, wait in scan.waits.values()]
            require_no_external_holders(waits, pids, set(scan.markers))
        except DeadlockNotProvenError as error:
            return DeadlockCheck(no_proof_reason=str(error))
        reason = self._describe_handlers(scan) or self._describe_shutdown_wait(scan, parent_pids)
        # A process may have started just before its parent went to sleep.
        if {member.pid for member in self._tree.get_members(fresh=True)} != set(pids):
            raise DeadlockNotProvenError("its processes are still starting or exiting")
        return DeadlockCheck(scan.fingerprint, reason, scan.has_cuda_threads)

    def _scan_threads(self, pids: list[int]) -> _Scan:
        scan = _Scan()
        for pid in pids:
            inspector = ProcessInspector(pid)
            for thread in read_threads(pid):
                if _CUDA_THREAD.fullmatch(thread.name) and thread.id != pid:
                    scan.has_cuda_threads = True
                elif thread.state == "Z":
                    scan.markers[thread.id] = "exited"
                else:
                    try:
                        marker, wait = self._read_wait(thread, inspector)
                    except DeadlockNotProvenError as error:
                        reason = f"thread {thread.id} of process {pid} {error}"
                        raise DeadlockNotProvenError(reason) from None
                    if thread.id == pid or not (wait.pipes and wait.pipes <= self._idle_pipes):
                        scan.markers[thread.id], scan.waits[thread.id] = marker, (pid, wait)
            if pid not in scan.markers:
                raise DeadlockNotProvenError(f"process {pid} has just exited, or cannot be read")
            scan.handled_signals[pid] = inspector.read_handled_signals()
        if not scan.waits:
            raise DeadlockNotProvenError("it has exited")
        return scan

    def _read_wait(self, thread: Thread, inspector: ProcessInspector) -> tuple[object, Wait]:
        """Returns a marker that changes if the thread advances, and its wait."""
        # A thread that requests the GIL wakes every 5 ms, but is blocked until the GIL switches.
        if known := self._gil_waiters.pop(thread.id, None):
            futex, switch_count = known
            if inspector.read_gil_switch_count(futex) == switch_count:
                self._gil_waiters[thread.id] = known
                return known, Wait(is_for_gil=True)
        for _ in range(_SYSTEM_CALL_ATTEMPTS):
            if call := read_system_call(thread):
                break
            time.sleep(0.001)
        if not call:
            raise DeadlockNotProvenError("is running")
        status = read_status(thread.directory)
        if int(status["TracerPid"]):
            raise DeadlockNotProvenError("is in a debugger")
        if call.kind == "futex" and call.has_timeout:
            futex = call.arguments[0]
            count = inspector.read_gil_switch_count(futex)
            # If it still waits after the count was read, it did not increment that count.
            if count is not None and read_system_call(thread) == call:
                self._gil_waiters[thread.id] = (futex, count)
                return (futex, count), Wait(is_for_gil=True)
        wait = inspector.classify_wait(call)
        if not status["State"].startswith("S"):
            raise DeadlockNotProvenError(f"is not asleep, but in state {status['State']}")
        return (call, status["voluntary_ctxt_switches"], status["nonvoluntary_ctxt_switches"]), wait

    def _describe_handlers(self, scan: _Scan) -> str | None:
        names = {known.value: known.name for known in signal.Signals}
        for pid, handled in scan.handled_signals.items():
            if numbers := sorted(handled - self._ignored_handlers):
                listed = ", ".join(names.get(number, f"signal {number}") for number in numbers)
                return f"process {pid} handles {listed}"
        return None

    def _describe_shutdown_wait(self, scan: _Scan, parent_pids: dict[int, int]) -> str | None:
        if not self._may_await_shutdown:
            return None
        reasons = [
            f"process {pid} handles SIGTERM"
            for pid, handled in scan.handled_signals.items()
            if signal.SIGTERM in handled
        ]
        if any(ProcessInspector(pid).is_in_terminal_foreground() for pid in parent_pids):
            reasons.append("Ctrl-C at its terminal can interrupt it")
        if not reasons:
            return None
        open_files = {pid: set(read_open_files(pid).values()) for pid in parent_pids}
        if has_wait_cycle(scan.waits, parent_pids, open_files):
            return None
        return f"it is in a wait that has no owner, and {reasons[0]}"
