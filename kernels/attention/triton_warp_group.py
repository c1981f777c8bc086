"""Layouts and operations of a consumer warp group, shared by the Hopper kernels."""

# Gluon supports only concatenation for building a tuple.
# ruff: noqa: RUF005
# mypy: allow-untyped-decorators, disable-error-code="assignment,no-any-return"

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from stallscope.kernels.attention.triton_ring import (
    BOX_WIDTH,
    Ring,
    get_cluster_layout,
    release_stage,
    split_into_boxes,
    synchronize_warps,
    wait_until_full,
)
from stallscope.kernels.attention.triton_tile import (
    TILES_PER_MARK,
    TileBounds,
    compute_tile_bounds,
    get_first_key,
    get_tokens_and_heads,
    mark_kv_tiles,
)
from stallscope.kernels.triton_beacon import mark

GROUP_ROW_COUNT = gl.constexpr(64)
# Registers per thread. After the launch, the producer warps release most of theirs.
CONSUMER_REGISTERS = gl.constexpr(232)
PRODUCER_REGISTERS = gl.constexpr(40)


class BatchArguments(NamedTuple):
    query_starts: gl.tensor
    kv_lens: gl.tensor
    sequence_count: gl.tensor
    tile_count: gl.tensor
    interleave_heads: gl.tensor
    """If not 0, consecutive programs take the same query tile of different KV heads."""


@gluon.constexpr_function
def get_mma_layout(column_count: int, cta_count: int = 1) -> Any:
    cluster_layout = get_cluster_layout(cta_count, 1, 0)
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, column_count, 16], cluster_layout)


@gluon.constexpr_function
def _get_row_major_layout(cta_count: int = 1, splits_rows: bool = True) -> Any:
    cluster_layout = get_cluster_layout(cta_count, int(splits_rows), 0)
    return gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0], cluster_layout)


@gluon.constexpr_function
def _get_beacon_layout(cta_count: int) -> Any:
    return gl.BlockedLayout([1], [32], [4], [0], get_cluster_layout(cta_count, 0))


@gluon.jit
def compute_program_bounds(batch: BatchArguments, CONFIG: gl.constexpr) -> TileBounds:
    index = gl.program_id(0)
    interleaved = index % CONFIG.kv_head_count * batch.tile_count + index // CONFIG.kv_head_count
    index = gl.where(batch.interleave_heads != 0, interleaved, index)
    return compute_tile_bounds(
        index, batch.query_starts, batch.kv_lens, batch.sequence_count, batch.tile_count, 1, CONFIG
    )


@gluon.jit
def compute_row_pointers(
    base: gl.tensor,
    bounds: TileBounds,
    first_row: gl.tensor,
    DIM: gl.constexpr,
    WIDTH: gl.constexpr,
    ROW_OFFSET: gl.constexpr,
    CONFIG: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Returns pointers to `WIDTH` channels of a warp group's rows, and the mask of valid rows.

    `base` is [tokens, heads, DIM], and the warp group starts at row `first_row` of the tile.
    """
    LAYOUT: gl.constexpr = _get_row_major_layout(gl.num_ctas())
    rows = first_row + gl.arange(0, GROUP_ROW_COUNT * gl.num_ctas(), gl.SliceLayout(1, LAYOUT))
    token, head = get_tokens_and_heads(bounds, rows, CONFIG)
    starts = base + ROW_OFFSET(bounds.query_start + token, CONFIG.head_count * DIM) + head * DIM
    channels = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    return starts[:, None] + channels[None, :], (token < bounds.query_len)[:, None]


@gluon.jit
def compute_opaque_zero(non_negative: gl.tensor) -> gl.tensor:
    """Returns a 0 that the compiler cannot fold.

    A value that depends on it is computed where it is used. The compiler would otherwise compute
    addresses before the main loop, and spill them.
    """
    assembly: gl.constexpr = "shr.u32 $0, $1, 31;"
    return gl.inline_asm_elementwise(assembly, "=r,r", [non_negative], gl.int32, True, 1)


@gluon.jit
def start_scores(ring: Ring, block: gl.tensor, query_blocks: gl.tuple) -> Any:
    """Starts QK with one block of K for each of `query_blocks`, and releases all but the last.

    If the ring is shorter than a tile of K, an early load gains more than overlapped products, so
    each stage is released before the wait for the next.
    """
    KEY_COUNT: gl.constexpr = ring.stages.shape[1]
    BLOCK_COUNT: gl.constexpr = len(query_blocks)
    PENDING_COUNT: gl.constexpr = 1 if ring.stages.shape[0] >= BLOCK_COUNT else 0
    LAYOUT: gl.constexpr = get_mma_layout(KEY_COUNT, gl.num_ctas())
    scores = gl.zeros([GROUP_ROW_COUNT * gl.num_ctas(), KEY_COUNT], gl.float32, LAYOUT)
    for index in gl.static_range(BLOCK_COUNT):
        keys = wait_until_full(ring, block + index).permute([1, 0])
        scores = hopper.warpgroup_mma(
            query_blocks[index], keys, scores, use_acc=index > 0, is_async=True
        )
        if index >= PENDING_COUNT and index - PENDING_COUNT < BLOCK_COUNT - 1:
            scores = hopper.warpgroup_mma_wait(PENDING_COUNT, [scores])
            release_stage(ring, block + (index - PENDING_COUNT))
    return scores


@gluon.jit
def compute_scores(ring: Ring, block: gl.tensor, query_blocks: gl.tuple) -> gl.tensor:
    """Returns QK, and releases the blocks of K."""
    scores = hopper.warpgroup_mma_wait(0, [start_scores(ring, block, query_blocks)])
    release_stage(ring, block + (len(query_blocks) - 1))
    return scores


@gluon.jit
def compute_key_positions(kv_tile: gl.tensor, KEY_COUNT: gl.constexpr) -> gl.tensor:
    """Returns the position of each column of the scores of `kv_tile`."""
    columns = gl.arange(0, KEY_COUNT, gl.SliceLayout(0, get_mma_layout(KEY_COUNT, gl.num_ctas())))
    # Bits 1 and 2 of a column depend on the thread, and the rest is constant. Without the opaque
    # copy, Triton 3.9 keeps each of a thread's columns in a register throughout the main loop.
    first_key = kv_tile * KEY_COUNT + (columns & 6)
    first_key = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [first_key], gl.int32, True, 1)
    return first_key + (columns & (KEY_COUNT - 7))


@gluon.jit
def mark_progress(
    bounds: TileBounds,
    kv_tile: gl.tensor,
    next_marked_tile: gl.tensor,
    beacon: gl.tensor,
    launch: gl.tensor,
    wait_state: gl.tensor,
    CONFIG: gl.constexpr,
    WAIT: gl.constexpr,
) -> gl.tensor:
    """Marks the beacon if `kv_tile` is `next_marked_tile`, and returns the next tile to mark."""
    if kv_tile == next_marked_tile:
        is_last_range = kv_tile >= bounds.stop_unmasked_tile
        limit = gl.where(is_last_range, bounds.stop_tile, bounds.stop_unmasked_tile)
        next_marked_tile = gl.minimum(kv_tile + TILES_PER_MARK, limit)
        mark_kv_tiles(
            bounds, kv_tile, next_marked_tile, beacon, launch, wait_state,
            CONFIG, WAIT, gl.arange(0, 8, _get_beacon_layout(gl.num_ctas())),
        )  # fmt: skip
    return next_marked_tile


@gluon.jit
def mark_done(beacon: gl.tensor, launch: gl.tensor) -> None:
    mark(beacon, launch, 1, field_indices=gl.arange(0, 8, _get_beacon_layout(gl.num_ctas())))


@gluon.constexpr_function
def _format_rescale_assembly(count: int) -> str:
    """Returns PTX that multiplies `count` registers in place, unless all of a warp's factors are 1.

    In the MMA layout a thread holds two rows, which start at its elements 0 and 2.
    """
    products = "".join(f"mul.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    return (
        f"{{ .reg .pred needed; setp.neu.f32 needed, ${2 * count}, 1.0;"
        f"setp.neu.or.f32 needed, ${2 * count + 2}, 1.0, needed;"
        "vote.sync.any.pred needed, needed, -1;"
        f"@!needed bra.uni SKIP; {products} SKIP: }}"
    )


@gluon.constexpr_function
def _format_rescale_constraints(count: int) -> str:
    return ",".join(["=f"] * count + [str(index) for index in range(count)] + ["f"] * count)


@gluon.jit
def _zero_unused_slots(
    values: gl.shared_memory_descriptor,
    bounds: TileBounds,
    kv_tile: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """Zeroes the rows of `values` that no query of the sequence attends to.

    TMA copies whole boxes, so those rows may hold NaN, which a weight of 0 would not cancel. Only
    a sequence's first and last KV tile have any. Two warp groups may do this at once, since both
    store the same bytes.
    """
    KEY_COUNT: gl.constexpr = CONFIG.tiles.key_count
    HEIGHT: gl.constexpr = 16
    LAYOUT: gl.constexpr = _get_row_major_layout(gl.num_ctas(), False)
    BOX_COUNT: gl.constexpr = KEY_COUNT * values.shape[1] // (HEIGHT * BOX_WIDTH)
    first_key = get_first_key(bounds.kv_len - bounds.query_len, CONFIG)
    has_unused_slots = (kv_tile + 1) * KEY_COUNT > bounds.kv_len
    if CONFIG.window_left is not None or CONFIG.chunk_size is not None:
        has_unused_slots |= kv_tile * KEY_COUNT < first_key
    if has_unused_slots:
        boxes = split_into_boxes(values, HEIGHT)
        rows = gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))[:, None]
        # The opaque start prevents unrolling, which would cost the main loop registers.
        for index in range(compute_opaque_zero(kv_tile), BOX_COUNT):
            key = kv_tile * KEY_COUNT + index * HEIGHT % KEY_COUNT + rows
            box = boxes.index(index).load(LAYOUT)
            is_used = (key >= first_key) & (key < bounds.kv_len)
            boxes.index(index).store(gl.where(is_used, box, 0.0).to(box.dtype))
        hopper.fence_async_shared()
        synchronize_warps()


@gluon.jit
def create_accumulators(CHANNEL_COUNT: gl.constexpr, WIDTH: gl.constexpr) -> Any:
    """Returns a tuple of zeroed accumulators, one for each `WIDTH` of `CHANNEL_COUNT` channels."""
    LAYOUT: gl.constexpr = get_mma_layout(WIDTH, gl.num_ctas())
    accumulators = ()
    for _index in gl.static_range(CHANNEL_COUNT // WIDTH):
        zeros = gl.zeros([GROUP_ROW_COUNT * gl.num_ctas(), WIDTH], gl.float32, LAYOUT)
        accumulators = accumulators + (zeros,)
    return accumulators


@gluon.jit
def rescale_rows(accumulator: gl.tensor, factor: gl.tensor) -> gl.tensor:
    """Returns `accumulator * factor[:, None]`. A warp skips this if all its factors are 1."""
    factor = gl.convert_layout(factor, gl.SliceLayout(1, accumulator.type.layout), True)[:, None]
    # A Gluon condition is a scalar, which would need a reduction across warps.
    COUNT: gl.constexpr = accumulator.shape[1] // 2
    return gl.inline_asm_elementwise(
        _format_rescale_assembly(COUNT), _format_rescale_constraints(COUNT),
        [accumulator, factor], gl.float32, False, COUNT,
    )  # fmt: skip


@gluon.jit
def wait_for_values(
    ring: Ring, block: gl.tensor, bounds: TileBounds, kv_tile: gl.tensor, CONFIG: gl.constexpr
) -> Any:
    """Returns the stage of `block`, a block of V, with its unused slots zeroed."""
    values = wait_until_full(ring, block)
    _zero_unused_slots(values, bounds, kv_tile, CONFIG)
    return values


@gluon.jit
def store_accumulators(
    pointers: gl.tensor,
    row_mask: gl.tensor,
    accumulators: gl.tuple,
    row_sum: gl.tensor,
    staging: gl.tuple,
) -> None:
    """Normalizes and stores `accumulators`, through shared memory so that the stores coalesce."""
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, accumulators[0].type.layout)
    inverse_sum = gl.convert_layout(1 / row_sum, ROW_LAYOUT, True)[:, None]
    for index in gl.static_range(len(accumulators)):
        staging[index].store((accumulators[index] * inverse_sum).to(staging[0].dtype))
    for index in gl.static_range(len(accumulators)):
        values = staging[index].load(pointers.type.layout)
        gl.store(pointers + index * accumulators[0].shape[1], values, row_mask)


@gluon.jit
def accumulate_values(
    ring: Ring,
    block: gl.tensor,
    accumulator: gl.tensor,
    weights: gl.tensor,
    factor: gl.tensor,
    bounds: TileBounds,
    kv_tile: gl.tensor,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """Returns `accumulator * factor + weights @ V`, where V is `block`, and releases its stage."""
    accumulator = rescale_rows(accumulator, factor)
    values = wait_for_values(ring, block, bounds, kv_tile, CONFIG)
    pending = hopper.warpgroup_mma(weights, values, accumulator, is_async=True)
    accumulator, _ = hopper.warpgroup_mma_wait(0, [pending, weights])
    release_stage(ring, block)
    return accumulator


@gluon.jit
def accumulate_blocks(
    ring: Ring,
    block: gl.tensor,
    accumulators: gl.tuple,
    weights: gl.tensor,
    factor: gl.tensor,
    bounds: TileBounds,
    kv_tile: gl.tensor,
    CONFIG: gl.constexpr,
) -> tuple[Any, gl.tensor]:
    """Adds one block of V to each of `accumulators`. Returns them and the next block."""
    updated = ()
    for index in gl.static_range(len(accumulators)):
        accumulator = accumulate_values(
            ring, block + index, accumulators[index], weights, factor, bounds, kv_tile, CONFIG
        )
        updated = updated + (accumulator,)
    return updated, block + len(accumulators)
