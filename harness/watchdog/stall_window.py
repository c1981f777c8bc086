"""The samples since the last progress."""

from collections import deque
from collections.abc import Iterable

from stallscope.harness.watchdog.samples import Sample

_RECENT_SAMPLE_COUNT = 8


class StallWindow[SampleT: Sample]:
    def __init__(self, first: SampleT, began_after: float, recent: Iterable[SampleT] = ()) -> None:
        self.first = first
        """The sample that showed the progress."""
        self.began_after = began_after
        """The time of the sample before `first`: the progress was no earlier than this."""
        self.recent: deque[SampleT] = deque(recent or [first], _RECENT_SAMPLE_COUNT)

    @property
    def last(self) -> SampleT:
        return self.recent[-1]

    @property
    def seconds(self) -> float:
        """Only those in which the target could run."""
        return self.last.runnable - self.first.runnable

    @property
    def detect_seconds(self) -> float:
        return self.last.seconds - self.began_after

    @property
    def cpu_share(self) -> float | None:
        """Cores used over the recent samples, per second in which the target could run."""
        before, after = self.recent[0], self.last
        if not (before.process and after.process) or after.runnable <= before.runnable:
            return None
        used_seconds = after.process.cpu_seconds - before.process.cpu_seconds
        return max(used_seconds, 0) / (after.runnable - before.runnable)
