"""Pure functions from one probe sample to a finding.

The durations that they compare are in the sample, so a replayed timeline gives the same findings.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stallscope.harness.watchdog.samplers.probe.samples import (
    ActivePhase,
    AdmissionRefusal,
    PendingOperation,
    PoolDemand,
    ProbeSample,
    RankSample,
    RequestSample,
    SchedulerSample,
)

REFUSAL_SECONDS = 0.3
"""How long a scheduler must idle with a measured shortage of blocks."""
IDLE_SECONDS = 5.0
"""How long it must idle otherwise."""
MIN_IDLE_ITERATION_COUNT = 20
STREAM_SECONDS = 0.5
STARVATION_SECONDS = 10.0
MIN_OVERTAKEN_COUNT = 32

_PHASE_DESCRIPTIONS = {
    "compile": "compiling",
    "autotune": "autotuning a kernel",
    "graph_capture": "capturing a CUDA graph",
    "sleep": "asleep",
    "pause": "paused",
    "kv_transfer": "waiting for a KV transfer",
}
_POSITION_DESCRIPTIONS = {
    "attention": "the attention call of {layer} in step {step}",
    "before_attention": "the operations before the attention call of {layer} in step {step}",
    "attention_or_before": "the operations up to the attention output of {layer} in step {step}",
    "after_attention": "the operations after the attention call of {layer} in step {step}",
    "step": "step {step}",
}


@dataclass(frozen=True)
class SchedulerStall:
    """A scheduler that iterates, has requests, and schedules no token."""

    kind: Literal["admission", "zero_token_step"]
    scheduler: SchedulerSample
    request: RequestSample | None
    location: str
    evidence: list[str]


@dataclass(frozen=True)
class StreamStall:
    """A step that does not advance. By itself this does not distinguish a hang from slow work."""

    rank: RankSample
    operation: PendingOperation
    max_expected_seconds: float | None
    """The same layer's earlier time, scaled up to this shape. None without an earlier call."""
    location: str
    evidence: list[str]


@dataclass(frozen=True)
class StarvedRequest:
    """A request that does not advance while its scheduler serves others."""

    scheduler: SchedulerSample
    request: RequestSample
    location: str
    evidence: list[str]


def find_explaining_phase(sample: ProbeSample) -> ActivePhase | None:
    """Returns the longest phase during which a healthy server may finish no work.

    A KV transfer explains a pause only while no request is running.
    """
    phases = [
        active
        for active in sample.phases
        if active.phase != "kv_transfer" or not sample.running_count
    ]
    return max(phases, key=lambda active: active.seconds, default=None)


def describe_phase(active: ActivePhase) -> str:
    description = _PHASE_DESCRIPTIONS[active.phase]
    return f"Process {active.pid} has been {description} for {active.seconds:.1f} s."


def find_scheduler_stall(
    sample: ProbeSample, idle_seconds: float = IDLE_SECONDS
) -> SchedulerStall | None:
    """Positive evidence of a hang. `idle_seconds` applies if no shortage of blocks was measured."""
    if find_explaining_phase(sample):
        return None
    for scheduler in sample.schedulers:
        refusal = scheduler.refusal
        is_admission = not scheduler.running_count
        # A deferred request may hold blocks that it is about to use and free.
        is_alone = is_admission and not scheduler.deferred_count
        has_shortage = is_alone and refusal and any(map(_is_short, refusal.pools))
        if (
            scheduler.idle_iteration_count < MIN_IDLE_ITERATION_COUNT
            or scheduler.idle_seconds < (REFUSAL_SECONDS if has_shortage else idle_seconds)
            or not (scheduler.running_count or scheduler.waiting_count)
        ):
            continue
        evidence = [
            f"The scheduler ran {scheduler.idle_iteration_count:,} iterations in "
            f"{scheduler.idle_seconds:.1f} s and scheduled no token, with "
            f"{scheduler.running_count} running and {scheduler.waiting_count} waiting."
        ]
        request = next((r for r in scheduler.requests if r.state != "deferred"), None)
        subject = f"a request of {request.prompt_tokens:,} tokens" if request else "a request"
        if not is_admission:
            location = f"the scheduling of {subject}"
            return SchedulerStall("zero_token_step", scheduler, request, location, evidence)
        if refusal:
            request = next(
                (r for r in scheduler.requests if r.index == refusal.request_index), None
            )
            subject = f"a request of {refusal.prompt_tokens:,} tokens"
            evidence += describe_refusal(refusal)
        location = f"the admission of {subject}"
        return SchedulerStall("admission", scheduler, request, location, evidence)
    return None


def describe_refusal(refusal: AdmissionRefusal) -> list[str]:
    """Returns one sentence for each pool."""
    sentences = []
    for pool in refusal.pools:
        counts = Counter(f"{group.kind} {group.required_blocks:,}" for group in pool.groups)
        shares = ", ".join(f"{count} * " * (count > 1) + text for text, count in counts.items())
        sentences.append(
            f"A prompt of {refusal.prompt_tokens:,} tokens requires {pool.required_blocks:,} "
            f"blocks of the {pool.name} pool{f' ({shares})' * (len(pool.groups) > 1)}; "
            f"{pool.free_blocks:,} of {pool.total_blocks:,} are free."
        )
    return sentences


def estimate_admission_boundary(refusal: AdmissionRefusal) -> int | None:
    """Returns the shortest cold prompt that the same arithmetic refuses, in tokens.

    A group that was charged for the whole prompt scales with the length, and any other group is
    taken as capped. Returns None if no pool is short, or if no length fits.
    """

    def count_blocks(pool: PoolDemand, tokens: int) -> int:
        block_count = pool.required_blocks
        for group in pool.groups:
            charged_blocks = -(-refusal.prompt_tokens // group.block_tokens)
            prompt_blocks = -(-tokens // group.block_tokens)
            block_count -= max(min(charged_blocks, group.required_blocks) - prompt_blocks, 0)
        return block_count

    def is_refused(tokens: int) -> bool:
        return any(count_blocks(pool, tokens) > pool.free_blocks for pool in refusal.pools)

    boundary = bisect_left(range(refusal.prompt_tokens + 1), True, key=is_refused)
    return boundary if 1 < boundary <= refusal.prompt_tokens else None


def find_stream_stall(
    sample: ProbeSample, min_seconds: float = STREAM_SECONDS
) -> StreamStall | None:
    """Returns the stalled rank that is furthest behind.

    A healthy attention call can take seconds. A hang also needs a busy GPU without memory or
    tensor activity, or a timeout.
    """
    phase = find_explaining_phase(sample)
    if phase or (sample.schedulers and not sample.running_count):
        return None
    stalled = [
        rank for rank in sample.ranks if rank.pending and rank.stalled_seconds >= min_seconds
    ]
    rank = min(stalled, key=_get_rank_position, default=None)
    if not rank or not (operation := rank.pending):
        return None
    location = describe_operation(operation) + f" on rank {rank.rank}" * (len(sample.ranks) > 1)
    evidence = [
        f"Rank {rank.rank} completed {rank.steps_completed:,} of {rank.steps_started:,} steps and "
        f"{rank.calls_completed:,} of {rank.calls_started:,} attention calls, and no counter "
        f"changed for {rank.stalled_seconds:.1f} s."
    ]
    max_expected_seconds = None
    if earlier := operation.earlier_call:
        query_ratio = operation.query_tokens / max(earlier.query_tokens, 1)
        context_ratio = operation.context_tokens / max(earlier.context_tokens, 1)
        max_expected_seconds = earlier.max_seconds * max(query_ratio, 1) * max(context_ratio, 1)
        evidence.append(
            f"An earlier call of this layer, with {earlier.query_tokens:,} query tokens over "
            f"{earlier.context_tokens:,}, took at most {earlier.max_seconds:.2f} s."
        )
    return StreamStall(rank, operation, max_expected_seconds, location, evidence)


def describe_operation(operation: PendingOperation) -> str:
    shape = operation.shape
    layer = "a layer" if shape.layer is None else f"layer {shape.layer}"
    details = [f"{operation.query_tokens:,} query tokens over {operation.context_tokens:,}"]
    if shape.head_count and shape.head_size:
        details.append(f"{shape.head_count} heads of size {shape.head_size}")
    if shape.window_tokens:
        details.append(f"window {shape.window_tokens:,}")
    position = _POSITION_DESCRIPTIONS[operation.position].format(layer=layer, step=operation.step)
    return f"{position} ({', '.join(details)})"


def find_lagging_ranks(sample: ProbeSample) -> list[RankSample]:
    """Returns the ranks with the lowest counters, if a peer in their replica has higher ones.

    Ranks of a healthy server differ from moment to moment, so call this only during a stall.
    """
    lagging = []
    for replica in sorted({rank.replica for rank in sample.ranks}):
        peers = [rank for rank in sample.ranks if rank.replica == replica]
        lowest_position = min(map(_get_rank_position, peers))
        lowest = [rank for rank in peers if _get_rank_position(rank) == lowest_position]
        if len(lowest) < len(peers) and any(rank.pending for rank in peers):
            lagging += lowest
    return lagging


def describe_ranks(ranks: Sequence[RankSample]) -> list[str]:
    """Returns one sentence for each rank."""
    sentences = []
    for rank in ranks:
        sentence = f"Rank {rank.rank} (process {rank.pid}) completed step {rank.steps_completed:,}"
        if rank.last_completed_layer is not None:
            sentence += f", and its last completed layer is {rank.last_completed_layer}"
        if rank.pending:
            sentence += f"; it is in {describe_operation(rank.pending)}"
        sentences.append(f"{sentence}.")
    return sentences


def find_starved_request(
    sample: ProbeSample, min_seconds: float = STARVATION_SECONDS
) -> StarvedRequest | None:
    """Returns a waiting request that at least MIN_OVERTAKEN_COUNT later arrivals have overtaken.

    First-come, first-served queueing overtakes no request, however long the queue. A priority
    policy does so by design, so this is a suspicion until a timeout confirms it.
    """
    if find_explaining_phase(sample):
        return None
    for scheduler in sample.schedulers:
        for request in scheduler.requests:
            if (
                request.state in ("waiting", "preempted")
                and request.overtaken_count >= MIN_OVERTAKEN_COUNT
                and request.stalled_seconds >= min_seconds
            ):
                evidence = [
                    f"It has waited {request.stalled_seconds:.1f} s, while "
                    f"{request.overtaken_count:,} later requests were admitted."
                ]
                if scheduler.refusal and scheduler.refusal.request_index == request.index:
                    evidence += describe_refusal(scheduler.refusal)
                location = f"the admission of a request of {request.prompt_tokens:,} tokens"
                return StarvedRequest(scheduler, request, location, evidence)
    return None


def _is_short(pool: PoolDemand) -> bool:
    return pool.required_blocks > pool.free_blocks


def _get_rank_position(rank: RankSample) -> tuple[int, ...]:
    """A later pipeline stage waits for an earlier one. Host counters break a tie on the device."""
    return (
        rank.steps_completed,
        rank.pipeline_stage,
        rank.calls_completed,
        rank.calls_started,
        rank.steps_started,
    )
