"""The argument of a back end's function."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from stallscope.kernels.beacon.writer import Beacon
from stallscope.kernels.spec import AttentionSpec, PagedBatch, gather_pages


@dataclass(frozen=True)
class Piece:
    """Consecutive query rows of one sequence, with their visible keys gathered from the pages."""

    rows: slice
    """In the call's `q` and in its output."""
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    offset: int
    """The index in `k` of the first query's own position."""


@dataclass(frozen=True)
class AttentionCall:
    q: torch.Tensor
    """[tokens, heads, head_dim], normalized and rotated"""
    k_cache: torch.Tensor
    """[pages, page_size, kv_heads, head_dim]. A slot that no query attends to may hold NaN."""
    v_cache: torch.Tensor
    """[pages, page_size, kv_heads, value_dim]. With latent attention, a view of `k_cache`."""
    batch: PagedBatch
    spec: AttentionSpec
    _beacon: Beacon

    @property
    def caches(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.k_cache, self.v_cache

    def allocate_output(self) -> torch.Tensor:
        """An uninitialized [tokens, heads, value_dim] tensor."""
        return self.q.new_empty(*self.q.shape[:2], self.v_cache.shape[-1])

    def beacon(
        self, kernel: str, programs: int, keys_per_tile: int = 0
    ) -> tuple[torch.Tensor, int]:
        """Registers a launch. Pass both results to the kernel, for `triton_beacon.mark`."""
        launch = self._beacon.begin_launch(kernel, programs, keys_per_tile)
        return self._beacon.tensor, launch

    def pieces(self, most_rows: int | None = None) -> Iterator[Piece]:
        """Splits the call for kernels without paging or batching. The tensors are contiguous.

        A piece has at most `most_rows` queries, and never crosses a multiple of `spec.chunk_size`.
        """
        chunk_size, row = self.spec.chunk_size, 0
        lengths = zip(self.batch.query_lens, self.batch.kv_lens, strict=True)
        for table, (query_len, kv_len) in zip(self.batch.block_table, lengths, strict=True):
            start = kv_len - query_len
            while start < kv_len:
                stop = min(start + (most_rows or query_len), kv_len)
                if chunk_size:
                    stop = min(stop, start - start % chunk_size + chunk_size)
                keys = self.spec.get_visible_keys(range(start, stop), kv_len)
                k, v = (gather_pages(cache, table, keys) for cache in self.caches)
                rows = slice(row, row + stop - start)
                yield Piece(rows, self.q[rows], k, v, start - keys.start)
                start, row = stop, rows.stop

    def sees(self, distance: torch.Tensor) -> torch.Tensor:
        """The mask within a piece, for `distance` = query position - key position."""
        max_back, max_ahead = self.spec.window_left, self.spec.window_right
        unbounded = torch.iinfo(torch.int32).max
        return (distance <= (unbounded if max_back is None else max_back)) & (
            -distance <= (unbounded if max_ahead is None else max_ahead)
        )


Attention = Callable[[AttentionCall], torch.Tensor]
"""Returns [tokens, heads, value_dim], or raises `NotImplementedError` to skip the case."""
