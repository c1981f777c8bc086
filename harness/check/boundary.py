"""Finds the engine limits that coincide with a failure's boundary."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stallscope.harness.check.kernel_checks import count_int32_rows
from stallscope.harness.engine import sizing
from stallscope.harness.engine.planning import plan_pools
from stallscope.kernels.tiles import WIDEST_KV_TILE
from stallscope.scenarios.cases import Case


@dataclass(frozen=True)
class BoundaryLimit:
    kind: Literal["pool", "int32", "window", "chunk", "tile", "block"]
    description: str


class _PoolUsage(NamedTuple):
    """Block counts in one of the engine's pools, for the case's own request."""

    name: str
    usable: int
    required: int
    uncapped: int


def find_limits_at(case: Case, first_failing: int) -> list[BoundaryLimit]:
    """The limits crossed between `first_failing - 1` and `first_failing`, most specific first.

    Each is a correlation, not a proven cause.
    """
    last = first_failing - 1
    if last < 1:
        return []
    passing, failing = (case.model_copy(update={"tokens": n}) for n in (last, first_failing))
    return [
        *_find_pool_limits(passing, failing),
        *_find_int32_limits(passing),
        *_find_size_multiples(passing),
    ]


def _find_pool_limits(passing: Case, failing: Case) -> Iterator[BoundaryLimit]:
    last, first = passing.tokens, failing.tokens
    # Planned twice, since a pool that the scenario leaves unsized grows with the length.
    for before, after in zip(_measure_pools(passing), _measure_pools(failing), strict=True):
        pool = f"the {after.name} pool's {after.usable:,} usable blocks"
        if before.required <= before.usable and after.required > after.usable:
            yield BoundaryLimit("pool", f"{first:,} tokens are the first to need more than {pool}")
        elif before.uncapped <= before.usable and after.uncapped > after.usable:
            yield BoundaryLimit(
                "pool",
                f"{last:,} tokens fill {pool} if none behind the window is counted as recycled",
            )
        elif before.required < before.usable and after.required == after.usable:
            yield BoundaryLimit(
                "pool",
                f"{first:,} tokens are the first to need all of {pool}, "
                "so a pool sized without its null block is one short",
            )


def _measure_pools(case: Case) -> Iterator[_PoolUsage]:
    block_size = case.block_size
    for spec, block_count in plan_pools(case).items():
        yield _PoolUsage(
            name=spec.kind,
            usable=sizing.count_usable_blocks(block_count),
            required=spec.count_peak_blocks(case.tokens, case.step_tokens, block_size),
            uncapped=sizing.count_blocks(case.tokens, block_size),
        )


def _find_int32_limits(passing: Case) -> Iterator[BoundaryLimit]:
    shapes = dict.fromkeys(layer.attention for layer in passing.get_layer_stack())
    strides = [("Q", shape.q_width) for shape in shapes]
    strides += [("K and V", shape.kv_width) for shape in shapes]
    for tensor, stride in dict.fromkeys(strides):
        if passing.tokens == count_int32_rows(stride):
            rows = f"{passing.tokens:,} rows of {tensor}"
            yield BoundaryLimit(
                "int32", f"one more than {rows}, at {stride:,} values a row, passes 2^31"
            )


def _find_size_multiples(passing: Case) -> Iterator[BoundaryLimit]:
    last, settings = passing.tokens, passing.engine
    if last in {layer.attention.window for layer in passing.get_layer_stack()}:
        yield BoundaryLimit("window", f"{last:,} is the sliding window")
    chunk = settings.increment if passing.mode == "incremental" else settings.token_budget
    if chunk and last % chunk == 0:
        yield BoundaryLimit(
            "chunk", f"{last:,} is {last // chunk:,} * the step of {chunk:,} tokens"
        )
    if last % WIDEST_KV_TILE == 0:
        tiles = last // WIDEST_KV_TILE
        yield BoundaryLimit("tile", f"{last:,} is {tiles:,} * the tile of {WIDEST_KV_TILE} tokens")
    if last % passing.block_size == 0:
        blocks = last // passing.block_size
        yield BoundaryLimit(
            "block", f"{last:,} is {blocks:,} * the block of {passing.block_size} tokens"
        )
