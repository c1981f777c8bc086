"""Tile shapes. They depend on the head shape and the device, never on a sequence length."""

from dataclasses import dataclass, replace

SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
"""Bytes of shared memory available to one program, by compute capability."""

WIDEST_KV_TILE = 128
MAX_HEAD_DIM = 576
MAX_VALUE_DIM = 512
MAX_SPLITS = 128
LOCK_WORDS = 32
HOPPER_PAGE_ALIGNMENT = 16
"""The Hopper kernels need a page size that is a multiple of this, the height of a TMA copy."""

_MIN_DOT_WIDTH = 16
_WARP_GROUP_ROW_COUNT = 64
_RESERVED_SHARED_BYTES = 2048
_MIN_KEYS_PER_SPLIT = 256
# All decode programs must be resident at once: a second, nearly empty wave adds 20% to the time.
_MAX_DECODE_PROGRAMS_PER_MULTIPROCESSOR = 2


@dataclass(frozen=True)
class Gpu:
    capability: int
    shared_memory: int
    multiprocessor_count: int = 128


@dataclass(frozen=True)
class HeadShape:
    head_dim: int
    value_dim: int
    is_latent: bool = False
    """V is the first `value_dim` channels of K, in the same memory."""

    @property
    def main_width(self) -> int:
        """Triton tensors have power-of-two sizes, so QK is a main product plus a tail product."""
        return max(1 << self.head_dim.bit_length() - 1, _MIN_DOT_WIDTH)

    @property
    def tail_width(self) -> int:
        tail_dim = self.head_dim - self.main_width
        return max(get_padded_width(tail_dim), _MIN_DOT_WIDTH) if tail_dim > 0 else 0


@dataclass(frozen=True)
class Tiles:
    """The tile shape of `paged_attention`."""

    row_count: int
    key_count: int
    value_width: int
    """Output channels per accumulator. Less than `value_dim` saves registers and repeats QK."""
    warp_count: int
    stage_count: int
    rescale_threshold: float = 0
    """A row's running maximum is updated only if it would grow by more than this, in base 2."""
    programs_per_multiprocessor: int = _MAX_DECODE_PROGRAMS_PER_MULTIPROCESSOR
    """The decode programs that a multiprocessor runs at once."""
    eviction_policy: str = ""
    """The L2 cache hint for unmasked tiles of K and V."""

    def reuses_keys_as_values(self, shape: HeadShape) -> bool:
        return shape.is_latent and shape.main_width == shape.value_dim == self.value_width

    def compute_shared_bytes(self, shape: HeadShape) -> int:
        """Counts Q once, and K and V for each pipeline stage, at two bytes per value."""
        key_width = shape.main_width + shape.tail_width
        value_width = 0 if self.reuses_keys_as_values(shape) else self.value_width
        staged_values = self.stage_count * self.key_count * (key_width + value_width)
        return 2 * (self.row_count * key_width + staged_values) + _RESERVED_SHARED_BYTES


@dataclass(frozen=True)
class SpillingTiles(Tiles):
    """Tiles of a kernel that spills to global memory if `value_width` is less than `value_dim`."""

    tiles_per_pass: int = 128
    """The KV tiles whose weights are spilled before they are multiplied by the rest of V."""

    @property
    def spill_words(self) -> int:
        """32-bit words per program: two accumulators, and one pass of weights and factors."""
        words_per_tile = self.key_count // 2 + 1
        return self.row_count * (2 * self.value_width + self.tiles_per_pass * words_per_tile)


@dataclass(frozen=True)
class TwoPassTiles(SpillingTiles):
    """The tile shape of `two_pass_paged_attention`."""

    step_width: int = 64
    """The inner dimension of each product: channels of K, or keys of V."""

    def compute_shared_bytes(self, shape: HeadShape) -> int:
        step_values = self.step_width * (self.row_count + max(self.key_count, self.value_width))
        return 2 * self.stage_count * step_values + _RESERVED_SHARED_BYTES


@dataclass(frozen=True)
class HopperTiles(SpillingTiles):
    """The tile shape of `hopper_paged_attention`. A stage is [key_count, stage_width] of K or V."""

    stage_width: int = 128
    overlaps_softmax: bool = False
    """Whether a warp group runs softmax during its own products. K and V must each be one stage."""
    alternate_softmax: bool = False
    """Otherwise, whether a barrier makes the warp groups run softmax in turn. Needs one pass."""

    @property
    def consumer_count(self) -> int:
        return self.row_count // _WARP_GROUP_ROW_COUNT

    def compute_shared_bytes(self, shape: HeadShape) -> int:
        staged_values = self.stage_count * self.key_count * self.stage_width
        return 2 * (self.row_count * shape.head_dim + staged_values) + _RESERVED_SHARED_BYTES


@dataclass(frozen=True)
class HopperClusterTiles(Tiles):
    """The tile shape of `cluster_paged_attention`. `stage_count` is that of the ring for K."""

    stage_width: int = 128
    value_stage_count: int = 3
    """The stages of the ring for each half of V."""
    consumer_count: int = 3

    @property
    def cta_count(self) -> int:
        return self.row_count // _WARP_GROUP_ROW_COUNT


@dataclass(frozen=True)
class HopperLatentTiles(Tiles):
    """The tile shape of `hopper_latent_attention`, for prefill and decode."""

    programs_per_multiprocessor: int = 1
    consumer_count: int = 2

    def compute_shared_bytes(self, shape: HeadShape) -> int:
        weight_bytes = 2 * self.row_count * self.key_count
        return super().compute_shared_bytes(shape) + weight_bytes


AnyHopperTiles = HopperTiles | HopperClusterTiles | HopperLatentTiles

_HOPPER_TILES = {
    HeadShape(64, 64): HopperTiles(192, 128, 64, 4, 8, 8, stage_width=64),
    HeadShape(128, 128): HopperTiles(128, 128, 128, 4, 6, 8, overlaps_softmax=True),
    HeadShape(192, 128): HopperTiles(
        128, 128, 128, 4, 11, 8, stage_width=64, alternate_softmax=True
    ),
    HeadShape(256, 256): HopperTiles(128, 64, 256, 4, 5, 8, stage_width=256, overlaps_softmax=True),
    HeadShape(512, 512): HopperTiles(128, 128, 256, 4, 3, 8),
    HeadShape(576, 512, is_latent=True): HopperLatentTiles(64, 64, 512, 4, 2, 8),
}
_CLUSTER_TILES = {HeadShape(512, 512): HopperClusterTiles(128, 64, 256, 4, 5, 8)}
_TWO_PASS_TILES = {HeadShape(512, 512): [TwoPassTiles(128, 256, 256, 8, 4, 8, tiles_per_pass=32)]}
# Candidates by padded head size, fastest first.
_PREFILL_TILES = {
    32: [Tiles(128, 64, 32, 4, 3)],
    64: [Tiles(128, 64, 64, 4, 3)],
    128: [Tiles(128, 128, 128, 8, 3), Tiles(128, 64, 128, 8, 2)],
    256: [Tiles(128, 64, 256, 8, 2), Tiles(128, 32, 256, 8, 2), Tiles(64, 32, 256, 4, 2)],
    512: [Tiles(128, 32, 256, 8, 2), Tiles(64, 32, 256, 4, 2), Tiles(32, 16, 512, 4, 2)],
    1024: [Tiles(32, 32, 512, 8, 2), Tiles(32, 16, 512, 4, 2), Tiles(16, 16, 512, 4, 2)],
}
_DECODE_TILES = {
    32: [Tiles(16, 64, 32, 4, 3)],
    64: [Tiles(16, 128, 64, 4, 3), Tiles(16, 64, 64, 4, 3)],
    128: [Tiles(16, 64, 128, 4, 3), Tiles(16, 64, 128, 4, 2)],
    256: [Tiles(16, 32, 256, 4, 3), Tiles(16, 32, 256, 4, 2)],
    512: [
        Tiles(16, 32, 512, 4, 3, programs_per_multiprocessor=1, eviction_policy="evict_first"),
        Tiles(16, 32, 512, 4, 2),
        Tiles(16, 16, 512, 4, 2),
    ],
    # A latent layer has up to 128 query heads per KV head, so its decode resembles a prefill.
    1024: _PREFILL_TILES[1024],
}


def get_table_alignment(page_size: int) -> int:
    """Returns the pages per KV tile, of which a block table's width must be a multiple."""
    return 1 if WIDEST_KV_TILE % page_size else WIDEST_KV_TILE // page_size


def get_padded_width(head_dim: int) -> int:
    """Returns the smallest power of two that is at least `head_dim`."""
    return 1 << (head_dim - 1).bit_length()


def choose_tiles(shape: HeadShape, gpu: Gpu, is_decode: bool) -> Tiles:
    """Returns the tiles of a Hopper kernel where one applies, and portable tiles otherwise."""
    tiles = _HOPPER_TILES.get(shape)
    if (
        tiles
        and gpu.capability == 90
        and (shape.is_latent or not is_decode)
        and tiles.compute_shared_bytes(shape) <= gpu.shared_memory
    ):
        return tiles
    return choose_portable_tiles(shape, gpu, is_decode)


def choose_cluster_tiles(shape: HeadShape, page_size: int) -> Tiles | None:
    """Returns tiles that are faster than the `HopperTiles` of `shape`, if there are any.

    One multiprocessor issues the copies of a whole cluster, so pages below a KV tile are too slow.
    """
    tiles = _CLUSTER_TILES.get(shape)
    return tiles if tiles and page_size % tiles.key_count == 0 else None


def choose_portable_tiles(shape: HeadShape, gpu: Gpu, is_decode: bool) -> Tiles:
    description = f"head size {shape.head_dim} with V size {shape.value_dim}"
    if shape.head_dim > MAX_HEAD_DIM or shape.value_dim > MAX_VALUE_DIM:
        raise ValueError(f"{description} exceeds the maximum of {MAX_HEAD_DIM} and {MAX_VALUE_DIM}")
    max_value_width = max(get_padded_width(shape.value_dim), _MIN_DOT_WIDTH)
    candidates = _DECODE_TILES if is_decode else _PREFILL_TILES
    width = get_padded_width(max(shape.head_dim, shape.value_dim, min(candidates)))
    two_pass_tiles = [] if is_decode else _TWO_PASS_TILES.get(shape, [])
    for tiles in [*two_pass_tiles, *candidates[width]]:
        tiles = replace(tiles, value_width=min(tiles.value_width, max_value_width))
        # On GPUs with tensor memory, the compiler also stages a tile of weights.
        has_tensor_memory = gpu.capability // 10 in (10, 11)
        weight_bytes = 2 * tiles.row_count * tiles.key_count if has_tensor_memory else 0
        if tiles.compute_shared_bytes(shape) + weight_bytes <= gpu.shared_memory:
            return tiles
    raise ValueError(f"no tile for {description} fits {gpu.shared_memory:,} bytes of shared memory")


def choose_split_count(program_count: int, key_count: int, resident_program_count: int) -> int:
    """Returns the number of splits of `key_count` keys at which a decode occupies the GPU."""
    occupying_split_count = resident_program_count // program_count
    return max(min(occupying_split_count, key_count // _MIN_KEYS_PER_SPLIT, MAX_SPLITS), 1)


def workspace_bytes(
    head_count: int, kv_head_count: int, head_dim: int, sequence_count: int, gpu: Gpu
) -> int:
    """Returns an upper bound of what attention allocates on `gpu`, for any sequence length.

    `head_dim` is the larger of the K and V head sizes.
    """
    resident_program_count = _MAX_DECODE_PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessor_count
    split_count = min(resident_program_count // kv_head_count, MAX_SPLITS * sequence_count)
    word_count = head_count * max(sequence_count, split_count) * (head_dim + 1)
    shape = HeadShape(head_dim, head_dim)
    spill_sizes = [tiles.spill_words for tiles in _TWO_PASS_TILES.get(shape, [])]
    tiles = _HOPPER_TILES.get(shape)
    if gpu.capability == 90 and isinstance(tiles, HopperTiles) and tiles.value_width < head_dim:
        spill_sizes.append(tiles.spill_words)
    if spill_sizes:
        word_count += gpu.multiprocessor_count * (LOCK_WORDS + max(spill_sizes))
    return 4 * word_count
