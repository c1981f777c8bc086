"""Time in which the target could run. Only such time counts as a stall."""

import time
from collections.abc import Sequence

from stallscope.harness.process.procfs import Thread

_MAX_CREDITED_INTERVALS = 3
# A thread that waits for a disk is not at fault, but one stuck in a driver must be found in time.
_DEVICE_WAIT_WEIGHT = 0.02


class RunnableClock:
    """Monotonic, so a change of the wall clock has no effect."""

    def __init__(self, interval: float) -> None:
        self.seconds = 0.0
        """Since the start."""
        self.runnable = 0.0
        self._max_credit_seconds = _MAX_CREDITED_INTERVALS * interval
        self._started = time.monotonic()
        self._threads: dict[int, Thread] = {}

    def advance(self, threads: Sequence[Thread] = ()) -> None:
        """Call it every `interval`. Threads are only needed while there is no progress."""
        now = time.monotonic() - self._started
        # If we were not run ourselves, the whole job was probably suspended.
        credit = min(now - self.seconds, self._max_credit_seconds)
        self.seconds = now

        before, self._threads = self._threads, {thread.id: thread for thread in threads}
        if (granted := _measure_granted_cpu(before, self._threads)) is not None:
            credit = min(granted, self._max_credit_seconds)

        states = {thread.state for thread in threads}
        if "t" in states:
            credit = 0
        elif "D" in states:
            credit *= _DEVICE_WAIT_WEIGHT
        self.runnable = min(self.runnable + credit, now)


def _measure_granted_cpu(before: dict[int, Thread], after: dict[int, Thread]) -> float | None:
    """The CPU time granted between two samples, if a thread was runnable at both."""
    cpu_seconds = {
        key: after[key].cpu_seconds - before[key].cpu_seconds for key in after.keys() & before
    }
    earlier, later = (
        {key for key in cpu_seconds if each[key].state == "R"} for each in (before, after)
    )
    if always_runnable := earlier & later:
        # The most starved thread may be the one that all the others wait for.
        return min(cpu_seconds[key] for key in always_runnable)
    # Threads that hand work to each other are runnable alternately.
    return sum(cpu_seconds.values()) if earlier and later else None
