"""A first-come, first-served scheduler with a token budget and preemption by recomputation."""

from collections import deque

import numpy as np

from stallscope.harness.engine.kv_cache import (
    BlockAllocation,
    BlockPool,
    Blocks,
    find_cached_prefix,
)
from stallscope.harness.engine.planning import MAX_RUNNING_REQUESTS
from stallscope.harness.engine.policy import SchedulerPolicy
from stallscope.harness.engine.request import Chunk, Request


class RequestRejectedError(Exception):
    """The request exceeds the capacity of a pool."""


class Scheduler:
    def __init__(self, pools: list[BlockPool], table_width: int, policy: SchedulerPolicy) -> None:
        self.pools = pools
        self.policy = policy
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions_without_progress = 0
        """Steps that preempted a request, since any request last exceeded its `max_computed`."""
        self.computed_tokens = 0
        """Distinct positions computed so far: shared and recomputed positions count once."""
        self.reused_tokens = 0
        self.requested_blocks: list[int] = []
        """For each pool, the blocks that the head of the queue needs, while it is not admitted."""
        self._stream_lengths: dict[int, int] = {}
        self._table_width = table_width
        self._step_tokens = pools[0].step_tokens
        self._block_size = pools[0].block_size

    def submit_request(self, request: Request) -> None:
        for pool in self.pools:
            if (needed := pool.count_peak_blocks(request.final_length)) > pool.capacity:
                raise RequestRejectedError(
                    f"a request of {request.final_length:,} tokens was refused: {needed:,} blocks "
                    f"needed, {pool.capacity:,} free in the {pool.spec.kind} pool"
                )
        self.policy.enqueue_request(self, request)

    def cancel_request(self, request: Request) -> None:
        self.policy.abort_request(self, request)
        request.state = "cancelled"

    def remove_request(self, request: Request) -> None:
        for queue in (self.running, self.waiting):
            if request in queue:
                queue.remove(request)
                return

    def schedule_step(self, burst_tokens: int = 1) -> list[Chunk]:
        """Allocates blocks for the next step, and returns its chunks with decodes first.

        A request that decodes alone may take `burst_tokens` decode steps as one chunk.
        """
        self.requested_blocks = []
        if burst := self._schedule_burst(burst_tokens):
            return [burst]
        chunks: list[Chunk] = []
        token_budget, served_count, has_preempted = self._step_tokens, 0, False
        reserved = [0] * len(self.pools)
        while token_budget and (
            served_count < len(self.running) or (not has_preempted and self._admit_next(reserved))
        ):
            request = self.running[served_count]
            chunk_size = self.policy.select_chunk_size(request, token_budget)
            stop = self.policy.eviction.fit_chunk(request, request.computed + chunk_size)
            if stop is None:
                self._preempt_newest()
                has_preempted = True
                continue
            for index, allocation in enumerate(request.allocations):
                allocation.grow_to(stop)
                if self.waiting:
                    peak = allocation.pool.count_peak_blocks(request.known_length)
                    reserved[index] += max(peak - allocation.block_count, 0)
            if stop > request.computed:
                chunks.append(Chunk(request, request.computed, stop))
            token_budget -= stop - request.computed
            served_count += 1
        self.preemptions_without_progress += has_preempted
        return sorted(chunks, key=lambda chunk: chunk.token_count > 1)

    def commit_step(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            request = chunk.request
            request.computed = chunk.stop
            if chunk.stop > request.max_computed:
                request.max_computed, self.preemptions_without_progress = chunk.stop, 0
            for stream, span in chunk.split_by_stream():
                previous_length = self._stream_lengths.get(stream, span.start)
                self._stream_lengths[stream] = max(previous_length, span.stop)
                self.computed_tokens += max(span.stop - previous_length, 0)
            for allocation in request.allocations:
                allocation.cache_step(request.segments, chunk.start, chunk.stop)
                recycle_stop = self.policy.eviction.find_recycle_stop(allocation, chunk.stop)
                allocation.release_before(recycle_stop)
            if request.computed == request.final_length:
                request.state = "finished"
                request.release_blocks()
                self.running.remove(request)
            elif request.computed == request.known_length - 1 >= request.prompt_length:
                request.state = "decode"

    def find_cached_prefix(self, request: Request) -> list[Blocks]:
        """The last known token is always computed. A preempted request is recomputed in full."""
        max_blocks = (request.known_length - 1) // self._block_size
        return find_cached_prefix(
            self.pools, request.segments, 0 if request.preemption_count else max_blocks
        )

    def attach_prefix(self, request: Request, prefix: list[Blocks]) -> None:
        """Creates the block tables of `request`, from the result of `find_cached_prefix`."""
        for pool, cached_blocks in zip(self.pools, prefix, strict=True):
            allocation = BlockAllocation(pool, np.zeros(self._table_width, np.int32))
            allocation.attach_prefix(cached_blocks)
            request.allocations.append(allocation)
        request.computed = len(prefix[0]) * self._block_size
        self.reused_tokens += request.computed

    def _schedule_burst(self, burst_tokens: int) -> Chunk | None:
        if not 1 < burst_tokens <= self._step_tokens or self.waiting or len(self.running) != 1:
            return None
        (request,) = self.running
        stop = request.computed + burst_tokens
        if request.state != "decode" or stop > request.final_length:
            return None
        if not request.can_grow_to(stop):
            return None
        for allocation in request.allocations:
            allocation.grow_to(stop)
        return Chunk(request, request.computed, stop, is_burst=True)

    def _admit_next(self, reserved: list[int]) -> bool:
        """`reserved` is, for each pool, what running requests still need for their known tokens."""
        if len(self.running) >= MAX_RUNNING_REQUESTS:
            return False
        for request in self.policy.select_candidates(self.waiting):
            prefix = None if request.allocations else self.find_cached_prefix(request)
            cached_tokens = len(prefix[0]) * self._block_size if prefix else request.computed
            requested = [
                self.policy.count_admission_blocks(pool, request.known_length, cached_tokens)
                for pool in self.pools
            ]
            for index, allocation in enumerate(request.allocations):
                requested[index] -= allocation.block_count
            demands = zip(self.pools, requested, reserved, strict=True)
            if all(count + other <= pool.free_count for pool, count, other in demands):
                if prefix:
                    self.attach_prefix(request, prefix)
                request.state = "prefill"
                self.waiting.remove(request)
                self.running.append(request)
                return True
            self.requested_blocks = self.requested_blocks or requested
        return False

    def _preempt_newest(self) -> None:
        request = self.running.pop()
        request.release_blocks()
        request.state, request.computed = "queued", 0
        request.preemption_count += 1
        self.waiting.appendleft(request)
