"""Groups equal stacks and waits, and orders stacks by relevance."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from stallscope.reports.schema.evidence import StackSample, ThreadStack, ThreadWait
from stallscope.reports.schema.frame import Frame
from stallscope.reports.schema.report import CaseReport

_ROLE_ORDER = {"engine": 0, None: 1, "frontend": 2}
# The innermost functions of a thread that waits for work.
_IDLE_FUNCTIONS = frozenset(
    {"_worker", "accept", "get", "poll", "recv", "recv_multipart", "run_forever", "select", "wait"}
    | {"_recv", "_wait_for_tstate_lock", "join", "sleep", "_report_continuous_usage"}
)

# Housekeeping, and the handler of stallscope's own requests for metrics.
_HELPER_FILES = (
    "multiprocessing/resource_tracker.py",
    "zmq/utils/garbage.py",
    "prometheus_client/exposition.py",
)


@dataclass
class StackGroup:
    """Threads that were sampled with the same stack."""

    tool: str
    frames: tuple[Frame, ...]
    role: str | None
    is_idle: bool = True
    threads: list[str] = field(default_factory=list)
    holds_gil: bool = False
    sample_count: int = 0


def group_stacks(case: CaseReport) -> list[StackGroup]:
    """Orders the engine's threads first, and idle threads last."""
    source = case.location.source if case.location else None
    groups: dict[tuple[Frame, ...], StackGroup] = {}
    for sample in case.evidence.stacks if case.evidence else ():
        for thread in sample.threads:
            frames = tuple(thread.frames)
            group = groups.setdefault(frames, StackGroup(sample.tool, frames, sample.role))
            group.threads.append(f"{thread.name} of process {sample.pid}")
            group.holds_gil |= thread.holds_gil
            group.is_idle &= _is_idle(sample, thread) and source not in frames
            group.role = min(group.role, sample.role, key=_ROLE_ORDER.__getitem__)
            group.sample_count += 1
    for group in groups.values():
        group.threads = list(dict.fromkeys(group.threads))
    return sorted(
        groups.values(),
        key=lambda group: (group.is_idle, _ROLE_ORDER[group.role], source not in group.frames),
    )


def _is_idle(sample: StackSample, thread: ThreadStack) -> bool:
    if not thread.frames or any(frame.file.endswith(_HELPER_FILES) for frame in thread.frames):
        return True
    if thread is sample.threads[0] and sample.role != "frontend":
        return False
    # An event loop in native code has no frame below asyncio's runner.
    frame = thread.frames[0]
    return frame.function.rpartition(".")[2] in _IDLE_FUNCTIONS or frame.file.endswith(
        "asyncio/runners.py"
    )


def group_waits(waits: Iterable[ThreadWait]) -> list[list[ThreadWait]]:
    """Groups a process's threads with equal waits, so that an idle pool takes one row."""
    groups: dict[tuple[int, str, str], list[ThreadWait]] = {}
    for wait in waits:
        groups.setdefault((wait.pid, wait.state, wait.wait), []).append(wait)
    return list(groups.values())
