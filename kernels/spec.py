"""The arguments of the kernel operations: attention options, the paged batch and projections."""

import itertools
from dataclasses import dataclass
from typing import Self

import torch

from stallscope.kernels.tiles import get_table_alignment

NORM_EPSILON = 1e-6


@dataclass(frozen=True)
class AttentionSpec:
    """The scale and mask of an attention call, for a query at position q and a key at k.

    A causal `window` admits `q - window < k <= q`, a bidirectional one `|q - k| <= window`.
    """

    scale: float
    window: int | None = None
    causal: bool = True
    softcap: float | None = None
    sinks: torch.Tensor | None = None
    """float32 [heads]: one logit per head that enters the softmax denominator only."""
    chunk_size: int | None = None
    """Chunked local attention: additionally requires `k // chunk_size == q // chunk_size`."""

    @property
    def window_left(self) -> int | None:
        """The maximum of `q - k` that `window` admits, or None if it is unbounded."""
        return None if self.window is None else self.window - self.causal

    @property
    def window_right(self) -> int | None:
        """The maximum of `k - q` that `causal` and `window` admit, or None if it is unbounded."""
        return 0 if self.causal else self.window

    def get_visible_keys(self, queries: range, kv_len: int) -> range:
        """Returns the key positions that are unmasked for at least one position in `queries`."""
        start, stop = 0, kv_len
        if self.window_left is not None:
            start = max(start, queries.start - self.window_left)
        if self.window_right is not None:
            stop = min(stop, queries.stop + self.window_right)
        if self.chunk_size is not None:
            start = max(start, queries.start - queries.start % self.chunk_size)
            stop = min(stop, queries.stop + -queries.stop % self.chunk_size)
        return range(start, stop)

    def compute_mask(
        self, query_positions: torch.Tensor, key_positions: torch.Tensor
    ) -> torch.Tensor:
        """Returns True where a query attends to a key. The two arguments are broadcast."""
        distance = query_positions - key_positions
        mask = torch.ones_like(distance, dtype=torch.bool)
        if self.window_left is not None:
            mask = mask & (distance <= self.window_left)
        if self.window_right is not None:
            mask = mask & (distance >= -self.window_right)
        if self.chunk_size is not None:
            mask = mask & (query_positions // self.chunk_size == key_positions // self.chunk_size)
        return mask


@dataclass(frozen=True)
class PagedBatch:
    """Concatenated sequences. The queries of a sequence are the last positions of its keys."""

    query_lens: list[int]
    kv_lens: list[int]
    query_starts: torch.Tensor
    """int32 [sequences + 1]"""
    kv_lens_on_device: torch.Tensor
    """int32 [sequences]"""
    block_table: torch.Tensor
    """int32 [sequences, width]"""

    @classmethod
    def build(cls, query_lens: list[int], kv_lens: list[int], block_table: torch.Tensor) -> Self:
        query_starts = [0, *itertools.accumulate(query_lens)]
        return cls(
            query_lens,
            kv_lens,
            block_table.new_tensor(query_starts),
            block_table.new_tensor(kv_lens),
            block_table,
        )


def gather_pages(cache: torch.Tensor, table: torch.Tensor, keys: range) -> torch.Tensor:
    """Returns the rows of `cache` at positions `keys`, for the sequence with block `table`."""
    page_size = cache.shape[1]
    first_page, page_offset = divmod(keys.start, page_size)
    pages = cache.index_select(0, table[first_page : -(-keys.stop // page_size)])
    return pages.flatten(0, 1)[page_offset : page_offset + len(keys)]


def is_latent_cache(k_cache: torch.Tensor, v_cache: torch.Tensor) -> bool:
    """Returns whether `v_cache` is the view `k_cache[..., :value_dim]`."""
    return v_cache.data_ptr() == k_cache.data_ptr() and v_cache.stride() == k_cache.stride()


def validate_block_table(batch: PagedBatch, page_size: int) -> None:
    width, alignment = batch.block_table.shape[1], get_table_alignment(page_size)
    if width % alignment:
        raise ValueError(
            f"block table of width {width} at block size {page_size}: "
            f"the width must be a multiple of {alignment}"
        )


@dataclass(frozen=True)
class Projection:
    """The transform of a raw Q, K or V head: an optional RMS norm, then optional RoPE."""

    norm_weight: torch.Tensor | None = None
    """float32 [norm_dim]. The norm reads and scales the first `norm_dim` channels only."""
    frequencies: torch.Tensor | None = None
    """float64 [rotary_dim / 2], in radians per position. RoPE rotates the last `rotary_dim`
    channels, in which it pairs channel i with channel i + rotary_dim / 2."""


def compute_rope_frequencies(head_dim: int, theta: float, fraction: float = 1.0) -> torch.Tensor:
    """Proportional RoPE: the first `fraction` of the pairs keep their frequency, the rest get 0."""
    pair_indices = torch.arange(head_dim // 2, dtype=torch.float64)
    is_rotated = pair_indices < int(fraction * head_dim / 2)
    return torch.pow(theta, -2 * pair_indices / head_dim) * is_rotated
