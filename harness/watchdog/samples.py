"""What every target's timeline holds. An unavailable reading is None, never zero."""

from typing import NamedTuple

from pydantic import AliasChoices, Field

from stallscope.harness.process.tree import ProcessSample
from stallscope.reports.schema.frame import Frame
from stallscope.reports.schema.record import Record, Seconds

DEFAULT_TIMEOUT_SECONDS = 300
_TIMEOUT_PREDICTION_FACTOR = 20


class GpuSample(Record):
    """Readings of the GPUs that the target uses. With several, each is the highest among them."""

    utilisation: float | None = None
    memory_utilisation: float | None = None
    """The percentage of time in which device memory was read or written."""
    memory_bytes: int | None = None
    processes: int | None = None
    """With a compute context. A container may hide those outside it."""
    is_shared: bool = False
    """A process outside the target uses the GPU, so activity readings are omitted unless idle."""
    watts: float | None = None
    sm_clock_mhz: int | None = None
    throttle_reasons: list[str] | None = None
    sm_percent: float | None = None
    tensor_percent: float | None = None
    memory_traffic_percent: float | None = None
    xids: list[int] | None = None
    utilisation_by_index: dict[int, float | None] = Field(default_factory=dict)
    """By NVML index, where the target uses several GPUs."""


class Rank(Record):
    number: int
    pid: int | None = None
    frames: list[Frame] = Field(description="Of its main thread; empty if the rank has exited")


class DiagnosticSnapshot(Record):
    """The evidence that affects a diagnosis. It was collected just before its sample."""

    ranks: list[Rank] = Field(default_factory=list)


class QueueLoad(NamedTuple):
    running: int | None = None
    waiting: int | None = None
    kv_percent: float | None = None


class Sample(Record):
    seconds: Seconds
    runnable: Seconds
    """The part of `seconds` in which the target could run."""
    progress: float = 0
    """For charts, in the target's own unit."""
    process: ProcessSample | None = None
    gpu: GpuSample | None = None
    snapshot: DiagnosticSnapshot | None = Field(
        default=None, validation_alias=AliasChoices("snapshot", "examination")
    )

    @property
    def has_ended(self) -> bool:
        """Whether the work is over, so that the processes' present state is no evidence."""
        return False

    @property
    def queue_load(self) -> QueueLoad:
        """For the report's chart, where the target has a scheduler."""
        return QueueLoad()


class TimeoutPolicy(Record):
    """When a missed prediction, with no positive evidence of a hang, becomes a hang."""

    stall_after_seconds: float | None = None
    is_short: bool = False
    """A suspicion is a hang at once. Shrinking searches with this, and confirms without it."""

    def get_timeout(self, suspicion_seconds: float, predicted_seconds: float) -> float:
        default = max(DEFAULT_TIMEOUT_SECONDS, _TIMEOUT_PREDICTION_FACTOR * predicted_seconds)
        timeout = self.stall_after_seconds or max(default, suspicion_seconds)
        return min(timeout, suspicion_seconds) if self.is_short else timeout


class DetectorConfig(Record):
    """The first line of a timeline: which detector reads it, and with what limits."""

    target: str = Field(validation_alias=AliasChoices("target", "judge"))
    timeouts: TimeoutPolicy = Field(default_factory=TimeoutPolicy)
