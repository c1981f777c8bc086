"""Derives a stall's location from stacks and thread waits."""

from stallscope.harness.watchdog.collectors.thread_waits import UNREADABLE
from stallscope.reports.schema.evidence import Evidence, StackSample, ThreadWait
from stallscope.reports.schema.frame import Frame
from stallscope.reports.schema.report import Location


def locate_stall(evidence: Evidence) -> Location | None:
    """From the first process's Python stacks, or else from its first thread's wait."""
    python_stacks = [sample for sample in evidence.stacks if sample.tool != "gdb"]
    return _locate_in_stacks(python_stacks) or _locate_in_waits(evidence.waits)


def _locate_in_stacks(samples: list[StackSample]) -> Location | None:
    """The innermost function that the main thread was in at every sample."""
    stacks = [
        _omit_standard_library(sample.threads[0].frames)[::-1]
        for sample in samples
        if (sample.pid, sample.tool) == (samples[0].pid, samples[0].tool) and sample.threads
    ]
    location = None
    for frames in zip(*stacks, strict=False):
        if len({(frame.function, frame.file) for frame in frames}) > 1:
            break
        location = Location(summary=frames[0], source=frames[0])
    return location


def _omit_standard_library(frames: list[Frame]) -> list[Frame]:
    """Every lock is awaited in threading.py, so only its caller identifies the wait."""
    return [frame for frame in frames if not frame.is_standard_library] or frames


def _locate_in_waits(waits: list[ThreadWait]) -> Location | None:
    if first := next((wait for wait in waits if wait.wait != UNREADABLE), None):
        return Location(summary=f"{first.name} (process {first.pid}): {first.wait or first.state}")
    return None
