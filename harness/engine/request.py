"""The scheduler's state for one request, and the unit of work that it schedules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from stallscope.harness.engine.kv_cache import BlockAllocation
from stallscope.scenarios.traces import TokenSegment

RequestState = Literal["queued", "prefill", "decode", "finished", "cancelled"]


@dataclass(eq=False)
class Request:
    index: int
    """In the case's trace."""
    prompt_length: int
    segments: tuple[TokenSegment, ...]
    state: RequestState = "queued"
    computed: int = 0
    """The number of positions in the KV cache. Preemption resets it."""
    max_computed: int = 0
    preemption_count: int = 0
    allocations: list[BlockAllocation] = field(default_factory=list)

    @property
    def final_length(self) -> int:
        return self.segments[-1].stop

    @property
    def known_length(self) -> int:
        """The prompt and the tokens generated so far."""
        return max(self.prompt_length, self.max_computed + 1)

    @property
    def generated_count(self) -> int:
        """The last step of the prefill generates the first token."""
        return max(self.max_computed - self.prompt_length + 1, 0)

    def can_grow_to(self, tokens: int) -> bool:
        return all(
            allocation.count_missing_blocks(tokens) <= allocation.pool.free_count
            for allocation in self.allocations
        )

    def release_blocks(self) -> None:
        for allocation in self.allocations:
            allocation.release_before(allocation.stop)
        self.allocations = []


@dataclass(frozen=True)
class Chunk:
    """The positions [start, stop) of one request in one step."""

    request: Request
    start: int
    stop: int
    is_burst: bool = False
    """The positions are consecutive decode steps, each of which depends on the previous one."""

    @property
    def token_count(self) -> int:
        return self.stop - self.start

    def split_by_stream(self) -> Iterator[tuple[int, range]]:
        return split_by_stream(self.request.segments, range(self.start, self.stop))


def split_by_stream(segments: Sequence[TokenSegment], span: range) -> Iterator[tuple[int, range]]:
    """Yields each token stream that `span` intersects, with the positions in it."""
    for segment in segments:
        if segment.start < span.stop and span.start < segment.stop:
            yield (
                segment.stream,
                range(max(segment.start, span.start), min(segment.stop, span.stop)),
            )
