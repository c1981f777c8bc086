"""The timeline of a watched command, process or test. Aliases are the keys of version 0.1.0."""

from stallscope.harness.watchdog.samples import DetectorConfig, Sample
from stallscope.reports.schema.record import Label, Record, Seconds, Text, define_renamed_field
from stallscope.reports.schema.report import Diagnosis


class CommandDetectorConfig(DetectorConfig):
    target: str = "command"
    has_pattern: bool = False
    is_attached: bool = False
    """The process was given by `--pid`, so it outlives an interrupted watch."""
    stall_seconds: float | None = None
    """`--stall-after`."""
    min_stall_seconds: float = define_renamed_field("min_stall_seconds", "least_stall_seconds", 300)
    interval_factor: float = define_renamed_field("interval_factor", "gap_factor", 20)
    """The default timeout is this many longest intervals, and at least `min_stall_seconds`."""
    proof_seconds: float = 1
    snapshot_seconds: float


class ProcessExit(Record):
    returncode: int | None = None
    """Known only for a command that `watch` started."""
    interrupted: bool = False


class CommandSample(Sample):
    """`progress` counts the calls of `progress()` and the matches of the pattern."""

    output_bytes: int = 0
    io_bytes: int = 0
    """Read and written by the tree's current processes, so it drops when one exits."""
    max_progress_interval: Seconds = define_renamed_field("max_progress_interval", "longest_gap", 0)
    is_paused: bool = define_renamed_field("is_paused", "held", False)
    """By a debugger, or by a slow reader of its output."""
    uses_gpu: bool = define_renamed_field("uses_gpu", "on_gpu", False)
    wait_fingerprint: Label | None = define_renamed_field("wait_fingerprint", "blocked", None)
    """Set when every thread is in a wait that only the tree or a signal could end."""
    no_proof_reason: Text | None = define_renamed_field("no_proof_reason", "way_out", None)
    deadline: Seconds | None = None
    """A test's timeout, on the clock of `seconds`."""
    engine_progress: int = 0
    """Increases when the probe shows that an LLM engine in the tree has finished work."""
    engine_stall: Diagnosis | None = None
    """A hang for which the probe has positive evidence."""
    is_terminating: bool = False
    """The watch has received a termination signal."""
    exit_status: ProcessExit | None = define_renamed_field("exit_status", "ending", None)

    @property
    def has_ended(self) -> bool:
        return self.exit_status is not None
