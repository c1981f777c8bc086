"""Defective scheduler components. docs/reproductions.md names where each kind was reported."""

from collections.abc import Iterable

from stallscope.harness.engine import policy, sizing
from stallscope.harness.engine.kv_cache import BlockAllocation, BlockPool
from stallscope.harness.engine.request import Request
from stallscope.harness.engine.scheduler import Scheduler

_PINNED_CHUNK_COUNT = 2


def charge_whole_prompt(pool: BlockPool, tokens: int, cached_tokens: int) -> int:
    if pool.spec.kind == "state":
        return pool.count_peak_blocks(tokens)
    return sizing.count_unrecycled_blocks(tokens, cached_tokens, pool.spec.span, pool.block_size)


def round_chunk_down(request: Request, token_budget: int) -> int:
    block_size = request.allocations[0].pool.block_size
    return min(request.known_length - request.computed, token_budget) // block_size * block_size


def recycle_nothing(allocation: BlockAllocation, computed: int) -> int:
    return 0


def walk_table(allocation: BlockAllocation, computed: int) -> int:
    index, first_live_index = 0, allocation.pool.find_first_live_block(computed)
    while index < first_live_index:
        if allocation.table[index] == sizing.NULL_BLOCK:
            continue
        index += 1
    return index


def omit_null_block(usable: int) -> int:
    return usable


def skip_table_padding(blocks: int, alignment: int) -> int:
    return blocks


def slice_prefill_from_row_zero(decode_row_count: int, row_count: int) -> slice:
    return slice(row_count - decode_row_count)


def enqueue_with_pinned_prefix(scheduler: Scheduler, request: Request) -> None:
    """Protects the cached prefix from eviction while the request waits, with no way to undo it."""
    prefix = scheduler.find_cached_prefix(request)
    if len(prefix[0]):
        scheduler.attach_prefix(request, prefix)
    policy.enqueue_request(scheduler, request)


def abort_without_release(scheduler: Scheduler, request: Request) -> None:
    scheduler.remove_request(request)


def abort_and_drop_chunked_prefill(scheduler: Scheduler, request: Request) -> None:
    """Clears the partly prefilled request without checking that it is the aborted one."""
    policy.abort_request(scheduler, request)
    scheduler.running[:] = [other for other in scheduler.running if other.state != "prefill"]


def pin_latest_chunks(allocation: BlockAllocation, computed: int) -> int:
    """Treats two chunks as in flight, although the pool is sized for one."""
    if allocation.pool.spec.span:
        computed = max(computed - _PINNED_CHUNK_COUNT * allocation.pool.step_tokens, 0)
    return policy.find_recycle_stop(allocation, computed)


def shrink_pinned_chunk(request: Request, stop: int) -> int | None:
    """A prefill is pinned, so a shortage shrinks its next chunk and preempts nothing."""
    if request.state != "prefill" or request.can_grow_to(stop):
        return policy.fit_chunk(request, stop)
    return min(
        (allocation.stop + allocation.pool.free_count) * allocation.pool.block_size
        for allocation in request.allocations
    )


def select_first_fit(waiting: Iterable[Request]) -> Iterable[Request]:
    """Skips a request that does not fit, and reserves nothing for it."""
    return waiting
