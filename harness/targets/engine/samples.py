"""The records in a timeline of our engine. None of them identifies a planted fault.

The `saved_name` of a renamed field is its key in timelines that earlier versions saved.
"""

from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from stallscope.harness.watchdog.samplers.tile_sample import TileSample
from stallscope.harness.watchdog.samples import DetectorConfig, QueueLoad, Sample
from stallscope.reports.schema.errors import ErrorDetail
from stallscope.reports.schema.evidence import Pool
from stallscope.reports.schema.record import Label, Record, Text
from stallscope.reports.schema.report import Check

Phase = Literal["start", "compile", "allocate", "step", "oracle"]


def _rename(name: str, saved_name: str, **options: Any) -> Any:
    return Field(validation_alias=AliasChoices(name, saved_name), **options)


class EngineDetectorConfig(DetectorConfig):
    target: str = "engine"
    on_gpu: bool
    budget_seconds: float
    stall_timeout_seconds: float = _rename("stall_timeout_seconds", "silence_seconds", default=0.65)
    """In the step phase. With two sampling intervals added, a verdict comes within 1 s."""
    unmarked_timeout_seconds: float = _rename(
        "unmarked_timeout_seconds", "unmarked_seconds", default=10
    )
    """For the parts of a step that write no beacon, which may load code or map memory."""
    phase_timeout_seconds: dict[Phase, float] = _rename(
        "phase_timeout_seconds",
        "phase_seconds",
        default={"start": 120, "compile": 900, "allocate": 600, "oracle": 3600},
    )
    livelock_preemptions: int = _rename("livelock_preemptions", "livelock_rollbacks", default=3)
    starvation_overtakes: int = 8


class ExternalLaunch(BaseModel):
    """A call into an external back end, which may write no beacons."""

    kernel: Label
    layer: int
    queries: tuple[int, int]
    suspicion_seconds: float = _rename("suspicion_seconds", "allowed_seconds")
    """After this time the launch is suspected of hanging."""
    predicted_seconds: float = 0
    """Extrapolated from the back end's earlier launches."""
    returned: bool = False
    """The function has returned, and the worker is synchronizing with the GPU."""


class RequestStatus(BaseModel):
    index: int
    is_admitted: bool
    computed: int
    max_computed: int
    overtake_count: int = 0
    """Later requests that ran from their first step to their end while this one got no token."""


class EngineStatus(BaseModel):
    """The worker's own state. It changes on every step, so assignments are not validated."""

    model_config = ConfigDict(defer_build=True)

    phase: Phase = "start"
    phases_entered: int = 0
    phase_seconds: dict[Phase, float] = Field(default_factory=dict)
    """Up to the start of the current phase."""
    round: int = 0
    steps: int = 0
    commits: int = 0
    slabs: int = 0
    executing: bool = False
    launch: ExternalLaunch | None = None
    high_water: int = 0
    """Distinct positions computed in this round."""
    computed: int = 0
    scheduled: int = 0
    running: int = 0
    waiting: int = 0
    preemptions_without_progress: int = _rename(
        "preemptions_without_progress", "fruitless_rollbacks", default=0
    )
    pools: list[Pool] = Field(default_factory=list)
    submitted_count: int = 0
    starved_request: RequestStatus | None = None
    """The request with the highest `overtake_count` so far, as it was at that time."""
    # The remaining fields are set only by a step that schedules nothing or follows a preemption.
    oldest_request: RequestStatus | None = None
    lost_request: RequestStatus | None = None
    """An unfinished request that is neither running nor waiting."""
    leaked_blocks: dict[Label, int] = Field(default_factory=dict)
    """By pool name: allocated blocks that no unfinished request holds."""
    waiting_blocks: dict[Label, int] = Field(default_factory=dict)
    """By pool name: blocks that waiting requests hold."""


class WrongRow(Record):
    neighbour: int = _rename("neighbour", "stream", default=0)
    """Counted from 1. It is 0 for the case's own requests."""
    request: int | None = None
    """The index in the trace, if the case has several requests of its own."""
    layer: int
    row: int
    error: float | None
    tolerance: float
    reference: Label = _rename("reference", "against")


class CaseOutcome(Record):
    """The worker's message at the end of a case."""

    kind: Literal["finished", "refused", "cannot_run", "raised"]
    message: Text = ""
    error: ErrorDetail | None = None
    phase: Phase = "step"
    source: Text | None = None
    traceback: Text = ""
    check: Check | None = None
    wrong_rows: list[WrongRow] = _rename("wrong_rows", "wrong", default_factory=list)
    reused_tokens: int | None = None
    leaked_blocks: dict[Label, int] = Field(default_factory=dict)
    """By pool name: blocks that are still allocated after every request has ended."""
    attention_kernels: list[Label] = Field(default_factory=list)


class WorkerExit(Record):
    returncode: int
    out_of_memory: bool = False


class EngineSample(Sample):
    status: EngineStatus | None = None
    tiles: TileSample | None = None
    outcome: CaseOutcome | None = None
    worker_exit: WorkerExit | None = _rename("worker_exit", "death", default=None)
    may_wake: bool = False
    """A back end's call is sleeping in a wait that a timer or another process can end."""

    @property
    def has_ended(self) -> bool:
        return bool(self.outcome or self.worker_exit)

    @property
    def queue_load(self) -> QueueLoad:
        """KV usage is that of the fullest pool."""
        if not (self.status and self.status.pools):
            return QueueLoad()
        usage = max(1 - pool.free / max(pool.capacity, 1) for pool in self.status.pools)
        return QueueLoad(self.status.running, self.status.waiting, round(100 * usage, 1))


def get_progress_key(status: EngineStatus | None, tiles: TileSample | None) -> object:
    """Changes only when work finishes, not when the scheduler iterates."""
    return (
        status and (status.phases_entered, status.commits, status.slabs),
        tiles and (tiles.launch, tiles.done, tiles.digest),
    )
