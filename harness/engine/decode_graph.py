"""Runs a burst of decode steps from static buffers, so that a GPU can replay it as a CUDA graph.

Each token still has its own cache write and its own attention launch, at its own length.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from stallscope.harness.engine.content import LayerContent
from stallscope.harness.engine.layer_cache import LayerCache
from stallscope.harness.engine.layout import Layout
from stallscope.harness.engine.oracle.recording import Recordings
from stallscope.harness.engine.request import Chunk
from stallscope.kernels.beacon.writer import Beacon
from stallscope.kernels.interface import Backend
from stallscope.kernels.spec import PagedBatch


@dataclass(frozen=True)
class _LayerBuffers:
    """One layer's raw rows and its output, each [tokens, heads, dim]."""

    content: LayerContent
    pool: int
    q: torch.Tensor
    cache_rows: tuple[torch.Tensor, ...]
    out: torch.Tensor


def _allocate_aligned_scalars(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Strided, because Triton compiles again for a pointer that is not 16-byte aligned."""
    return torch.zeros(count, 16, dtype=dtype, device=device)[:, 0]


def _allocate_buffers(content: LayerContent, pool: int, token_count: int) -> _LayerBuffers:
    def allocate_rows(head_count: int, dim: int) -> torch.Tensor:
        return torch.zeros(token_count, head_count, dim, dtype=content.dtype, device=content.device)

    shape = content.layer.attention
    cache_dims = (shape.head_dim, shape.value_dim)[: len(content.cache_projections)]
    return _LayerBuffers(
        content,
        pool,
        q=allocate_rows(shape.heads, shape.head_dim),
        cache_rows=tuple(allocate_rows(shape.kv_heads, dim) for dim in cache_dims),
        out=allocate_rows(shape.heads, shape.value_dim),
    )


class DecodeGraphRunner:
    def __init__(
        self,
        layout: Layout,
        first_chunk: Chunk,
        contents: list[LayerContent],
        caches: dict[int, LayerCache],
        backend: Backend,
        beacon: Beacon,
    ) -> None:
        token_count, device = first_chunk.token_count, beacon.device
        self._layout, self._caches, self._backend, self._beacon = layout, caches, backend, beacon
        self._layers = [
            _allocate_buffers(content, layout.get_pool_index(content.layer), token_count)
            for content in contents
        ]
        pools = {buffers.pool for buffers in self._layers}
        self._page_tables = {
            pool: self._build_page_table(first_chunk, pool).to(device, copy=True) for pool in pools
        }
        self._slots = {
            pool: _allocate_aligned_scalars(token_count, torch.int64, device) for pool in pools
        }
        self._positions = _allocate_aligned_scalars(token_count, torch.int64, device)
        self._kv_lens = _allocate_aligned_scalars(token_count, torch.int32, device)
        self._query_slot = torch.zeros(1, dtype=torch.int64, device=device)
        self._query_starts = torch.arange(2, dtype=torch.int32, device=device)
        self._stream, self._span = 0, range(0)
        self._graphs: dict[int, Callable[[], None]] = {}

    def run_burst(
        self, chunk: Chunk, slots: dict[int, torch.Tensor], recordings: Recordings
    ) -> None:
        """`slots` has, for each pool index, the cache slot of each token."""
        ((stream, span),) = chunk.split_by_stream()
        if (stream, span) != (self._stream, self._span):
            self._fill_buffers(stream, span, recordings)
        for pool, page_table in self._page_tables.items():
            page_table.copy_(self._build_page_table(chunk, pool))
            self._slots[pool].copy_(slots[pool])
        # A graph fixes the number of KV splits, so it is recorded again when the length doubles.
        if (length_bits := span.stop.bit_length()) not in self._graphs:
            self._graphs = {length_bits: self._backend.record_launches(self._launch_burst)}
        self._graphs[length_bits]()
        for buffers in self._layers:
            recordings[stream, buffers.content.layer.index].record_output(buffers.out, span)
        # Prefetches the probable next burst, so that the GPU does not wait for the host.
        self._fill_buffers(stream, range(span.stop, span.stop + len(span)), recordings)

    def _build_page_table(self, chunk: Chunk, pool: int) -> torch.Tensor:
        block_table = chunk.request.allocations[pool].table
        return torch.from_numpy(self._layout.build_page_table(block_table)[None])

    def _fill_buffers(self, stream: int, span: range, recordings: Recordings) -> None:
        """Writes every input that depends only on the stream and the positions."""
        self._stream, self._span = stream, span
        positions = torch.arange(span.start, span.stop, device=self._beacon.device)
        self._positions.copy_(positions)
        self._kv_lens.copy_(positions + 1)
        for buffers in self._layers:
            content = buffers.content
            buffers.q.copy_(content.generate_queries(stream, positions))
            recordings[stream, content.layer.index].insert_sampled_queries(buffers.q, span)
            buffers.out.fill_(torch.nan)
            if content.layer.owns_kv:
                generated = content.generate_cache_rows(stream, span)
                for buffer, rows in zip(buffers.cache_rows, generated, strict=True):
                    buffer.copy_(rows)

    def _launch_burst(self) -> None:
        for index, position in enumerate(self._span):
            for buffers in self._layers:
                self._launch_token(buffers, slice(index, index + 1), position)

    def _launch_token(self, buffers: _LayerBuffers, token: slice, position: int) -> None:
        content, layer, pool = buffers.content, buffers.content.layer, buffers.pool
        self._beacon.layer = layer.index
        cache, q, positions = (
            self._caches[layer.kv_source],
            buffers.q[token],
            self._positions[token],
        )
        if layer.owns_kv:
            cache_rows = tuple(rows[token] for rows in buffers.cache_rows)
            cache.write_rows(self._backend, cache_rows, self._slots[pool][token], positions)
        self._backend.write_cache(q, q, self._query_slot, positions, content.q_projection)
        batch = PagedBatch(
            [1], [position + 1], self._query_starts, self._kv_lens[token], self._page_tables[pool]
        )
        self._backend.compute_attention(
            q, cache.keys, cache.values, buffers.out[token], batch, content.spec
        )
