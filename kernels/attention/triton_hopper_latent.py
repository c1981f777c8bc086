"""Latent attention on Hopper, in Gluon: prefill and split-KV decode.

A K row is a latent part, which is also V, followed by a RoPE part. Each is loaded once. A tile has
64 rows, and each of two warp groups accumulates one half of V's channels for all of them. The
first warp group also computes the scores, and passes the weights on through shared memory.
"""

# mypy: allow-untyped-decorators, disable-error-code=assignment

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from stallscope.kernels.attention.triton_ring import (
    MATRIX_LAYOUT,
    PRODUCER_COUNT,
    Ring,
    arrive_as_warp_group,
    compute_box_slots,
    create_ring,
    destroy_ring,
    load_channels,
    release_stage,
    synchronize_warps,
    wait_until_empty,
    wait_until_full,
)
from stallscope.kernels.attention.triton_tile import (
    TileBounds,
    compute_tile_bounds,
    get_tokens_and_heads,
    initialize_softmax,
    is_masked_tile,
    store_output,
    update_softmax,
)
from stallscope.kernels.attention.triton_warp_group import (
    CONSUMER_REGISTERS,
    GROUP_ROW_COUNT,
    PRODUCER_REGISTERS,
    accumulate_values,
    compute_key_positions,
    compute_row_pointers,
    get_mma_layout,
    mark_done,
    mark_progress,
)

_VECTOR_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class SharedBuffers(NamedTuple):
    latent_queries: gl.shared_memory_descriptor
    rope_queries: gl.shared_memory_descriptor
    latent_ring: Ring
    """Two blocks per KV tile. Each is released by the warp group that accumulates that half."""
    rope_ring: Ring
    weight_ring: Ring
    """One stage, whose barriers also guard `row_values`."""
    row_values: gl.shared_memory_descriptor
    """The rescale factors of each KV tile, and finally the row sums."""


@gluon.jit
def _load_keys(
    buffers: SharedBuffers,
    bounds: TileBounds,
    table: gl.tensor,
    cache: tma.tensor_descriptor,
    PRODUCER: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    LATENT_DIM: gl.constexpr = CONFIG.shape.value_dim
    ROPE_DIM: gl.constexpr = CONFIG.shape.tail_width
    channel = bounds.kv_head * CONFIG.shape.head_dim
    rope_channel = channel + LATENT_DIM
    for step in range(bounds.stop_tile - bounds.first_tile):
        slots = compute_box_slots(cache, bounds, table, bounds.first_tile + step, CONFIG)
        load_channels(buffers.rope_ring, step, cache, slots, rope_channel, ROPE_DIM, PRODUCER)
        load_channels(buffers.latent_ring, 2 * step, cache, slots, channel, LATENT_DIM, PRODUCER)


@gluon.jit
def _load_queries(
    buffers: SharedBuffers,
    q: gl.tensor,
    bounds: TileBounds,
    QUERY_OFFSET: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    HEAD_DIM: gl.constexpr = CONFIG.shape.head_dim
    HALF_WIDTH: gl.constexpr = CONFIG.shape.value_dim // 2
    ROPE_DIM: gl.constexpr = CONFIG.shape.tail_width
    pointers, mask = compute_row_pointers(q, bounds, 0, HEAD_DIM, HALF_WIDTH, QUERY_OFFSET, CONFIG)
    rope_pointers, _ = compute_row_pointers(q, bounds, 0, HEAD_DIM, ROPE_DIM, QUERY_OFFSET, CONFIG)
    first_half = gl.load(pointers, mask=mask, other=0.0)
    second_half = gl.load(pointers + HALF_WIDTH, mask=mask, other=0.0)
    rope_part = gl.load(rope_pointers + 2 * HALF_WIDTH, mask=mask, other=0.0)
    buffers.latent_queries.index(0).store(first_half)
    buffers.latent_queries.index(1).store(second_half)
    buffers.rope_queries.store(rope_part)
    hopper.fence_async_shared()
    synchronize_warps()


@gluon.jit
def _compute_scores(buffers: SharedBuffers, step: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    KEY_COUNT: gl.constexpr = buffers.rope_ring.stages.shape[1]
    scores = gl.zeros([GROUP_ROW_COUNT, KEY_COUNT], gl.float32, LAYOUT)
    keys = wait_until_full(buffers.rope_ring, step).permute([1, 0])
    scores = hopper.warpgroup_mma(buffers.rope_queries, keys, scores, use_acc=False, is_async=True)
    for half in gl.static_range(2):
        latent_keys = wait_until_full(buffers.latent_ring, 2 * step + half).permute([1, 0])
        queries = buffers.latent_queries.index(half)
        scores = hopper.warpgroup_mma(queries, latent_keys, scores, is_async=True)
    return hopper.warpgroup_mma_wait(0, [scores])


@gluon.jit
def _send_to_second_group(
    buffers: SharedBuffers, step: gl.tensor, weights: gl.tensor, row_values: gl.tensor
) -> None:
    stage = wait_until_empty(buffers.weight_ring, step)
    buffers.row_values.store(row_values)
    if weights is not None:
        stage.store(weights)
        hopper.fence_async_shared()
    arrive_as_warp_group(buffers.weight_ring.full_barriers.index(0))


@gluon.jit
def _store_half(
    out: gl.tensor,
    log_sums: gl.tensor,
    accumulator: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    bounds: TileBounds,
    split_count: gl.tensor,
    HALF: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    HALF_WIDTH: gl.constexpr = CONFIG.shape.value_dim // 2
    LAYOUT: gl.constexpr = get_mma_layout(HALF_WIDTH)
    rows = gl.arange(0, GROUP_ROW_COUNT, gl.SliceLayout(1, LAYOUT))
    token, head = get_tokens_and_heads(bounds, rows, CONFIG)
    channels = HALF * HALF_WIDTH + gl.arange(0, HALF_WIDTH, gl.SliceLayout(0, LAYOUT))
    store_output(
        out, log_sums, accumulator, row_max, row_sum,
        bounds, token, head, channels, split_count, CONFIG,
    )  # fmt: skip


@gluon.jit
def _attend_first_half(
    buffers: SharedBuffers,
    bounds: TileBounds,
    q: gl.tensor,
    out: gl.tensor,
    log_sums: gl.tensor,
    sinks: gl.tensor,
    beacon: gl.tensor,
    launch: gl.tensor,
    wait_state: gl.tensor,
    split_count: gl.tensor,
    scale: gl.tensor,
    CONFIG: gl.constexpr,
    QUERY_OFFSET: gl.constexpr,
    WAIT: gl.constexpr,
) -> None:
    """Computes the weights, and the first half of the output channels."""
    KEY_COUNT: gl.constexpr = CONFIG.tiles.key_count
    HALF_WIDTH: gl.constexpr = CONFIG.shape.value_dim // 2
    SCORE_LAYOUT: gl.constexpr = get_mma_layout(KEY_COUNT)
    OUTPUT_LAYOUT: gl.constexpr = get_mma_layout(HALF_WIDTH)
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, OUTPUT_LAYOUT)

    _load_queries(buffers, q, bounds, QUERY_OFFSET, CONFIG)
    rows = gl.arange(0, GROUP_ROW_COUNT, gl.SliceLayout(1, SCORE_LAYOUT))
    token, head = get_tokens_and_heads(bounds, rows, CONFIG)
    row_max, row_sum = initialize_softmax(sinks, bounds, head)
    accumulator = gl.zeros([GROUP_ROW_COUNT, HALF_WIDTH], gl.float32, OUTPUT_LAYOUT)
    next_marked_tile = bounds.first_tile
    step_count = bounds.stop_tile - bounds.first_tile
    for step in range(step_count):
        kv_tile = bounds.first_tile + step
        next_marked_tile = mark_progress(
            bounds, kv_tile, next_marked_tile, beacon, launch, wait_state, CONFIG, WAIT
        )
        scores = _compute_scores(buffers, step, SCORE_LAYOUT)
        key = compute_key_positions(kv_tile, KEY_COUNT)
        weights, factor, row_max, row_sum = update_softmax(
            scores, row_max, row_sum, bounds, token, key,
            is_masked_tile(bounds, kv_tile), scale, CONFIG,
        )  # fmt: skip
        weights = weights.to(buffers.rope_queries.dtype)
        _send_to_second_group(buffers, step, weights, factor)
        weights = gl.convert_layout(weights, gl.DotOperandLayout(0, OUTPUT_LAYOUT, 2), True)
        accumulator = accumulate_values(
            buffers.latent_ring, 2 * step, accumulator, weights, factor, bounds, kv_tile, CONFIG
        )
        release_stage(buffers.rope_ring, step)
    _send_to_second_group(buffers, step_count, None, row_sum)
    row_max = gl.convert_layout(row_max, ROW_LAYOUT, assert_trivial=True)
    row_sum = gl.convert_layout(row_sum, ROW_LAYOUT, assert_trivial=True)
    _store_half(out, log_sums, accumulator, row_max, row_sum, bounds, split_count, 0, CONFIG)


@gluon.jit
def _attend_second_half(
    buffers: SharedBuffers,
    bounds: TileBounds,
    out: gl.tensor,
    split_count: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """Computes the second half of the output channels, from the first warp group's weights."""
    HALF_WIDTH: gl.constexpr = CONFIG.shape.value_dim // 2
    OUTPUT_LAYOUT: gl.constexpr = get_mma_layout(HALF_WIDTH)
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, OUTPUT_LAYOUT)

    accumulator = gl.zeros([GROUP_ROW_COUNT, HALF_WIDTH], gl.float32, OUTPUT_LAYOUT)
    step_count = bounds.stop_tile - bounds.first_tile
    for step in range(step_count):
        kv_tile = bounds.first_tile + step
        weights = wait_until_full(buffers.weight_ring, step)
        factor = buffers.row_values.load(ROW_LAYOUT)
        accumulator = accumulate_values(
            buffers.latent_ring, 2 * step + 1, accumulator, weights, factor, bounds, kv_tile, CONFIG
        )
        release_stage(buffers.weight_ring, step)
    wait_until_full(buffers.weight_ring, step_count)
    row_sum = buffers.row_values.load(ROW_LAYOUT)
    _store_half(out, None, accumulator, None, row_sum, bounds, split_count, 1, CONFIG)


@gluon.jit(
    do_not_specialize=["launch", "sequence_count", "tile_count", "split_count", "table_width"]
)
def hopper_latent_attention(
    q: gl.tensor,
    k_cache: tma.tensor_descriptor,
    out: gl.tensor,
    log_sums: gl.tensor,
    query_starts: gl.tensor,
    kv_lens: gl.tensor,
    block_table: gl.tensor,
    sinks: gl.tensor,
    wait_state: gl.tensor,
    beacon: gl.tensor,
    launch: gl.tensor,
    sequence_count: gl.tensor,
    tile_count: gl.tensor,
    split_count: gl.tensor,
    table_width: gl.tensor,
    scale: gl.tensor,
    CONFIG: gl.constexpr,
    QUERY_OFFSET: gl.constexpr,
    WAIT: gl.constexpr,
) -> None:
    """One program per (KV head, split, query tile). See `store_output` for `out`."""
    DTYPE: gl.constexpr = k_cache.dtype
    KEY_COUNT: gl.constexpr = CONFIG.tiles.key_count
    STAGE_COUNT: gl.constexpr = CONFIG.tiles.stage_count
    HALF_WIDTH: gl.constexpr = CONFIG.shape.value_dim // 2
    ROPE_DIM: gl.constexpr = CONFIG.shape.tail_width
    bounds = compute_tile_bounds(
        gl.program_id(0), query_starts, kv_lens, sequence_count, tile_count, split_count, CONFIG
    )
    table = block_table + bounds.sequence.to(gl.int64) * table_width
    buffers = SharedBuffers(
        gl.allocate_shared_memory(DTYPE, [2, GROUP_ROW_COUNT, HALF_WIDTH], MATRIX_LAYOUT),
        gl.allocate_shared_memory(DTYPE, [GROUP_ROW_COUNT, ROPE_DIM], MATRIX_LAYOUT),
        create_ring(DTYPE, 2 * STAGE_COUNT, KEY_COUNT, HALF_WIDTH, PRODUCER_COUNT, 1),
        create_ring(DTYPE, STAGE_COUNT, KEY_COUNT, ROPE_DIM, PRODUCER_COUNT, 1),
        create_ring(DTYPE, 1, GROUP_ROW_COUNT, KEY_COUNT, 1, 1),
        gl.allocate_shared_memory(gl.float32, [GROUP_ROW_COUNT], _VECTOR_LAYOUT),
    )
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_attend_first_half, (buffers, bounds, q, out, log_sums, sinks, beacon, launch,
                                  wait_state, split_count, scale, CONFIG, QUERY_OFFSET, WAIT)),
            (_attend_second_half, (buffers, bounds, out, split_count, CONFIG)),
            (_load_keys, (buffers, bounds, table, k_cache, 0, CONFIG)),
            (_load_keys, (buffers, bounds, table, k_cache, 1, CONFIG)),
        ],
        [4, 1, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS, PRODUCER_REGISTERS],
    )  # fmt: skip
    destroy_ring(buffers.latent_ring)
    destroy_ring(buffers.rope_ring)
    destroy_ring(buffers.weight_ring)
    mark_done(beacon, launch)
