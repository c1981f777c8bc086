"""Prefill on Hopper, in Gluon: consumer warp groups of 64 rows each, and two producer warps.

At head size 512 only half of a tile's accumulator fits in registers. For each pass over a range of
keys, the kernel therefore attends with one half of V and spills the weights, then swaps the halves
and reloads the weights. No score is computed twice.
"""

# Gluon supports only concatenation for building a tuple.
# ruff: noqa: RUF005
# mypy: allow-untyped-decorators, disable-error-code="assignment,no-any-return"

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from stallscope.kernels.attention.triton_ring import (
    IS_TRITON_3_9,
    MATRIX_LAYOUT,
    PRODUCER_COUNT,
    Ring,
    compute_box_slots,
    create_barriers,
    create_ring,
    destroy_ring,
    invalidate_barriers,
    load_channels,
    release_stage,
    synchronize_warps,
    wait_until_full,
)
from stallscope.kernels.attention.triton_spill import (
    reload_matrices,
    reload_matrix,
    spill_matrices,
    spill_matrix,
)
from stallscope.kernels.attention.triton_tile import (
    TileBounds,
    compute_row_offset,
    get_tokens_and_heads,
    initialize_softmax,
    is_masked_tile,
    update_softmax,
)
from stallscope.kernels.attention.triton_warp_group import (
    CONSUMER_REGISTERS,
    GROUP_ROW_COUNT,
    PRODUCER_REGISTERS,
    BatchArguments,
    accumulate_blocks,
    compute_key_positions,
    compute_opaque_zero,
    compute_program_bounds,
    compute_row_pointers,
    compute_scores,
    create_accumulators,
    get_mma_layout,
    mark_done,
    mark_progress,
    rescale_rows,
    start_scores,
    store_accumulators,
    wait_for_values,
)
from stallscope.kernels.attention.triton_workspace import acquire_buffer, release_buffer


class ConsumerArguments(NamedTuple):
    q: gl.tensor
    out: gl.tensor
    scale: gl.tensor
    query_blocks: gl.shared_memory_descriptor
    softmax_barriers: gl.shared_memory_descriptor


class RowState(NamedTuple):
    """A warp group's rows before the first KV tile."""

    token: gl.tensor
    max: gl.tensor
    sum: gl.tensor
    accumulators: gl.tuple


@gluon.constexpr_function
def _get_register_limits(group_count: int, value_part_count: int) -> list[int]:
    """Returns the registers per thread of each partition after the first, which gets the rest."""
    if group_count == 3:
        return [160, 32, 32, 160]
    # At head size 512, 8 more consumer registers reduce Triton 3.9's spills in the main loop.
    extra_count = 8 if IS_TRITON_3_9 and value_part_count > 1 else 0
    producer_limit = PRODUCER_REGISTERS.value - group_count * extra_count
    return [CONSUMER_REGISTERS.value + extra_count, producer_limit, producer_limit]


@gluon.jit
def _load_kv_tiles(
    ring: Ring,
    batch: BatchArguments,
    block_table: gl.tensor,
    table_width: gl.tensor,
    k_cache: tma.tensor_descriptor,
    v_cache: tma.tensor_descriptor,
    PRODUCER: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Fills `ring` in the order in which `_attend_rows` reads it."""
    HEAD_DIM: gl.constexpr = CONFIG.shape.head_dim
    VALUE_WIDTH: gl.constexpr = CONFIG.tiles.value_width
    bounds = compute_program_bounds(batch, CONFIG)
    table = block_table + bounds.sequence.to(gl.int64) * table_width
    key_channel = bounds.kv_head * HEAD_DIM
    first_value_channel = bounds.kv_head * CONFIG.shape.value_dim
    block = 0
    half = 0
    for start in range(bounds.first_tile, bounds.stop_tile, CONFIG.tiles.tiles_per_pass):
        stop = gl.minimum(start + CONFIG.tiles.tiles_per_pass, bounds.stop_tile)
        for kv_tile in range(start, stop):
            slots = compute_box_slots(k_cache, bounds, table, kv_tile, CONFIG)
            block = load_channels(ring, block, k_cache, slots, key_channel, HEAD_DIM, PRODUCER)
            channel = first_value_channel + half * VALUE_WIDTH
            block = load_channels(ring, block, v_cache, slots, channel, VALUE_WIDTH, PRODUCER)
        if CONFIG.value_part_count > 1:
            half ^= 1
            for kv_tile in range(start, stop):
                slots = compute_box_slots(v_cache, bounds, table, kv_tile, CONFIG)
                channel = first_value_channel + half * VALUE_WIDTH
                block = load_channels(ring, block, v_cache, slots, channel, VALUE_WIDTH, PRODUCER)


@gluon.jit
def _get_query_blocks(
    arguments: ConsumerArguments, block: gl.tensor, GROUP: gl.constexpr, CONFIG: gl.constexpr
) -> Any:
    BLOCK_COUNT: gl.constexpr = CONFIG.shape.head_dim // CONFIG.tiles.stage_width
    first_index = compute_opaque_zero(block) + GROUP * BLOCK_COUNT
    query_blocks = ()
    for index in gl.static_range(BLOCK_COUNT):
        query_blocks = query_blocks + (arguments.query_blocks.index(first_index + index),)
    return query_blocks


@gluon.jit
def _load_queries(
    arguments: ConsumerArguments,
    bounds: TileBounds,
    GROUP: gl.constexpr,
    QUERY_OFFSET: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Copies the rows of warp group `GROUP` from Q to shared memory."""
    HEAD_DIM: gl.constexpr = CONFIG.shape.head_dim
    WIDTH: gl.constexpr = CONFIG.tiles.stage_width
    pointers, row_mask = compute_row_pointers(
        arguments.q, bounds, GROUP * GROUP_ROW_COUNT, HEAD_DIM, WIDTH, QUERY_OFFSET, CONFIG
    )
    loaded = ()
    for index in gl.static_range(HEAD_DIM // WIDTH):
        loaded = loaded + (gl.load(pointers + index * WIDTH, mask=row_mask, other=0.0),)
    for index in gl.static_range(len(loaded)):
        arguments.query_blocks.index(GROUP * len(loaded) + index).store(loaded[index])
    hopper.fence_async_shared()
    synchronize_warps()


@gluon.jit
def _attend_overlapped(
    arguments: ConsumerArguments,
    ring: Ring,
    bounds: TileBounds,
    rows: RowState,
    beacon: gl.tensor,
    launch: gl.tensor,
    wait_state: gl.tensor,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
    WAIT: gl.constexpr,
) -> tuple[Any, gl.tensor]:
    """Runs each KV tile's softmax during the previous tile's product with V.

    A tile is one block of K and one of V. Returns the accumulators and the row sums.
    """
    KEY_COUNT: gl.constexpr = CONFIG.tiles.key_count
    DTYPE: gl.constexpr = ring.stages.dtype
    token, row_max, row_sum, accumulator = rows.token, rows.max, rows.sum, rows.accumulators[0]
    WEIGHT_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator.type.layout, 2)
    query_blocks = (arguments.query_blocks.index(GROUP),)
    step_count = bounds.stop_tile - bounds.first_tile
    if step_count > 0:
        first_tile, next_marked_tile = bounds.first_tile, bounds.first_tile
        if GROUP == 0:
            next_marked_tile = mark_progress(
                bounds, first_tile, next_marked_tile, beacon, launch, wait_state, CONFIG, WAIT
            )
        weights, factor, row_max, row_sum = update_softmax(
            compute_scores(ring, gl.to_tensor(0), query_blocks), row_max, row_sum, bounds, token,
            compute_key_positions(first_tile, KEY_COUNT), is_masked_tile(bounds, first_tile),
            arguments.scale, CONFIG,
        )  # fmt: skip
        operand = gl.convert_layout(weights.to(DTYPE), WEIGHT_LAYOUT, assert_trivial=True)
        for step in range(1, step_count):
            kv_tile, key_block, value_block = first_tile + step, 2 * step, 2 * step - 1
            if GROUP == 0:
                next_marked_tile = mark_progress(
                    bounds, kv_tile, next_marked_tile, beacon, launch, wait_state, CONFIG, WAIT
                )
            values = wait_for_values(ring, value_block, bounds, kv_tile - 1, CONFIG)
            pending_scores = start_scores(ring, key_block, query_blocks)
            pending = hopper.warpgroup_mma(operand, values, accumulator, is_async=True)
            scores = hopper.warpgroup_mma_wait(1, [pending_scores])
            release_stage(ring, key_block)
            weights, factor, row_max, row_sum = update_softmax(
                scores, row_max, row_sum, bounds, token, compute_key_positions(kv_tile, KEY_COUNT),
                is_masked_tile(bounds, kv_tile), arguments.scale, CONFIG,
            )  # fmt: skip
            # This returns at once, but keeps ptxas from moving the next wait before the softmax.
            wait_until_full(ring, value_block)
            accumulator, operand = hopper.warpgroup_mma_wait(0, [pending, operand])
            release_stage(ring, value_block)
            operand = gl.convert_layout(weights.to(DTYPE), WEIGHT_LAYOUT, assert_trivial=True)
            accumulator = rescale_rows(accumulator, factor)
        values = wait_for_values(ring, 2 * step_count - 1, bounds, bounds.stop_tile - 1, CONFIG)
        pending = hopper.warpgroup_mma(operand, values, accumulator, is_async=True)
        accumulator, operand = hopper.warpgroup_mma_wait(0, [pending, operand])
    return (accumulator,), row_sum


@gluon.jit
def _attend_in_passes(
    arguments: ConsumerArguments,
    ring: Ring,
    bounds: TileBounds,
    rows: RowState,
    spill: gl.tensor,
    beacon: gl.tensor,
    launch: gl.tensor,
    wait_state: gl.tensor,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
    WAIT: gl.constexpr,
) -> tuple[Any, gl.tensor, gl.tensor]:
    """Runs QK, softmax and the product with V in sequence, while other warp groups fill the gaps.

    Returns the accumulators, the row sums, and the half of V to which the accumulators belong.
    """
    GROUP_COUNT: gl.constexpr = CONFIG.tiles.consumer_count
    KEY_COUNT: gl.constexpr = CONFIG.tiles.key_count
    TILES_PER_PASS: gl.constexpr = CONFIG.tiles.tiles_per_pass
    VALUE_WIDTH: gl.constexpr = CONFIG.tiles.value_width
    BLOCKS_PER_TILE: gl.constexpr = (CONFIG.shape.head_dim + VALUE_WIDTH) // ring.stages.shape[2]
    HALF_SIZE: gl.constexpr = GROUP_ROW_COUNT * VALUE_WIDTH
    WEIGHTS_SIZE: gl.constexpr = GROUP_ROW_COUNT * KEY_COUNT
    DTYPE: gl.constexpr = ring.stages.dtype
    token, row_max, row_sum, accumulators = rows.token, rows.max, rows.sum, rows.accumulators
    WEIGHT_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulators[0].type.layout, 2)
    row_indices = gl.arange(0, GROUP_ROW_COUNT, token.type.layout)
    if spill is not None:
        spilled_halves = spill.to(gl.pointer_type(gl.float32))
        spilled_factors = spilled_halves + 2 * HALF_SIZE
        spilled_weights = spilled_factors + GROUP_ROW_COUNT * TILES_PER_PASS
        spilled_weights = spilled_weights.to(gl.pointer_type(DTYPE))

    block = gl.to_tensor(0)
    half = gl.to_tensor(0)
    next_marked_tile = bounds.first_tile
    for start in range(bounds.first_tile, bounds.stop_tile, TILES_PER_PASS):
        stop = gl.minimum(start + TILES_PER_PASS, bounds.stop_tile)
        for kv_tile in range(start, stop):
            if GROUP == 0:
                next_marked_tile = mark_progress(
                    bounds, kv_tile, next_marked_tile, beacon, launch, wait_state, CONFIG, WAIT
                )
            query_blocks = _get_query_blocks(arguments, block, GROUP, CONFIG)
            scores = compute_scores(ring, block, query_blocks)
            block += len(query_blocks)
            key = compute_key_positions(kv_tile, KEY_COUNT)
            # While one warp group runs softmax, the other has matrix products to run.
            if CONFIG.tiles.alternate_softmax:
                phase = (block // BLOCKS_PER_TILE + (GROUP == 0)) & 1
                mbarrier.wait(arguments.softmax_barriers.index(GROUP), phase)
            weights, factor, row_max, row_sum = update_softmax(
                scores, row_max, row_sum, bounds, token, key,
                is_masked_tile(bounds, kv_tile), arguments.scale, CONFIG,
            )  # fmt: skip
            weights = gl.convert_layout(weights.to(DTYPE), WEIGHT_LAYOUT, assert_trivial=True)
            if spill is not None:
                spill_matrix(spilled_weights + (kv_tile - start) * WEIGHTS_SIZE, weights)
                gl.store(
                    spilled_factors + (kv_tile - start) * GROUP_ROW_COUNT + row_indices, factor
                )
            if CONFIG.tiles.alternate_softmax:
                synchronize_warps()
                # Waiting for V here keeps ptxas from moving the arrival before the softmax.
                wait_until_full(ring, block)
                mbarrier.arrive(arguments.softmax_barriers.index((GROUP + 1) % GROUP_COUNT))
            accumulators, block = accumulate_blocks(
                ring, block, accumulators, weights, factor, bounds, kv_tile, CONFIG
            )
        if spill is not None:
            spill_matrices(spilled_halves + half * HALF_SIZE, accumulators)
            half ^= 1
            tile_weights = reload_matrix(spilled_weights, KEY_COUNT, WEIGHT_LAYOUT)
            tile_factor = gl.load(spilled_factors + row_indices)
            accumulators = reload_matrices(
                spilled_halves + half * HALF_SIZE, accumulators, start > bounds.first_tile
            )
            for index in range(stop - start):
                next_index = gl.minimum(index + 1, stop - start - 1)
                next_weights = reload_matrix(
                    spilled_weights + next_index * WEIGHTS_SIZE, KEY_COUNT, WEIGHT_LAYOUT
                )
                next_factor = gl.load(spilled_factors + next_index * GROUP_ROW_COUNT + row_indices)
                accumulators, block = accumulate_blocks(
                    ring, block, accumulators, tile_weights, tile_factor,
                    bounds, start + index, CONFIG,
                )  # fmt: skip
                tile_weights, tile_factor = next_weights, next_factor
    return accumulators, row_sum, half


@gluon.jit
def _attend_rows(
    arguments: ConsumerArguments,
    ring: Ring,
    batch: BatchArguments,
    sinks: gl.tensor,
    spill: gl.tensor,
    beacon: gl.tensor,
    launch: gl.tensor,
    wait_state: gl.tensor,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
    QUERY_OFFSET: gl.constexpr,
    WAIT: gl.constexpr,
) -> None:
    """Computes the output rows of warp group `GROUP`."""
    STAGE_WIDTH: gl.constexpr = CONFIG.tiles.stage_width
    VALUE_WIDTH: gl.constexpr = CONFIG.tiles.value_width
    FIRST_ROW: gl.constexpr = GROUP * GROUP_ROW_COUNT
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, get_mma_layout(CONFIG.tiles.key_count))

    bounds = compute_program_bounds(batch, CONFIG)
    _load_queries(arguments, bounds, GROUP, QUERY_OFFSET, CONFIG)
    row_indices = FIRST_ROW + gl.arange(0, GROUP_ROW_COUNT, ROW_LAYOUT)
    token, head = get_tokens_and_heads(bounds, row_indices, CONFIG)
    row_max, row_sum = initialize_softmax(sinks, bounds, head)
    rows = RowState(token, row_max, row_sum, create_accumulators(VALUE_WIDTH, STAGE_WIDTH))
    if spill is not None:
        spill += GROUP * CONFIG.tiles.spill_words // CONFIG.tiles.consumer_count
    if CONFIG.tiles.overlaps_softmax:
        half = 0
        accumulators, row_sum = _attend_overlapped(
            arguments, ring, bounds, rows, beacon, launch, wait_state, GROUP, CONFIG, WAIT
        )
    else:
        accumulators, row_sum, half = _attend_in_passes(
            arguments, ring, bounds, rows, spill, beacon, launch, wait_state, GROUP, CONFIG, WAIT
        )

    pointers, row_mask = compute_row_pointers(
        arguments.out, bounds, FIRST_ROW + compute_opaque_zero(half),
        CONFIG.shape.value_dim, STAGE_WIDTH, compute_row_offset, CONFIG,
    )  # fmt: skip
    staging = _get_query_blocks(arguments, half, GROUP, CONFIG)
    store_accumulators(pointers + half * VALUE_WIDTH, row_mask, accumulators, row_sum, staging)
    if spill is not None:
        half ^= 1
        spilled_half = spill.to(gl.pointer_type(gl.float32)) + half * GROUP_ROW_COUNT * VALUE_WIDTH
        accumulators = reload_matrices(spilled_half, accumulators, None)
        store_accumulators(pointers + half * VALUE_WIDTH, row_mask, accumulators, row_sum, staging)


@gluon.jit(
    do_not_specialize=["launch", "sequence_count", "tile_count", "table_width", "interleave_heads"]
)
def hopper_paged_attention(
    q: gl.tensor,
    k_cache: tma.tensor_descriptor,
    v_cache: tma.tensor_descriptor,
    out: gl.tensor,
    spill: gl.tensor,
    query_starts: gl.tensor,
    kv_lens: gl.tensor,
    block_table: gl.tensor,
    sinks: gl.tensor,
    wait_state: gl.tensor,
    beacon: gl.tensor,
    launch: gl.tensor,
    sequence_count: gl.tensor,
    tile_count: gl.tensor,
    table_width: gl.tensor,
    interleave_heads: gl.tensor,
    scale: gl.tensor,
    CONFIG: gl.constexpr,
    SPILL_ROW_COUNT: gl.constexpr,
    QUERY_OFFSET: gl.constexpr,
    WAIT: gl.constexpr,
) -> None:
    """One program per (KV head, query tile)."""
    STAGE_WIDTH: gl.constexpr = CONFIG.tiles.stage_width
    GROUP_COUNT: gl.constexpr = CONFIG.tiles.consumer_count
    QUERY_BLOCK_COUNT: gl.constexpr = GROUP_COUNT * CONFIG.shape.head_dim // STAGE_WIDTH
    batch = BatchArguments(query_starts, kv_lens, sequence_count, tile_count, interleave_heads)
    if spill is not None:
        spill = acquire_buffer(spill, SPILL_ROW_COUNT, CONFIG.tiles.spill_words)
    ring = create_ring(
        k_cache.dtype, CONFIG.tiles.stage_count, CONFIG.tiles.key_count, STAGE_WIDTH,
        PRODUCER_COUNT, GROUP_COUNT,
    )  # fmt: skip
    query_blocks = gl.allocate_shared_memory(
        k_cache.dtype, [QUERY_BLOCK_COUNT, GROUP_ROW_COUNT, STAGE_WIDTH], MATRIX_LAYOUT
    )
    arguments = ConsumerArguments(q, out, scale, query_blocks, create_barriers(GROUP_COUNT, 1))
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_attend_rows, (arguments, ring, batch, sinks, spill, beacon, launch, wait_state,
                            0, CONFIG, QUERY_OFFSET, WAIT)),
            (_attend_rows, (arguments, ring, batch, sinks, spill, beacon, launch, wait_state,
                            1, CONFIG, QUERY_OFFSET, WAIT)),
            (_load_kv_tiles, (ring, batch, block_table, table_width, k_cache, v_cache, 0, CONFIG)),
            (_load_kv_tiles, (ring, batch, block_table, table_width, k_cache, v_cache, 1, CONFIG)),
            (_attend_rows, (arguments, ring, batch, sinks, spill, beacon, launch, wait_state,
                            2, CONFIG, QUERY_OFFSET, WAIT)),
        ][: GROUP_COUNT + PRODUCER_COUNT],
        [4, 1, 1, 4][: GROUP_COUNT + 1],
        _get_register_limits(GROUP_COUNT, CONFIG.value_part_count),
    )  # fmt: skip
    destroy_ring(ring)
    invalidate_barriers(arguments.softmax_barriers)
    if spill is not None:
        release_buffer(spill)
    mark_done(beacon, launch)
