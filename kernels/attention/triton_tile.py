"""Query-tile logic shared by all attention kernels: bounds, beacon, mask, softmax and output.

The rows of a tile are (token, query head) pairs of one KV head, so grouped heads share each load
of K and V. Gluon kernels call these functions too, so none creates a tensor, which needs a layout.
"""

# mypy: allow-untyped-decorators

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from stallscope.kernels.tiles import HeadShape, Tiles
from stallscope.kernels.triton_beacon import mark

LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a row whose keys are all masked so far never computes inf - inf.
INITIAL_ROW_MAX = tl.constexpr(-1e30)
TILES_PER_MARK = tl.constexpr(256)


@dataclass(frozen=True)
class KernelConfig:
    """The compile-time parameters of an attention kernel. They include no sequence length."""

    head_count: int
    kv_head_count: int
    group_size: int
    shape: HeadShape
    page_size: int
    window_left: int | None
    window_right: int | None
    chunk_size: int | None
    softcap: float | None
    tiles: Tiles

    @property
    def value_part_count(self) -> int:
        """The number of accumulators that cover `value_dim`."""
        return -(-self.shape.value_dim // self.tiles.value_width)

    @property
    def reuses_keys_as_values(self) -> bool:
        return self.tiles.reuses_keys_as_values(self.shape)


class TileBounds(NamedTuple):
    """The work of one program.

    Each key in [first_key, stop_key) is unmasked for some row. The program reads the KV tiles
    [first_tile, stop_tile), of which [first_unmasked_tile, stop_unmasked_tile) need no mask.
    """

    sequence: tl.tensor
    kv_head: tl.tensor
    split: tl.tensor
    query_start: tl.tensor
    query_len: tl.tensor
    kv_len: tl.tensor
    first_row: tl.tensor
    first_query: tl.tensor
    last_query: tl.tensor
    first_key: tl.tensor
    stop_key: tl.tensor
    first_tile: tl.tensor
    first_unmasked_tile: tl.tensor
    stop_unmasked_tile: tl.tensor
    stop_tile: tl.tensor


@triton.jit
def compute_row_offset(row: tl.tensor, stride: tl.constexpr) -> tl.tensor:
    return row.to(tl.int64) * stride


@triton.jit
def _find_sequence(
    tile: tl.tensor, query_starts: tl.tensor, sequence_count: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Binary search. Sequence s starts at tile `query_starts[s] * group_size // row_count + s`."""
    low = tile * 0
    high = sequence_count
    while high - low > 1:
        middle = (low + high) // 2
        first_row = tl.load(query_starts + middle) * CONFIG.group_size
        is_in_upper_half = first_row // CONFIG.tiles.row_count + middle <= tile
        low = tl.where(is_in_upper_half, middle, low)
        high = tl.where(is_in_upper_half, high, middle)
    return low


@triton.jit
def get_first_key(position: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns the first key that the query at `position` attends to."""
    first_key = position * 0
    if CONFIG.chunk_size is not None:
        first_key = position // CONFIG.chunk_size * CONFIG.chunk_size
    if CONFIG.window_left is not None:
        first_key = tl.maximum(position - CONFIG.window_left, first_key)
    return first_key


@triton.jit
def _get_stop_key(position: tl.tensor, kv_len: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns one more than the last key that the query at `position` attends to."""
    stop_key = kv_len
    if CONFIG.chunk_size is not None:
        stop_key = tl.minimum((position // CONFIG.chunk_size + 1) * CONFIG.chunk_size, stop_key)
    if CONFIG.window_right is not None:
        stop_key = tl.minimum(position + (CONFIG.window_right + 1), stop_key)
    return stop_key


@triton.jit
def compute_tile_bounds(
    index: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    sequence_count: tl.tensor,
    tile_count: tl.tensor,
    split_count: tl.tensor,
    CONFIG: tl.constexpr,
) -> TileBounds:
    """Maps `index` to a (KV head, split, query tile), with the tiles in descending order.

    Consecutive programs therefore read the same keys, and the longest programs start first.
    """
    ROW_COUNT: tl.constexpr = CONFIG.tiles.row_count
    KEY_COUNT: tl.constexpr = CONFIG.tiles.key_count
    GROUP_SIZE: tl.constexpr = CONFIG.group_size
    kv_head = index // tile_count // split_count
    tile = tile_count - 1 - index % tile_count
    split = index // tile_count % split_count
    sequence = _find_sequence(tile, query_starts, sequence_count, CONFIG)
    query_start = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - query_start
    kv_len = tl.load(kv_lens + sequence)
    first_row = (tile - query_start * GROUP_SIZE // ROW_COUNT - sequence) * ROW_COUNT
    context_len = kv_len - query_len
    first_query = context_len + first_row // GROUP_SIZE
    last_query = tl.minimum(context_len + (first_row + ROW_COUNT - 1) // GROUP_SIZE, kv_len - 1)

    first_key = get_first_key(first_query, CONFIG)
    stop_key = _get_stop_key(last_query, kv_len, CONFIG)
    first_tile = first_key // KEY_COUNT
    stop_tile = tl.where(first_query < kv_len, tl.cdiv(stop_key, KEY_COUNT), first_tile)
    tiles_per_split = tl.cdiv(stop_tile - first_tile, split_count)
    first_tile = tl.minimum(first_tile + split * tiles_per_split, stop_tile)
    stop_tile = tl.minimum(first_tile + tiles_per_split, stop_tile)
    # The last tile always counts as masked, so that the beacon is marked shortly before it.
    stop_unmasked_tile = _get_stop_key(first_query, kv_len, CONFIG) // KEY_COUNT
    stop_unmasked_tile = tl.maximum(tl.minimum(stop_unmasked_tile, stop_tile - 1), first_tile)
    first_unmasked_tile = tl.cdiv(get_first_key(last_query, CONFIG), KEY_COUNT)
    first_unmasked_tile = tl.minimum(
        tl.maximum(first_unmasked_tile, first_tile), stop_unmasked_tile
    )
    return TileBounds(
        sequence, kv_head, split, query_start, query_len, kv_len,
        first_row, first_query, last_query, first_key, stop_key,
        first_tile, first_unmasked_tile, stop_unmasked_tile, stop_tile,
    )  # fmt: skip


@triton.jit
def is_masked_tile(bounds: TileBounds, kv_tile: tl.tensor) -> tl.tensor:
    return (kv_tile < bounds.first_unmasked_tile) | (kv_tile >= bounds.stop_unmasked_tile)


@triton.jit
def get_tokens_and_heads(
    bounds: TileBounds, rows: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row's token, counted from the sequence's first query, and its query head."""
    sequence_rows = bounds.first_row + rows
    first_head = bounds.kv_head * CONFIG.group_size
    return sequence_rows // CONFIG.group_size, first_head + sequence_rows % CONFIG.group_size


@triton.jit
def mark_kv_tiles(
    bounds: TileBounds,
    start: tl.tensor,
    stop: tl.tensor,
    beacon: tl.tensor,
    launch: tl.tensor,
    wait_state: tl.tensor,
    CONFIG: tl.constexpr,
    WAIT: tl.constexpr,
    field_indices: tl.tensor = None,
) -> None:
    """Marks the beacon with the KV tiles [start, stop), then calls `WAIT` if they are the last."""
    KEY_COUNT: tl.constexpr = CONFIG.tiles.key_count
    last_key = tl.minimum(stop * KEY_COUNT, bounds.stop_key) - 1
    mark(
        beacon, launch, 0, bounds.sequence, bounds.kv_head,
        bounds.first_query, bounds.last_query, start * KEY_COUNT, last_key, field_indices,
    )  # fmt: skip
    if WAIT is not None:
        if stop == bounds.stop_tile:
            context_len = bounds.kv_len - bounds.query_len
            WAIT(wait_state, bounds.query_start + bounds.last_query - context_len)


@triton.jit
def initialize_softmax(
    sinks: tl.tensor, bounds: TileBounds, head: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row's maximum score, in base 2, and sum of weights. Split 0 counts the sink."""
    row_sum = (head * 0).to(tl.float32)
    row_max = row_sum + INITIAL_ROW_MAX
    if sinks is not None:
        row_max = tl.where(bounds.split == 0, tl.load(sinks + head) * LOG2_E, row_max)
        row_sum = tl.where(bounds.split == 0, 1.0, row_sum)
    return row_max, row_sum


@triton.jit
def update_softmax(
    scores: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    bounds: TileBounds,
    token: tl.tensor,
    key: tl.tensor,
    needs_mask: tl.tensor,
    scale: tl.tensor,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One step of online softmax over `scores` [rows, keys].

    Returns the weights, the accumulator's rescale factor, and the new `row_max` and `row_sum`.
    """
    if CONFIG.softcap is not None:
        tanh = 2 * tl.sigmoid(scores * (2 * scale / CONFIG.softcap)) - 1
        scores = tanh * (CONFIG.softcap / scale)
    if needs_mask:
        position = (bounds.kv_len - bounds.query_len + token)[:, None]
        mask = key[None, :] < _get_stop_key(position, bounds.kv_len, CONFIG)
        if CONFIG.window_left is not None or CONFIG.chunk_size is not None:
            mask = mask & (key[None, :] >= get_first_key(position, CONFIG))
        scores = tl.where(mask, scores, float("-inf"))
    tile_max = tl.max(scores, 1) * (scale * LOG2_E)
    if CONFIG.tiles.rescale_threshold > 0:
        new_max = tl.where(tile_max > row_max + CONFIG.tiles.rescale_threshold, tile_max, row_max)
    else:
        new_max = tl.maximum(row_max, tile_max)
    weights = tl.exp2(scores * (scale * LOG2_E) - new_max[:, None])
    factor = tl.exp2(row_max - new_max)
    return weights, factor, new_max, row_sum * factor + tl.sum(weights, 1)


@triton.jit
def store_output(
    out: tl.tensor,
    log_sums: tl.tensor,
    accumulator: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    bounds: TileBounds,
    token: tl.tensor,
    head: tl.tensor,
    channels: tl.tensor,
    split_count: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Normalizes `accumulator` into `out` [tokens, heads, splits, value_dim].

    `log_sums` [tokens, heads, splits], unless it is None, gets the input of `merge_splits`.
    """
    VALUE_DIM: tl.constexpr = CONFIG.shape.value_dim
    # `row_sum` is 0 in a split that has no keys.
    row_sum = tl.maximum(row_sum, 1e-30)
    is_valid_row = token < bounds.query_len
    head_row = compute_row_offset(bounds.query_start + token, CONFIG.head_count) + head
    split_row = head_row * split_count + bounds.split
    tl.store(
        out + split_row[:, None] * VALUE_DIM + channels[None, :],
        accumulator * (1 / row_sum)[:, None],
        mask=is_valid_row[:, None] & (channels < VALUE_DIM)[None, :],
    )
    if log_sums is not None:
        tl.store(log_sums + split_row, row_max + tl.log2(row_sum), mask=is_valid_row)
