"""A ring buffer of K and V blocks in shared memory, which TMA copies fill from the paged cache.

Producers and consumers each count the blocks that they have processed. That block index
determines the stage and the barrier phase.

A program may be a cluster of two thread blocks (CTAs). The first CTA then issues each copy, and
multicast delivers it to the ring of both.
"""

# Gluon supports only concatenation for building a tuple.
# ruff: noqa: RUF005
# mypy: allow-untyped-decorators, disable-error-code=assignment

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from stallscope.kernels.attention.triton_tile import TileBounds

_MAX_BOX_HEIGHT = 64
# The values in one swizzled row. A wider block is stored as consecutive columns of this width.
BOX_WIDTH = gl.constexpr(64)
PRODUCER_COUNT = gl.constexpr(2)

# These have different names in Triton 3.6 and 3.9.
_load_box = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
synchronize_warps = getattr(gl, "barrier", None) or gl.thread_barrier
_REINTERPRET_IS_PUBLIC = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))
IS_TRITON_3_9 = gl.constexpr(triton.__version__.startswith("3.9."))


@gluon.constexpr_function
def get_cluster_layout(cta_count: int, *basis: int) -> list[list[int]]:
    """Returns a `cga_layout`. `basis` is 1 in the dimension that two CTAs divide, if any."""
    return [list(basis)] * (cta_count - 1)


@gluon.constexpr_function
def get_matrix_layout(cta_count: int = 1, splits_rows: bool = False) -> Any:
    """Returns the shared-memory layout of a matrix. Each CTA has all rows, or only its own."""
    cluster_layout = get_cluster_layout(cta_count, int(splits_rows), 0)
    return gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2, cga_layout=cluster_layout)


MATRIX_LAYOUT = gl.constexpr(get_matrix_layout())


class Ring(NamedTuple):
    stages: gl.shared_memory_descriptor
    full_barriers: gl.shared_memory_descriptor
    empty_barriers: gl.shared_memory_descriptor


class _TensorAddress(NamedTuple):
    """The part of a tensor that `TensorDescriptor` reads. It does not keep the memory alive."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


@lru_cache(maxsize=256)
def _create_descriptor(
    address: int, dtype: torch.dtype, shape: torch.Size, cta_count: int
) -> TensorDescriptor:
    page_count, page_size, kv_head_count, dim = shape
    slot_width = kv_head_count * dim
    return TensorDescriptor(
        _TensorAddress(address, dtype),
        [page_count * page_size, slot_width],
        [slot_width, 1],
        [math.gcd(page_size, _MAX_BOX_HEIGHT), BOX_WIDTH.value],
        get_matrix_layout(cta_count),
    )


def get_cache_descriptor(cache: torch.Tensor, cta_count: int = 1) -> TensorDescriptor:
    """Returns a TMA descriptor of `cache`. A box is `BOX_WIDTH` channels of slots in one page."""
    return _create_descriptor(cache.data_ptr(), cache.dtype, cache.shape, cta_count)


@gluon.jit
def create_barriers(
    COUNT: gl.constexpr, ARRIVAL_COUNT: gl.constexpr, IS_CLUSTER_WIDE: gl.constexpr = False
) -> Any:
    """`ARRIVAL_COUNT` is per CTA. All arrive at a cluster-wide barrier, and the first waits."""
    CLUSTER_LAYOUT: gl.constexpr = get_cluster_layout(gl.num_ctas(), 0 if IS_CLUSTER_WIDE else 1)
    barriers = gl.allocate_shared_memory(
        gl.int64,
        [COUNT, 1 if IS_CLUSTER_WIDE else gl.num_ctas()],
        mbarrier.MBarrierLayout(CLUSTER_LAYOUT),
    )
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVAL_COUNT)
    return barriers


@gluon.jit
def invalidate_barriers(barriers: gl.shared_memory_descriptor) -> None:
    """Keeps the compiler from reusing the memory of `barriers` before this call.

    PTX forbids storing other data in a valid barrier, even if no thread waits on it. Doing so
    causes faults on a GPU that is shared between processes.
    """
    COUNT: gl.constexpr = barriers.shape[0]
    for index in gl.static_range(COUNT):
        mbarrier.invalidate(barriers.index(index))


@gluon.jit
def create_ring(
    DTYPE: gl.constexpr,
    STAGE_COUNT: gl.constexpr,
    HEIGHT: gl.constexpr,
    WIDTH: gl.constexpr,
    PRODUCERS: gl.constexpr,
    CONSUMERS: gl.constexpr,
    SPLITS_ROWS: gl.constexpr = False,
) -> Ring:
    """`PRODUCERS` partitions fill each stage, and `CONSUMERS` partitions release it.

    With `SPLITS_ROWS`, each CTA has its own rows of a stage, and does not wait for the other.
    """
    LAYOUT: gl.constexpr = get_matrix_layout(gl.num_ctas(), SPLITS_ROWS)
    return Ring(
        gl.allocate_shared_memory(DTYPE, [STAGE_COUNT, HEIGHT, WIDTH], LAYOUT),
        create_barriers(STAGE_COUNT, PRODUCERS),
        create_barriers(STAGE_COUNT, CONSUMERS, not SPLITS_ROWS),
    )


@gluon.jit
def destroy_ring(ring: Ring) -> None:
    invalidate_barriers(ring.full_barriers)
    invalidate_barriers(ring.empty_barriers)


@gluon.jit
def wait_until_full(ring: Ring, block: gl.tensor) -> Any:
    """Returns the stage of `block`, after its producers have filled it."""
    STAGE_COUNT: gl.constexpr = ring.stages.shape[0]
    mbarrier.wait(ring.full_barriers.index(block % STAGE_COUNT), block // STAGE_COUNT & 1)
    return ring.stages.index(block % STAGE_COUNT)


@gluon.jit
def wait_until_empty(ring: Ring, block: gl.tensor) -> Any:
    """Returns the stage of `block`, after the consumers have released its previous content."""
    STAGE_COUNT: gl.constexpr = ring.stages.shape[0]
    mbarrier.wait(ring.empty_barriers.index(block % STAGE_COUNT), block // STAGE_COUNT & 1 ^ 1)
    return ring.stages.index(block % STAGE_COUNT)


@gluon.jit
def wait_until_drained(ring: Ring, stop_block: gl.tensor) -> None:
    """Waits until the consumers have released every block before `stop_block`.

    The first CTA of a cluster must do so before it destroys barriers at which the other arrives.
    """
    for block in range(stop_block, stop_block + ring.stages.shape[0]):
        wait_until_empty(ring, block)


@gluon.jit
def arrive_as_warp_group(barrier: gl.shared_memory_descriptor) -> None:
    """One thread arrives at `barrier`, after all warps of its warp group have reached this call."""
    # In Triton 3.9, `arrive` includes the barrier.
    if not IS_TRITON_3_9:
        synchronize_warps()
    mbarrier.arrive(barrier)


@gluon.jit
def release_stage(ring: Ring, block: gl.tensor) -> None:
    arrive_as_warp_group(ring.empty_barriers.index(block % ring.stages.shape[0]))


@gluon.jit
def split_into_boxes(stage: gl.shared_memory_descriptor, HEIGHT: gl.constexpr) -> Any:
    """Views `stage` as [boxes, HEIGHT, BOX_WIDTH]. The boxes are in column-major order."""
    BOX_COUNT: gl.constexpr = stage.shape[0] * stage.shape[1] // (HEIGHT * BOX_WIDTH)
    if _REINTERPRET_IS_PUBLIC:
        boxes = stage.reinterpret(stage.dtype, [BOX_COUNT, HEIGHT, BOX_WIDTH], stage.layout)
    else:
        boxes = stage._reinterpret(stage.dtype, [BOX_COUNT, HEIGHT, BOX_WIDTH], stage.layout)
    return boxes


@gluon.jit
def compute_box_slots(
    cache: tma.tensor_descriptor,
    bounds: TileBounds,
    table: gl.tensor,
    kv_tile: gl.tensor,
    CONFIG: gl.constexpr,
) -> Any:
    """Returns the first cache slot of each row of boxes in `kv_tile`.

    A box with no key in `bounds` gets a negative slot, which is out of bounds and reads as 0.
    """
    HEIGHT: gl.constexpr = cache.block_shape[0]
    slots = ()
    for box in gl.static_range(CONFIG.tiles.key_count // HEIGHT):
        key = kv_tile * CONFIG.tiles.key_count + box * HEIGHT
        is_read = (key + HEIGHT > bounds.first_key) & (key < bounds.stop_key)
        page = gl.load(table + key // CONFIG.page_size, mask=is_read, other=-1)
        slots = slots + (page * CONFIG.page_size + key % CONFIG.page_size,)
    return slots


@gluon.jit
def load_channels(
    ring: Ring,
    block: gl.tensor,
    cache: tma.tensor_descriptor,
    slots: gl.tuple,
    first_channel: gl.tensor,
    CHANNEL_COUNT: gl.constexpr,
    PRODUCER: gl.constexpr,
    PRODUCERS: gl.constexpr = PRODUCER_COUNT,
) -> gl.tensor:
    """Copies this producer's boxes of a KV tile into consecutive stages. Returns the next block."""
    STAGE_WIDTH: gl.constexpr = ring.stages.shape[2]
    HEIGHT: gl.constexpr = cache.block_shape[0]
    BOX_COUNT: gl.constexpr = len(slots) * STAGE_WIDTH // BOX_WIDTH
    OWN_BOX_COUNT: gl.constexpr = (BOX_COUNT - PRODUCER + PRODUCERS - 1) // PRODUCERS
    for offset in range(0, CHANNEL_COUNT, STAGE_WIDTH):
        barrier = ring.full_barriers.index(block % ring.stages.shape[0])
        stage = wait_until_empty(ring, block)
        if gl.num_ctas() > 1:
            mbarrier.expect(barrier, 2 * OWN_BOX_COUNT * HEIGHT * BOX_WIDTH, from_cta=0)
        elif OWN_BOX_COUNT > 0:
            mbarrier.expect(barrier, 2 * OWN_BOX_COUNT * HEIGHT * BOX_WIDTH)
        else:
            mbarrier.arrive(barrier)
        boxes = split_into_boxes(stage, HEIGHT)
        for box in gl.static_range(PRODUCER, BOX_COUNT, PRODUCERS):
            channel = first_channel + offset + box // len(slots) * BOX_WIDTH
            coordinates = [slots[box % len(slots)], channel]
            if gl.num_ctas() > 1:
                _load_box(cache, coordinates, barrier, boxes.index(box), multicast=True)
            else:
                _load_box(cache, coordinates, barrier, boxes.index(box))
        block += 1
    return block
