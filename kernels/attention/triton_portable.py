"""Paged attention for any GPU: prefill, and split-KV decode."""

import triton
import triton.language as tl

from stallscope.kernels.attention.triton_tile import (
    TILES_PER_MARK,
    TileBounds,
    compute_row_offset,
    compute_tile_bounds,
    get_tokens_and_heads,
    initialize_softmax,
    mark_kv_tiles,
    store_output,
    update_softmax,
)
from stallscope.kernels.tiles import WIDEST_KV_TILE
from stallscope.kernels.triton_beacon import mark

_TABLE_ALIGNMENT_KEYS = tl.constexpr(WIDEST_KV_TILE)


@triton.jit
def load_pages(
    table: tl.tensor,
    table_width: tl.tensor,
    kv_tile: tl.tensor,
    is_enabled: tl.tensor,
    KEY_COUNT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:
    """Returns the page of each key of `kv_tile`, as a scalar if the tile lies in one page."""
    if PAGE_SIZE % KEY_COUNT == 0:
        pages = tl.load(table + kv_tile * KEY_COUNT // PAGE_SIZE, mask=is_enabled, other=0)
    else:
        if KEY_COUNT % PAGE_SIZE == 0 and KEY_COUNT <= _TABLE_ALIGNMENT_KEYS:
            entries = kv_tile * (KEY_COUNT // PAGE_SIZE) + tl.arange(0, KEY_COUNT) // PAGE_SIZE
        else:
            entries = (kv_tile * KEY_COUNT + tl.arange(0, KEY_COUNT)) // PAGE_SIZE
            entries = tl.minimum(entries, table_width - 1)
        # The interpreter of Triton 3.9 widens a scalar mask to int32, and then rejects it.
        mask = tl.full([KEY_COUNT], 1, tl.int1) & is_enabled
        pages = tl.load(table + entries, mask=mask, other=0)
    return pages


@triton.jit
def compute_cache_rows(
    pages: tl.tensor, key: tl.tensor, kv_head: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Returns the row of each key in a cache that is viewed as [slots * KV heads, channels]."""
    slot = pages.to(tl.int64) * CONFIG.page_size + key % CONFIG.page_size
    return slot * CONFIG.kv_head_count + kv_head


@triton.jit
def compute_key_mask(bounds: TileBounds, key: tl.tensor) -> tl.tensor:
    """Returns the keys to load. Other slots may hold NaN, which a weight of 0 would not cancel."""
    return (key >= bounds.first_key) & (key < bounds.stop_key)


@triton.jit
def load_rows(
    row_pointers: tl.tensor,
    row_mask: tl.tensor,
    channels: tl.tensor,
    DIM: tl.constexpr,
    EVICTION: tl.constexpr = None,
) -> tl.tensor:
    """Loads [rows, channels]. Rows outside `row_mask` and channels from `DIM` on are 0."""
    pointers = row_pointers[:, None] + channels[None, :]
    if tl.constexpr(DIM) % channels.shape[0]:
        mask = channels[None, :] < DIM
        if row_mask is not None:
            mask = mask & row_mask[:, None]
        values = tl.load(pointers, mask=mask, other=0.0)
    elif row_mask is not None:
        values = tl.load(pointers, mask=row_mask[:, None], other=0.0)
    else:
        values = tl.load(pointers, eviction_policy=EVICTION)
    return values


@triton.jit(
    do_not_specialize=["launch", "sequence_count", "tile_count", "split_count", "table_width"]
)
def paged_attention(
    q: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    block_table: tl.tensor,
    sinks: tl.tensor,
    wait_state: tl.tensor,
    beacon: tl.tensor,
    launch: tl.tensor,
    sequence_count: tl.tensor,
    tile_count: tl.tensor,
    split_count: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    CONFIG: tl.constexpr,
    QUERY_OFFSET: tl.constexpr,
    WAIT: tl.constexpr,
) -> None:
    """One program per (KV head, split, query tile, part of V). See `store_output` for `out`."""
    HEAD_DIM: tl.constexpr = CONFIG.shape.head_dim
    VALUE_DIM: tl.constexpr = CONFIG.shape.value_dim
    VALUE_STRIDE: tl.constexpr = HEAD_DIM if CONFIG.shape.is_latent else VALUE_DIM
    MAIN_WIDTH: tl.constexpr = CONFIG.shape.main_width
    MAIN_DIM: tl.constexpr = min(HEAD_DIM, MAIN_WIDTH)
    TAIL_WIDTH: tl.constexpr = CONFIG.shape.tail_width
    ROW_COUNT: tl.constexpr = CONFIG.tiles.row_count
    KEY_COUNT: tl.constexpr = CONFIG.tiles.key_count
    VALUE_WIDTH: tl.constexpr = CONFIG.tiles.value_width
    PAGE_SIZE: tl.constexpr = CONFIG.page_size
    EVICTION: tl.constexpr = CONFIG.tiles.eviction_policy
    index = tl.program_id(0) // CONFIG.value_part_count
    value_part = tl.program_id(0) % CONFIG.value_part_count
    bounds = compute_tile_bounds(
        index, query_starts, kv_lens, sequence_count, tile_count, split_count, CONFIG
    )
    table = block_table + bounds.sequence.to(tl.int64) * table_width

    token, head = get_tokens_and_heads(bounds, tl.arange(0, ROW_COUNT), CONFIG)
    is_valid_row = token < bounds.query_len
    main_channels = tl.arange(0, MAIN_WIDTH)
    value_channels = value_part * VALUE_WIDTH + tl.arange(0, VALUE_WIDTH)
    token_offset = QUERY_OFFSET(bounds.query_start + token, CONFIG.head_count * HEAD_DIM)
    query_rows = q + token_offset + head * HEAD_DIM
    queries = load_rows(query_rows, is_valid_row, main_channels, MAIN_DIM)
    if TAIL_WIDTH > 0:
        tail_channels = MAIN_WIDTH + tl.arange(0, TAIL_WIDTH)
        tail_queries = load_rows(query_rows, is_valid_row, tail_channels, HEAD_DIM)
    row_max, row_sum = initialize_softmax(sinks, bounds, head)
    accumulator = tl.zeros([ROW_COUNT, VALUE_WIDTH], tl.float32)

    # Three loops: masked, unmasked and masked KV tiles. The first is empty for full attention, but
    # without it ptxas serializes the matrix products (warning C7515).
    limits = (
        bounds.first_tile, bounds.first_unmasked_tile, bounds.stop_unmasked_tile, bounds.stop_tile
    )  # fmt: skip
    for phase in tl.static_range(3):
        for start in range(limits[phase], limits[phase + 1], TILES_PER_MARK):
            stop = tl.minimum(start + TILES_PER_MARK, limits[phase + 1])
            mark_kv_tiles(bounds, start, stop, beacon, launch, wait_state, CONFIG, WAIT)
            # Pages are loaded one tile ahead, so that K and V loads never wait for the table.
            pages = load_pages(table, table_width, start, start < stop, KEY_COUNT, PAGE_SIZE)
            for kv_tile in range(start, stop):
                key = kv_tile * KEY_COUNT + tl.arange(0, KEY_COUNT)
                cache_row = compute_cache_rows(pages, key, bounds.kv_head, CONFIG)
                pages = load_pages(
                    table, table_width, kv_tile + 1, kv_tile + 1 < stop, KEY_COUNT, PAGE_SIZE
                )
                key_mask = None if phase == 1 else compute_key_mask(bounds, key)
                key_rows = k_cache + cache_row * HEAD_DIM
                keys = load_rows(key_rows, key_mask, main_channels, MAIN_DIM, EVICTION)
                scores = tl.dot(queries, keys.T)
                if TAIL_WIDTH > 0:
                    tail_keys = load_rows(key_rows, key_mask, tail_channels, HEAD_DIM)
                    scores = tl.dot(tail_queries, tail_keys.T, scores)
                weights, factor, row_max, row_sum = update_softmax(
                    scores, row_max, row_sum, bounds, token, key, phase != 1, scale, CONFIG
                )
                if CONFIG.reuses_keys_as_values:
                    values = keys
                else:
                    value_rows = v_cache + cache_row * VALUE_STRIDE
                    values = load_rows(value_rows, key_mask, value_channels, VALUE_DIM, EVICTION)
                accumulator *= factor[:, None]
                accumulator = tl.dot(weights.to(values.dtype), values, accumulator)

    store_output(
        out, log_sums, accumulator, row_max, row_sum,
        bounds, token, head, value_channels, split_count, CONFIG,
    )  # fmt: skip
    mark(beacon, launch, 1)


@triton.jit(do_not_specialize=["launch", "split_count", "part_count"])
def merge_splits(
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    beacon: tl.tensor,
    launch: tl.tensor,
    split_count: tl.tensor,
    part_count: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`part_count` programs per (sequence, head) divide its blocks of `WIDTH` channels."""
    row = tl.program_id(0) // part_count
    mark(beacon, launch, 0, row // HEAD_COUNT, row % HEAD_COUNT)
    split_mask = tl.arange(0, MAX_SPLITS) < split_count
    split_rows = compute_row_offset(row, split_count) + tl.arange(0, MAX_SPLITS)
    log_weights = tl.load(log_sums + split_rows, mask=split_mask, other=float("-inf"))
    weights = tl.exp2(log_weights - tl.max(log_weights, 0))
    weights /= tl.sum(weights, 0)
    for block in range(tl.program_id(0) % part_count, tl.cdiv(VALUE_DIM, WIDTH), part_count):
        channels = block * WIDTH + tl.arange(0, WIDTH)
        values = load_rows(partials + split_rows * VALUE_DIM, split_mask, channels, VALUE_DIM)
        pointers = out + compute_row_offset(row, VALUE_DIM) + channels
        tl.store(pointers, tl.sum(values * weights[:, None], 0), mask=channels < VALUE_DIM)
    mark(beacon, launch, 1)
