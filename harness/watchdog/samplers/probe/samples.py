"""What the probe reports. `ProbeSample` goes in each timeline line; the rest is read on demand."""

from typing import Literal

from pydantic import Field, JsonValue

from stallscope.reports.schema.record import Label, Record, Seconds, Text

Phase = Literal["compile", "autotune", "graph_capture", "sleep", "pause", "kv_transfer"]
RequestState = Literal[
    "waiting", "preempted", "deferred", "running", "finished", "cancelled", "failed"
]
"""A `deferred` request waits for something other than the scheduler, such as a KV transfer."""
Position = Literal[
    "attention", "before_attention", "attention_or_before", "after_attention", "step"
]
"""Where a stream is, relative to the attention call of a layer; `step` if no layer is marked."""


class RequestSample(Record):
    """A request that has not ended."""

    index: int
    """Counts the arrivals at its scheduler, from 0."""
    state: RequestState
    prompt_tokens: int
    computed_tokens: int = 0
    """Includes a cached prefix and the steps in flight."""
    output_tokens: int = 0
    age_seconds: Seconds
    stalled_seconds: Seconds
    """Since `computed_tokens` last changed, or since arrival."""
    preemption_count: int = 0
    overtaken_count: int = 0
    """Later arrivals that were admitted while this request waited."""


class GroupDemand(Record):
    """The share of one group of layers in the demand on a pool."""

    kind: Label
    block_tokens: int = Field(gt=0)
    required_blocks: int


class PoolDemand(Record):
    name: Label
    required_blocks: int
    free_blocks: int
    total_blocks: int
    groups: list[GroupDemand] = Field(default_factory=list)


class AdmissionRefusal(Record):
    """The scheduler's own arithmetic for the waiting request that it last refused."""

    request_index: int
    prompt_tokens: int = Field(ge=0, lt=2**40)
    pools: list[PoolDemand]


class SchedulerSample(Record):
    pid: int
    replica: int = 0
    """The data-parallel rank."""
    iteration_count: int
    seconds_since_iteration: Seconds = 0
    """vLLM does not iterate while it has no request."""
    idle_iteration_count: int = 0
    """Consecutive iterations that had a running or waiting request and scheduled no token."""
    idle_seconds: Seconds = 0
    """From the first of those iterations to the last."""
    finished_tokens: int
    """Prefill and decode tokens of the steps whose results have returned from the device."""
    stalled_seconds: Seconds = 0
    """Since a step last finished, or since work arrived at an empty scheduler. 0 if it is empty."""
    running_count: int
    waiting_count: int
    """Includes preempted requests, and excludes deferred ones."""
    deferred_count: int = 0
    free_blocks: int | None = None
    total_blocks: int | None = None
    requests: list[RequestSample] = Field(default_factory=list)
    """The few running and the few other requests with the highest `stalled_seconds`."""
    refusal: AdmissionRefusal | None = None
    """Present while the refused request still waits."""


class AttentionShape(Record):
    layer: int | None = None
    head_count: int | None = None
    head_size: int | None = None
    window_tokens: int | None = None


class CallTiming(Record):
    query_tokens: int
    context_tokens: int
    max_seconds: Seconds
    """An upper bound, to the resolution of the sampling interval."""


class PendingOperation(Record):
    """The first part of a rank's stream that has not completed."""

    step: int
    """Counts the rank's forward passes, from 1."""
    position: Position
    shape: AttentionShape = Field(default_factory=AttentionShape)
    is_enqueued: bool
    """False while the host thread has not returned from issuing this part."""
    request_count: int
    query_tokens: int
    context_tokens: int
    """Of the longest sequence in the step."""
    step_seconds: Seconds
    """Since the host started the step."""
    earlier_call: CallTiming | None = None
    """The largest call of the same layer that this reader saw complete."""


class RankSample(Record):
    pid: int
    rank: int
    replica: int = 0
    pipeline_stage: int = 0
    gpu_uuid: Label | None = None
    """As NVML spells it. None on the CPU."""
    steps_started: int
    steps_completed: int
    calls_started: int
    calls_completed: int
    """Attention calls. On a GPU those of decode-only steps are not counted."""
    last_completed_layer: int | None = None
    """Within the pending step, or else the last completed step."""
    pending: PendingOperation | None = None
    stalled_seconds: Seconds = 0
    """How long this reader has seen `pending` with no counter changing and no phase active."""


class ActivePhase(Record):
    phase: Phase
    pid: int
    seconds: Seconds


class DisabledHook(Record):
    """Missing evidence: a hook that does not fit this version of the server."""

    name: Label
    reason: Text


class ProbeSample(Record):
    schedulers: list[SchedulerSample] = Field(default_factory=list)
    """One for each data-parallel replica."""
    ranks: list[RankSample] = Field(default_factory=list)
    phases: list[ActivePhase] = Field(default_factory=list)
    disabled_hooks: list[DisabledHook] = Field(default_factory=list)

    @property
    def finished_tokens(self) -> int:
        return sum(scheduler.finished_tokens for scheduler in self.schedulers)

    @property
    def running_count(self) -> int:
        return sum(scheduler.running_count for scheduler in self.schedulers)

    @property
    def waiting_count(self) -> int:
        return sum(scheduler.waiting_count for scheduler in self.schedulers)

    @property
    def kv_usage(self) -> float | None:
        """The fraction of KV blocks that requests hold."""
        total_blocks = sum(scheduler.total_blocks or 0 for scheduler in self.schedulers)
        free_blocks = sum(scheduler.free_blocks or 0 for scheduler in self.schedulers)
        return 1 - free_blocks / total_blocks if total_blocks else None

    @property
    def progress_counters(self) -> tuple[int, ...]:
        """Changes only when work finishes: tokens, steps or attention calls."""
        completed = (rank.steps_completed + rank.calls_completed for rank in self.ranks)
        return (self.finished_tokens, *completed)


class RequestShape(Record):
    """A recent request, without its content."""

    index: int
    replica: int = 0
    state: RequestState
    prompt_tokens: int
    max_output_tokens: int
    output_tokens: int
    computed_tokens: int
    age_seconds: Seconds
    """From its arrival to this reading."""
    duration_seconds: Seconds | None = None
    """From its arrival to its end or cancellation. None if it has not ended."""
    prefix_request_index: int | None = None
    """The latest earlier request of the same replica that shares `prefix_tokens` with it."""
    prefix_tokens: int = 0
    """Rounded down: to a power of two from 16 to 256, then to a multiple of 256."""


class ProbeEnvironment(Record):
    """Redacted, like all text from outside."""

    server: Label
    """`vllm` or `sglang`."""
    command: list[Text] = Field(default_factory=list)
    versions: dict[Label, Text] = Field(default_factory=dict)
    """By distribution name, and `python` and `cuda`."""
    model: dict[Label, JsonValue] = Field(default_factory=dict)
    """The Hugging Face config as the server loaded it."""
    settings: dict[Label, JsonValue] = Field(default_factory=dict)
    """Resolved values under the server's own names, such as `block_size`."""
