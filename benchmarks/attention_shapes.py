"""The shapes that attention.py times, and random inputs for them."""

from dataclasses import dataclass

import torch

from stallscope.kernels.spec import AttentionSpec, PagedBatch
from stallscope.kernels.tiles import HeadShape, get_table_alignment

K = 1024


@dataclass(frozen=True)
class Layer:
    head_count: int
    kv_head_count: int
    head_shape: HeadShape
    window: int | None = None
    causal: bool = True

    @property
    def spec(self) -> AttentionSpec:
        return AttentionSpec(self.head_shape.head_dim**-0.5, self.window, self.causal)


LAYERS = {
    "global": Layer(32, 4, HeadShape(512, 512)),
    "sliding": Layer(32, 16, HeadShape(256, 256), 1024),
    "llama": Layer(32, 8, HeadShape(128, 128)),
    "latent": Layer(128, 1, HeadShape(576, 512, is_latent=True)),
    "latent-tp8": Layer(16, 1, HeadShape(576, 512, is_latent=True)),
    "e4b-global": Layer(8, 2, HeadShape(512, 512)),
    "e4b-sliding": Layer(8, 2, HeadShape(256, 256), 512),
    "gpt-oss": Layer(64, 8, HeadShape(64, 64)),
    "narrow-v": Layer(64, 4, HeadShape(192, 128)),
    "embedding-global": Layer(4, 1, HeadShape(512, 512), causal=False),
    "embedding-sliding": Layer(4, 2, HeadShape(256, 256), 512, causal=False),
}
# The (query_len, kv_len) of each sequence.
BATCHES = {
    "4K": [(4 * K, 4 * K)],
    "64K": [(64 * K, 64 * K)],
    "256K": [(256 * K, 256 * K)],
    "8K of 256K": [(8 * K, 256 * K)],
    "512 of 256K": [(512, 256 * K)],
    "decode 256K": [(1, 256 * K)],
    "decode 64 x 8K": [(1, 8 * K)] * 64,
    "32K+1": [(32 * K + 1, 32 * K + 1)],
    "ragged": [(3001, 3001), (777, 50_000), (33, 9000), (4097, 20_011), (2, 131)],
}


@dataclass(frozen=True)
class Shape:
    layer: str
    batch: str
    page_size: int

    @property
    def name(self) -> str:
        return f"{self.layer}/{self.batch}/{self.page_size}"

    @property
    def is_decode(self) -> bool:
        return all(query_len == 1 for query_len, _ in BATCHES[self.batch])

    def count_flops(self) -> int:
        """Counts a multiply and an add per channel of K and V, for each unmasked (query, key)."""
        layer = LAYERS[self.layer]
        spec, pair_count = layer.spec, 0
        for query_len, kv_len in BATCHES[self.batch]:
            positions = torch.arange(kv_len - query_len, kv_len)
            earlier_keys = positions.clamp(0, spec.window_left)
            later_keys = (kv_len - 1 - positions).clamp(0, spec.window_right)
            pair_count += int((earlier_keys + 1 + later_keys).sum())
        channel_count = layer.head_shape.head_dim + layer.head_shape.value_dim
        return 2 * layer.head_count * channel_count * pair_count


GRID_SHAPES = [
    Shape(layer, batch, page_size)
    for layer in ("global", "sliding", "llama")
    for batch in ("4K", "64K", "256K", "8K of 256K", "512 of 256K", "decode 256K")
    for page_size in (16, 64)
]
# FlashMLA supports only a page size of 64, and batches with one query length.
LATENT_SHAPES = [
    Shape(layer, batch, 64)
    for layer in ("latent", "latent-tp8")
    for batch in ("4K", "512 of 256K", "decode 256K", "decode 64 x 8K")
]
UNTUNED_SHAPES = [
    Shape(layer, batch, 16)
    for layer in LAYERS
    if all(layer != shape.layer for shape in GRID_SHAPES + LATENT_SHAPES)
    for batch in ("32K+1", "ragged")
]


class Inputs:
    """Normally distributed bf16 values in shuffled pages."""

    def __init__(self, shape: Shape) -> None:
        layer = LAYERS[shape.layer]
        head_dim, value_dim = layer.head_shape.head_dim, layer.head_shape.value_dim
        query_lens, kv_lens = map(list, zip(*BATCHES[shape.batch], strict=True))
        alignment = get_table_alignment(shape.page_size)
        width = -(-max(kv_lens) // (shape.page_size * alignment)) * alignment
        page_count = len(kv_lens) * width
        table = torch.randperm(page_count, dtype=torch.int32, device="cuda").view(-1, width)
        self.batch = PagedBatch.build(query_lens, kv_lens, table)
        self.spec = layer.spec
        self.q = _draw_normal(sum(query_lens), layer.head_count, head_dim)
        self.out_shape = (sum(query_lens), layer.head_count, value_dim)
        cache_size = (page_count, shape.page_size, layer.kv_head_count)
        self.k = _draw_normal(*cache_size, head_dim)
        is_latent = layer.head_shape.is_latent
        self.v = self.k[..., :value_dim] if is_latent else _draw_normal(*cache_size, value_dim)


def _draw_normal(*size: int) -> torch.Tensor:
    return torch.randn(size, dtype=torch.bfloat16, device="cuda")
