"""The scheduler's decisions, as separate components so that a fault can replace exactly one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from stallscope.harness.engine import sizing
from stallscope.harness.engine.kv_cache import BlockAllocation, BlockPool
from stallscope.harness.engine.request import Request

if TYPE_CHECKING:
    from stallscope.harness.engine.scheduler import Scheduler


def enqueue_request(scheduler: "Scheduler", request: Request) -> None:
    """A waiting request holds no blocks."""
    scheduler.waiting.append(request)


def abort_request(scheduler: "Scheduler", request: Request) -> None:
    scheduler.remove_request(request)
    request.release_blocks()


def select_queue_head(waiting: Iterable[Request]) -> Iterable[Request]:
    """Only the oldest request may be admitted, so freed blocks accumulate for it."""
    return islice(waiting, 1)


def count_admission_blocks(pool: BlockPool, tokens: int, cached_tokens: int) -> int:
    return pool.count_peak_blocks(tokens)


def select_chunk_size(request: Request, token_budget: int) -> int:
    """With recurrent layers, a chunk ends on a block boundary if it crosses one.

    A recurrent state is cacheable only at a boundary. A chunk within one block stays unaligned.
    """
    size = min(request.known_length - request.computed, token_budget)
    if size > 1 and any(each.pool.spec.kind == "state" for each in request.allocations):
        excess = (request.computed + size) % request.allocations[0].pool.block_size
        return size - excess if excess < size else size
    return size


def find_recycle_stop(allocation: BlockAllocation, computed: int) -> int:
    """The table index below which the blocks of `allocation` are released after a step."""
    return allocation.pool.find_first_live_block(computed)


def fit_chunk(request: Request, stop: int) -> int | None:
    """Where the next chunk of `request` ends, or None to preempt the newest running request."""
    return stop if request.can_grow_to(stop) else None


def select_prefill_rows(decode_row_count: int, row_count: int) -> slice:
    return slice(decode_row_count, row_count)


def prepare_step(context_length: int) -> None:
    """Host work before a step that advances its longest request to `context_length` tokens."""


@dataclass(frozen=True)
class EvictionPolicy:
    """How a running request's blocks are reclaimed."""

    find_recycle_stop: Callable[[BlockAllocation, int], int] = find_recycle_stop
    fit_chunk: Callable[[Request, int], int | None] = fit_chunk


@dataclass(frozen=True)
class SchedulerPolicy:
    enqueue_request: Callable[["Scheduler", Request], None] = enqueue_request
    abort_request: Callable[["Scheduler", Request], None] = abort_request
    select_candidates: Callable[[Iterable[Request]], Iterable[Request]] = select_queue_head
    count_admission_blocks: Callable[[BlockPool, int, int], int] = count_admission_blocks
    select_chunk_size: Callable[[Request, int], int] = select_chunk_size
    eviction: EvictionPolicy = field(default_factory=EvictionPolicy)
    count_pool_blocks: Callable[[int], int] = sizing.count_pool_blocks
    align_table_width: Callable[[int, int], int] = sizing.align_table_width
    select_prefill_rows: Callable[[int, int], slice] = select_prefill_rows
    prepare_step: Callable[[int], None] = prepare_step
