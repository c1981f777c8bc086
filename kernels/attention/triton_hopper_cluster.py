"""Prefill at head size 512 on Hopper, in Gluon, with a cluster of two CTAs for each program.

Each CTA has 64 rows of the tile, so that its whole accumulator fits in registers, and the two share
each load of K and V. One warp group computes the weights and passes them on through shared memory.
Two more each accumulate one half of V's channels. K and each half of V have a ring and a producer.
"""

# Gluon supports only concatenation for building a tuple.
# ruff: noqa: RUF005
# mypy: allow-untyped-decorators, disable-error-code=assignment

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from stallscope.kernels.attention.triton_ring import (
    Ring,
    compute_box_slots,
    create_ring,
    destroy_ring,
    get_cluster_layout,
    get_matrix_layout,
    load_channels,
    release_stage,
    synchronize_warps,
    wait_until_drained,
    wait_until_empty,
    wait_until_full,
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
    BatchArguments,
    accumulate_blocks,
    compute_key_positions,
    compute_opaque_zero,
    compute_program_bounds,
    compute_row_pointers,
    create_accumulators,
    get_mma_layout,
    mark_done,
    mark_progress,
    start_scores,
    store_accumulators,
)

_WEIGHT_STAGE_COUNT = gl.constexpr(2)
# Registers per thread. The warp group that computes the weights gets the remaining 168.
_ACCUMULATOR_REGISTERS = gl.constexpr(160)
_PRODUCER_REGISTERS = gl.constexpr(24)


class WeightQueue(NamedTuple):
    ring: Ring
    row_values: gl.shared_memory_descriptor
    """For each stage, the rescale factors of its KV tile. After the last tile, the row sums."""


@gluon.jit
def _fill_ring(
    ring: Ring,
    cache: tma.tensor_descriptor,
    batch: BatchArguments,
    block_table: gl.tensor,
    table_width: gl.tensor,
    PART: gl.constexpr,
    PART_COUNT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Loads part `PART` of the channels of each KV tile."""
    WIDTH: gl.constexpr = CONFIG.shape.head_dim // PART_COUNT
    bounds = compute_program_bounds(batch, CONFIG)
    table = block_table + bounds.sequence.to(gl.int64) * table_width
    channel = bounds.kv_head * CONFIG.shape.head_dim + PART * WIDTH
    block = 0
    for kv_tile in range(bounds.first_tile, bounds.stop_tile):
        slots = compute_box_slots(cache, bounds, table, kv_tile, CONFIG)
        block = load_channels(ring, block, cache, slots, channel, WIDTH, 0, 1)
    wait_until_drained(ring, block)


@gluon.jit
def _load_queries(
    buffers: gl.shared_memory_descriptor,
    q: gl.tensor,
    bounds: TileBounds,
    QUERY_OFFSET: gl.constexpr,
    CONFIG: gl.constexpr,
) -> Any:
    """Returns the first half of Q's channels in registers, and copies the second to `buffers`.

    Operands in registers save shared memory, and bandwidth that would otherwise limit QK.
    """
    WIDTH: gl.constexpr = CONFIG.tiles.stage_width
    COUNT: gl.constexpr = buffers.shape[0]
    SCORE_LAYOUT: gl.constexpr = get_mma_layout(CONFIG.tiles.key_count, gl.num_ctas())
    pointers, row_mask = compute_row_pointers(
        q, bounds, 0, CONFIG.shape.head_dim, WIDTH, QUERY_OFFSET, CONFIG
    )
    loaded = ()
    for index in gl.static_range(2 * COUNT):
        loaded = loaded + (gl.load(pointers + index * WIDTH, mask=row_mask, other=0.0),)
    operands = ()
    for index in gl.static_range(COUNT):
        buffers.index(index).store(loaded[index])
        operands = operands + (buffers.index(index).load(gl.DotOperandLayout(0, SCORE_LAYOUT, 2)),)
    for index in gl.static_range(COUNT):
        buffers.index(index).store(loaded[COUNT + index])
    hopper.fence_async_shared()
    synchronize_warps()
    return operands


@gluon.jit
def _write_weights(
    queue: WeightQueue, step: gl.tensor, weights: gl.tensor, row_values: gl.tensor
) -> None:
    stage = wait_until_empty(queue.ring, step)
    queue.row_values.index(step % _WEIGHT_STAGE_COUNT).store(row_values)
    if weights is not None:
        stage.store(weights.to(stage.dtype))
        hopper.fence_async_shared()


@gluon.jit
def _publish_weights(queue: WeightQueue, step: gl.tensor) -> None:
    """Passes on what `_write_weights` wrote for `step`. Does nothing if `step` is -1."""
    mbarrier.arrive(queue.ring.full_barriers.index(step & _WEIGHT_STAGE_COUNT - 1), pred=step >= 0)


@gluon.jit
def _compute_weights(
    queue: WeightQueue,
    key_ring: Ring,
    query_buffers: gl.shared_memory_descriptor,
    batch: BatchArguments,
    q: gl.tensor,
    sinks: gl.tensor,
    beacon: gl.tensor,
    launch: gl.tensor,
    wait_state: gl.tensor,
    scale: gl.tensor,
    CONFIG: gl.constexpr,
    QUERY_OFFSET: gl.constexpr,
    WAIT: gl.constexpr,
) -> None:
    KEY_COUNT: gl.constexpr = CONFIG.tiles.key_count
    BUFFER_COUNT: gl.constexpr = query_buffers.shape[0]
    BLOCK_COUNT: gl.constexpr = 2 * BUFFER_COUNT
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, get_mma_layout(KEY_COUNT, gl.num_ctas()))
    bounds = compute_program_bounds(batch, CONFIG)
    query_operands = _load_queries(query_buffers, q, bounds, QUERY_OFFSET, CONFIG)
    rows = gl.arange(0, CONFIG.tiles.row_count, ROW_LAYOUT)
    token, head = get_tokens_and_heads(bounds, rows, CONFIG)
    row_max, row_sum = initialize_softmax(sinks, bounds, head)
    next_marked_tile = bounds.first_tile
    step_count = bounds.stop_tile - bounds.first_tile
    for step in range(step_count):
        kv_tile = bounds.first_tile + step
        next_marked_tile = mark_progress(
            bounds, kv_tile, next_marked_tile, beacon, launch, wait_state, CONFIG, WAIT
        )
        query_blocks = query_operands
        for index in gl.static_range(BUFFER_COUNT):
            query_blocks = query_blocks + (query_buffers.index(compute_opaque_zero(step) + index),)
        pending = start_scores(key_ring, step * BLOCK_COUNT, query_blocks)
        # The previous tile's products with V start only now, so that they run during the softmax.
        _publish_weights(queue, step - 1)
        scores = hopper.warpgroup_mma_wait(0, [pending])
        release_stage(key_ring, (step + 1) * BLOCK_COUNT - 1)
        weights, factor, row_max, row_sum = update_softmax(
            scores, row_max, row_sum, bounds, token, compute_key_positions(kv_tile, KEY_COUNT),
            is_masked_tile(bounds, kv_tile), scale, CONFIG,
        )  # fmt: skip
        _write_weights(queue, step, weights, factor)
    _publish_weights(queue, step_count - 1)
    _write_weights(queue, step_count, None, row_sum)
    _publish_weights(queue, step_count)


@gluon.jit
def _accumulate_half(
    queue: WeightQueue,
    ring: Ring,
    batch: BatchArguments,
    out: gl.tensor,
    HALF: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Computes one half of the output channels, from the blocks of V in `ring`."""
    WIDTH: gl.constexpr = CONFIG.tiles.stage_width
    HALF_WIDTH: gl.constexpr = CONFIG.tiles.value_width
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, get_mma_layout(WIDTH, gl.num_ctas()))
    bounds = compute_program_bounds(batch, CONFIG)
    accumulators = create_accumulators(HALF_WIDTH, WIDTH)
    step_count = bounds.stop_tile - bounds.first_tile
    for step in range(step_count):
        weights = wait_until_full(queue.ring, step)
        factor = queue.row_values.index(step % _WEIGHT_STAGE_COUNT).load(ROW_LAYOUT)
        accumulators, _next_block = accumulate_blocks(
            ring, step * len(accumulators), accumulators, weights, factor,
            bounds, bounds.first_tile + step, CONFIG,
        )  # fmt: skip
        release_stage(queue.ring, step)
    wait_until_full(queue.ring, step_count)
    row_sum = queue.row_values.index(step_count % _WEIGHT_STAGE_COUNT).load(ROW_LAYOUT)

    pointers, row_mask = compute_row_pointers(
        out, bounds, compute_opaque_zero(bounds.stop_tile),
        CONFIG.shape.value_dim, WIDTH, compute_row_offset, CONFIG,
    )  # fmt: skip
    # Every copy into `ring` has been consumed, so its stages are free.
    STAGING_LAYOUT: gl.constexpr = get_matrix_layout(gl.num_ctas(), True)
    staging = ()
    for index in gl.static_range(len(accumulators)):
        stage = ring.stages.index(index)
        staging = staging + (stage.reinterpret(stage.dtype, pointers.shape, STAGING_LAYOUT),)
    store_accumulators(pointers + HALF * HALF_WIDTH, row_mask, accumulators, row_sum, staging)


@gluon.jit(
    do_not_specialize=["launch", "sequence_count", "tile_count", "table_width", "interleave_heads"]
)
def cluster_paged_attention(
    q: gl.tensor,
    k_cache: tma.tensor_descriptor,
    v_cache: tma.tensor_descriptor,
    out: gl.tensor,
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
    QUERY_OFFSET: gl.constexpr,
    WAIT: gl.constexpr,
) -> None:
    """One program per (KV head, query tile)."""
    DTYPE: gl.constexpr = k_cache.dtype
    ROW_COUNT: gl.constexpr = CONFIG.tiles.row_count
    KEY_COUNT: gl.constexpr = CONFIG.tiles.key_count
    WIDTH: gl.constexpr = CONFIG.tiles.stage_width
    VECTOR_LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(
        1, 1, 1, [0], get_cluster_layout(gl.num_ctas(), 1)
    )
    batch = BatchArguments(query_starts, kv_lens, sequence_count, tile_count, interleave_heads)
    query_buffers = gl.allocate_shared_memory(
        DTYPE,
        [CONFIG.shape.head_dim // (2 * WIDTH), ROW_COUNT, WIDTH],
        get_matrix_layout(gl.num_ctas(), True),
    )
    key_ring = create_ring(DTYPE, CONFIG.tiles.stage_count, KEY_COUNT, WIDTH, 1, 1)
    first_ring = create_ring(DTYPE, CONFIG.tiles.value_stage_count, KEY_COUNT, WIDTH, 1, 1)
    second_ring = create_ring(DTYPE, CONFIG.tiles.value_stage_count, KEY_COUNT, WIDTH, 1, 1)
    queue = WeightQueue(
        create_ring(DTYPE, _WEIGHT_STAGE_COUNT, ROW_COUNT, KEY_COUNT, 1, 2, SPLITS_ROWS=True),
        gl.allocate_shared_memory(gl.float32, [_WEIGHT_STAGE_COUNT, ROW_COUNT], VECTOR_LAYOUT),
    )
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_compute_weights, (queue, key_ring, query_buffers, batch, q, sinks, beacon, launch,
                                wait_state, scale, CONFIG, QUERY_OFFSET, WAIT)),
            (_accumulate_half, (queue, first_ring, batch, out, 0, CONFIG)),
            (_accumulate_half, (queue, second_ring, batch, out, 1, CONFIG)),
            (_fill_ring, (key_ring, k_cache, batch, block_table, table_width, 0, 1, CONFIG)),
            (_fill_ring, (first_ring, v_cache, batch, block_table, table_width, 0, 2, CONFIG)),
            (_fill_ring, (second_ring, v_cache, batch, block_table, table_width, 1, 2, CONFIG)),
        ],
        [4, 4, 1, 1, 1],
        [_ACCUMULATOR_REGISTERS, _ACCUMULATOR_REGISTERS,
         _PRODUCER_REGISTERS, _PRODUCER_REGISTERS, _PRODUCER_REGISTERS],
    )  # fmt: skip
    destroy_ring(key_ring)
    destroy_ring(first_ring)
    destroy_ring(second_ring)
    destroy_ring(queue.ring)
    mark_done(beacon, launch)
