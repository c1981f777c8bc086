"""The messages between a pytest process and its watcher.

Events are JSON lines in a memory file, so that a test never waits for its watcher.
"""

import signal
from typing import Literal, NamedTuple

INTERRUPT_SIGNAL = signal.SIGRTMIN + 4
VERDICT_PROPERTY = "stallscope"
"""The user property of a test that the watcher interrupted. Its value is the verdict's label."""

EventKind = Literal[
    "planned",
    "begin",
    "deadline",
    "interrupted",
    "end",
    "aborted",
    "result",
    "junit",
    "debugger",
    "finish",
]


class JunitConfig(NamedTuple):
    path: str
    suite_name: str
    class_prefix: str | None


class WatcherConfig(NamedTuple):
    pid: int
    run_directory: str
    core_dump_directory: str | None
    command: str
    writes_report: bool
    """False in an xdist worker, whose controller has all the results."""
    junit: JunitConfig | None
    has_handler: bool
    """For `INTERRUPT_SIGNAL`, which would otherwise kill the process."""
    idle_pipes: list[str]
    events_descriptor: int
    progress_descriptor: int
    stacks_descriptor: int
    termination_descriptor: int
    """Receives the stacks of a process that dies of SIGTERM."""


class TestStart(NamedTuple):
    id: str
    rerun: str
    start_time: float
    """On the monotonic clock, which all processes share."""
    initial_progress_count: int


class TestOutcome(NamedTuple):
    id: str
    verdict: Literal["pass", "crash", "skipped"]
    summary: str
    seconds: float
    was_interrupted: bool
    """By the watcher, which has saved its case."""


class JunitCase(NamedTuple):
    id: str
    seconds: float
    elements: list[tuple[str, str | None, str]]
    """The tag, the message attribute and the text of each child."""
    properties: list[tuple[str, object]]
