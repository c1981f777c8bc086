"""Coarse scheduler states, by which the fuzzer recognizes a trace that did something new."""

from stallscope.harness.engine.request import Chunk, Request
from stallscope.harness.engine.scheduler import Scheduler

_MAX_STATES = 1024
_POOL_USAGE_LEVELS = 4


class CoverageRecorder:
    def __init__(self) -> None:
        self._states: set[tuple[object, ...]] = set()
        self._reused_tokens = 0

    def list_states(self) -> list[str]:
        return sorted(" ".join(map(str, state)) for state in self._states)

    def record_step(self, scheduler: Scheduler, chunks: list[Chunk]) -> None:
        decode_count = sum(chunk.request.state == "decode" for chunk in chunks)
        counts = (len(chunks) - decode_count, decode_count, len(scheduler.waiting))
        self._add_state("queues", *(count.bit_length() for count in counts))
        usage = [
            _POOL_USAGE_LEVELS * (pool.capacity - pool.free_count) // max(pool.capacity, 1)
            for pool in scheduler.pools
        ]
        self._add_state("pools", *usage, bool(scheduler.requested_blocks))
        if scheduler.reused_tokens != self._reused_tokens:
            self._reused_tokens = scheduler.reused_tokens
            self._add_state("prefix-hit", *usage, bool(scheduler.waiting))
        if scheduler.preemptions_without_progress and scheduler.waiting:
            self._add_state("preemption", bool(scheduler.waiting[0].generated_count), *usage)

    def record_cancellation(self, scheduler: Scheduler, request: Request) -> None:
        other_states = {other.state for other in scheduler.running if other is not request}
        self._add_state("cancel", request.state, bool(scheduler.waiting), *sorted(other_states))

    def _add_state(self, *features: object) -> None:
        if len(self._states) < _MAX_STATES:
            self._states.add(features)
