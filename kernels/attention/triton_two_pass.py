"""Prefill in plain Triton, where an accumulator for all of V's channels exceeds the registers.

For each range of keys, a program first spills the softmax weights to global memory, and then
multiplies them by each half of V. No score is computed twice, and both inner loops are plain matrix
products, which Triton pipelines well.
"""

# mypy: allow-untyped-decorators

from typing import NamedTuple

import triton
import triton.language as tl

from stallscope.kernels.attention.triton_portable import (
    compute_cache_rows,
    compute_key_mask,
    load_pages,
    load_rows,
)
from stallscope.kernels.attention.triton_tile import (
    TileBounds,
    compute_tile_bounds,
    get_tokens_and_heads,
    initialize_softmax,
    is_masked_tile,
    mark_kv_tiles,
    store_output,
    update_softmax,
)
from stallscope.kernels.attention.triton_workspace import acquire_buffer, release_buffer
from stallscope.kernels.triton_beacon import mark


class SpillBuffers(NamedTuple):
    accumulators: tl.tensor
    """float32 [rows, 2 * value_width]"""
    factors: tl.tensor
    """float32 [tiles_per_pass, rows]"""
    weights: tl.tensor
    """[steps, rows, step_width], in the dtype of V"""


@triton.jit
def _divide_buffer(buffer: tl.tensor, DTYPE: tl.constexpr, CONFIG: tl.constexpr) -> SpillBuffers:
    ROW_COUNT: tl.constexpr = CONFIG.tiles.row_count
    accumulators = tl.multiple_of(buffer.to(tl.pointer_type(tl.float32)), 16)
    factors = accumulators + ROW_COUNT * 2 * CONFIG.tiles.value_width
    weights = (factors + ROW_COUNT * CONFIG.tiles.tiles_per_pass).to(tl.pointer_type(DTYPE))
    return SpillBuffers(accumulators, factors, tl.multiple_of(weights, 16))


@triton.jit
def _compute_scores(
    query_rows: tl.tensor,
    row_mask: tl.tensor,
    key_rows: tl.tensor,
    key_mask: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    HEAD_DIM: tl.constexpr = CONFIG.shape.head_dim
    STEP_WIDTH: tl.constexpr = CONFIG.tiles.step_width
    scores = tl.zeros([query_rows.shape[0], key_rows.shape[0]], tl.float32)
    for first_channel in range(0, HEAD_DIM, STEP_WIDTH):
        channels = first_channel + tl.arange(0, STEP_WIDTH)
        queries = load_rows(query_rows, row_mask, channels, HEAD_DIM)
        keys = load_rows(key_rows, key_mask, channels, HEAD_DIM)
        scores = tl.dot(queries, keys.T, scores)
    return scores


@triton.jit
def _spill_weights(
    buffers: SpillBuffers,
    index: tl.tensor,
    weights: tl.tensor,
    factor: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Stores the weights and rescale factors of KV tile `index` of a pass."""
    ROW_COUNT: tl.constexpr = CONFIG.tiles.row_count
    KEY_COUNT: tl.constexpr = CONFIG.tiles.key_count
    STEP_WIDTH: tl.constexpr = CONFIG.tiles.step_width
    rows, columns = tl.arange(0, ROW_COUNT), tl.arange(0, KEY_COUNT)
    row_pointers = buffers.weights + index * KEY_COUNT * ROW_COUNT + rows * STEP_WIDTH
    offsets = columns // STEP_WIDTH * (STEP_WIDTH * ROW_COUNT) + columns % STEP_WIDTH
    tl.store(row_pointers[:, None] + offsets[None, :], weights.to(buffers.weights.dtype.element_ty))
    tl.store(buffers.factors + index * ROW_COUNT + rows, factor)


@triton.jit
def _find_rescaled_tiles(
    buffers: SpillBuffers, start: tl.tensor, stop: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Returns, for each KV tile of a pass, its index if it rescales any row and `stop` if not."""
    ROW_COUNT: tl.constexpr = CONFIG.tiles.row_count
    indices = tl.arange(0, CONFIG.tiles.tiles_per_pass)
    pointers = buffers.factors + indices[:, None] * ROW_COUNT + tl.arange(0, ROW_COUNT)[None, :]
    factors = tl.load(pointers, mask=(start + indices < stop)[:, None], other=1.0)
    return tl.where(tl.min(factors, 1) < 1, start + indices, stop)


@triton.jit
def _accumulate_values(
    accumulator: tl.tensor,
    buffers: SpillBuffers,
    rescaled_tiles: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    v_cache: tl.tensor,
    channels: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    bounds: TileBounds,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Adds the spilled weights of the KV tiles [start, stop), times `channels` of V."""
    VALUE_DIM: tl.constexpr = CONFIG.shape.value_dim
    PAGE_SIZE: tl.constexpr = CONFIG.page_size
    ROW_COUNT: tl.constexpr = CONFIG.tiles.row_count
    WIDTH: tl.constexpr = CONFIG.tiles.step_width
    STEPS_PER_TILE: tl.constexpr = CONFIG.tiles.key_count // WIDTH
    rows, columns = tl.arange(0, ROW_COUNT), tl.arange(0, WIDTH)
    # A rescale would stall the pipeline, so the inner loop runs from one rescaled tile to the next.
    first_tile = start
    while first_tile < stop:
        stop_tile = tl.min(tl.where(rescaled_tiles > first_tile, rescaled_tiles, stop), 0)
        accumulator *= tl.load(buffers.factors + (first_tile - start) * ROW_COUNT + rows)[:, None]
        first_step = first_tile * STEPS_PER_TILE
        stop_step = tl.minimum(stop_tile * STEPS_PER_TILE, tl.cdiv(bounds.stop_key, WIDTH))
        pages = load_pages(table, table_width, first_step, first_step < stop_step, WIDTH, PAGE_SIZE)
        for step in range(first_step, stop_step):
            key = step * WIDTH + columns
            cache_rows = compute_cache_rows(pages, key, bounds.kv_head, CONFIG)
            pages = load_pages(table, table_width, step + 1, step + 1 < stop_step, WIDTH, PAGE_SIZE)
            value_rows = v_cache + cache_rows * VALUE_DIM
            values = load_rows(value_rows, compute_key_mask(bounds, key), channels, VALUE_DIM)
            step_weights = buffers.weights + (step - start * STEPS_PER_TILE) * (ROW_COUNT * WIDTH)
            weights = tl.load(step_weights + (rows[:, None] * WIDTH + columns[None, :]))
            accumulator = tl.dot(weights, values, accumulator)
        first_tile = stop_tile
    return accumulator


@triton.jit(do_not_specialize=["launch", "sequence_count", "tile_count", "table_width"])
def two_pass_paged_attention(
    q: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    out: tl.tensor,
    spill: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    block_table: tl.tensor,
    sinks: tl.tensor,
    wait_state: tl.tensor,
    beacon: tl.tensor,
    launch: tl.tensor,
    sequence_count: tl.tensor,
    tile_count: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    CONFIG: tl.constexpr,
    SPILL_ROW_COUNT: tl.constexpr,
    QUERY_OFFSET: tl.constexpr,
    WAIT: tl.constexpr,
) -> None:
    """One program per (KV head, query tile)."""
    HEAD_DIM: tl.constexpr = CONFIG.shape.head_dim
    PAGE_SIZE: tl.constexpr = CONFIG.page_size
    ROW_COUNT: tl.constexpr = CONFIG.tiles.row_count
    KEY_COUNT: tl.constexpr = CONFIG.tiles.key_count
    VALUE_WIDTH: tl.constexpr = CONFIG.tiles.value_width
    bounds = compute_tile_bounds(
        tl.program_id(0), query_starts, kv_lens, sequence_count, tile_count, 1, CONFIG
    )
    table = block_table + bounds.sequence.to(tl.int64) * table_width
    buffer = acquire_buffer(spill, SPILL_ROW_COUNT, CONFIG.tiles.spill_words)
    buffers = _divide_buffer(buffer, q.dtype.element_ty, CONFIG)
    rows = tl.arange(0, ROW_COUNT)
    token, head = get_tokens_and_heads(bounds, rows, CONFIG)
    token_offset = QUERY_OFFSET(bounds.query_start + token, CONFIG.head_count * HEAD_DIM)
    query_rows = q + token_offset + head * HEAD_DIM
    row_max, row_sum = initialize_softmax(sinks, bounds, head)

    for start in range(bounds.first_tile, bounds.stop_tile, CONFIG.tiles.tiles_per_pass):
        stop = tl.minimum(start + CONFIG.tiles.tiles_per_pass, bounds.stop_tile)
        pages = load_pages(table, table_width, start, start < stop, KEY_COUNT, PAGE_SIZE)
        for kv_tile in range(start, stop):
            if (kv_tile == start) | (kv_tile == bounds.stop_unmasked_tile):
                limit = tl.minimum(stop, bounds.stop_unmasked_tile)
                limit = tl.where(kv_tile < limit, limit, stop)
                mark_kv_tiles(bounds, kv_tile, limit, beacon, launch, wait_state, CONFIG, WAIT)
            key = kv_tile * KEY_COUNT + tl.arange(0, KEY_COUNT)
            key_rows = k_cache + compute_cache_rows(pages, key, bounds.kv_head, CONFIG) * HEAD_DIM
            next_tile = kv_tile + 1
            pages = load_pages(
                table, table_width, next_tile, next_tile < stop, KEY_COUNT, PAGE_SIZE
            )
            scores = _compute_scores(
                query_rows,
                token < bounds.query_len,
                key_rows,
                compute_key_mask(bounds, key),
                CONFIG,
            )
            weights, factor, row_max, row_sum = update_softmax(
                scores, row_max, row_sum, bounds, token, key,
                is_masked_tile(bounds, kv_tile), scale, CONFIG,
            )  # fmt: skip
            _spill_weights(buffers, kv_tile - start, weights, factor, CONFIG)
        tl.debug_barrier()

        rescaled_tiles = _find_rescaled_tiles(buffers, start, stop, CONFIG)
        for half in range(2):
            channels = half * VALUE_WIDTH + tl.arange(0, VALUE_WIDTH)
            spilled_rows = buffers.accumulators + rows * (2 * VALUE_WIDTH)
            accumulator = tl.zeros([ROW_COUNT, VALUE_WIDTH], tl.float32)
            if start > bounds.first_tile:
                accumulator = tl.load(spilled_rows[:, None] + channels[None, :])
            accumulator = _accumulate_values(
                accumulator, buffers, rescaled_tiles, start, stop,
                v_cache, channels, table, table_width, bounds, CONFIG,
            )  # fmt: skip
            if stop == bounds.stop_tile:
                store_output(
                    out, None, accumulator, row_max, row_sum,
                    bounds, token, head, channels, 1, CONFIG,
                )  # fmt: skip
            else:
                tl.store(spilled_rows[:, None] + channels[None, :], accumulator)
        tl.debug_barrier()
    release_buffer(buffer)
    mark(beacon, launch, 1)
