"""Runs one scheduled step through the cache write and the attention of each layer."""

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np
import torch

from stallscope.harness.engine.content import LayerContent
from stallscope.harness.engine.decode_graph import DecodeGraphRunner
from stallscope.harness.engine.layer_cache import LayerCache
from stallscope.harness.engine.layout import Layout
from stallscope.harness.engine.oracle.recording import OutputRecording
from stallscope.harness.engine.request import Chunk
from stallscope.harness.engine.sizing import count_blocks
from stallscope.harness.engine.slabs import split_into_slabs
from stallscope.kernels.beacon.writer import Beacon
from stallscope.kernels.interface import Backend
from stallscope.kernels.spec import PagedBatch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Generating a layer's vocabulary takes longer than most short cases.
_get_layer_content = lru_cache(maxsize=32)(LayerContent)


class LayerStack:
    """Allocates all buffers in its constructor, as servers do, so a step never waits for memory."""

    def __init__(
        self, layout: Layout, backend: Backend, beacon: Beacon, record_slab: Callable[[], None]
    ) -> None:
        case, device, dtype = layout.case, beacon.device, DTYPES[layout.case.engine.dtype]
        self._layout = layout
        self._device = device
        self._backend = backend
        self._beacon = beacon
        self._record_slab = record_slab
        self._contents = [
            _get_layer_content(case.model, layer, case.seed, dtype, device)
            for layer in layout.layers
        ]
        self._pool_indices = {layer.index: layout.get_pool_index(layer) for layer in layout.layers}
        self._attention_pools = sorted(set(self._pool_indices.values()))
        self._caches = {
            content.layer.index: LayerCache(layout, content)
            for content in self._contents
            if content.layer.owns_kv
        }
        self._query_buffer, self._output_buffer = (
            torch.zeros(size, dtype=dtype, device=device) for size in layout.count_buffer_values()
        )
        self._decode_graph: DecodeGraphRunner | None = None
        self.recordings = {
            (stream.index, content.layer.index): OutputRecording(content, stream)
            for stream in layout.streams
            for content in self._contents
        }

    def run_step(self, chunks: list[Chunk]) -> None:
        # Copies to the device precede the launches, because each waits for earlier kernels.
        slots = {pool: self._build_slots(chunks, pool) for pool in self._attention_pools}
        self._poison_new_blocks(chunks)
        if chunks[0].is_burst:
            self._decode_graph = self._decode_graph or DecodeGraphRunner(
                self._layout, chunks[0], self._contents, self._caches, self._backend, self._beacon
            )
            self._decode_graph.run_burst(chunks[0], slots, self.recordings)
        else:
            # These launches overwrite the graph's entries in the beacon's ring.
            self._decode_graph = None
            self._run_layers(chunks, slots)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _run_layers(self, chunks: list[Chunk], slots: dict[int, torch.Tensor]) -> None:
        streams = self._layout.streams
        query_chunks = [
            chunk
            for chunk in chunks
            if chunk.stop > streams[chunk.request.segments[-1].stream].first_query
        ]
        batches = {pool: list(self._build_batches(query_chunks, pool)) for pool in slots}
        for content in self._contents:
            self._beacon.layer = content.layer.index
            pool = self._pool_indices[content.layer.index]
            if content.layer.owns_kv:
                self._write_cache(content, chunks, slots[pool])
            if query_chunks:
                self._run_attention(content, query_chunks, batches[pool])

    def _build_slots(
        self, chunks: list[Chunk], pool: int, spans: list[range] | None = None
    ) -> torch.Tensor:
        """The cache slot of each position in `spans`, which default to those of `chunks`."""
        block_size, slots = self._layout.block_size, []
        spans = spans or [range(chunk.start, chunk.stop) for chunk in chunks]
        for chunk, span in zip(chunks, spans, strict=True):
            table_indices, offsets = np.divmod(np.arange(span.start, span.stop), block_size)
            blocks = chunk.request.allocations[pool].table[table_indices].astype(np.int64)
            slots.append(blocks * block_size + offsets)
        return torch.from_numpy(np.concatenate(slots)).to(self._device)

    def _poison_new_blocks(self, chunks: list[Chunk]) -> None:
        """Covers the slots of newly allocated blocks that are unwritten when attention runs."""
        block_size, spans = self._layout.block_size, []
        for chunk in chunks:
            start, stop = (
                count_blocks(bound, block_size) * block_size for bound in (chunk.start, chunk.stop)
            )
            # A burst interleaves its writes with attention.
            spans.append(range(start if chunk.is_burst else max(start, chunk.stop), stop))
        if any(spans):
            slots = {pool: self._build_slots(chunks, pool, spans) for pool in self._attention_pools}
            for layer_index, cache in self._caches.items():
                cache.poison_slots(slots[self._pool_indices[layer_index]])

    def _build_batches(self, chunks: list[Chunk], pool: int) -> Iterator[tuple[slice, PagedBatch]]:
        """Yields the decode batch and then the prefill batch, each with its rows in the step."""
        decode_count = sum(chunk.token_count == 1 for chunk in chunks)
        row_count = sum(chunk.token_count for chunk in chunks)
        prefill_rows = self._layout.policy.select_prefill_rows(decode_count, row_count)
        groups = (slice(decode_count), chunks[:decode_count]), (prefill_rows, chunks[decode_count:])
        for rows, group in groups:
            if group:
                tables = [chunk.request.allocations[pool].table for chunk in group]
                page_tables = np.stack([self._layout.build_page_table(table) for table in tables])
                yield (
                    rows,
                    PagedBatch.build(
                        [chunk.token_count for chunk in group],
                        [chunk.stop for chunk in group],
                        torch.from_numpy(page_tables).to(self._device),
                    ),
                )

    def _write_cache(self, content: LayerContent, chunks: list[Chunk], slots: torch.Tensor) -> None:
        cache, shape = self._caches[content.layer.index], content.layer.attention
        for stream, span, rows in self._split_chunks(chunks, shape.kv_width):
            positions = torch.arange(span.start, span.stop, device=self._device)
            # Triton compiles again for a pointer that is not 16-byte aligned.
            slab_slots = slots[rows].clone() if rows.start % 2 else slots[rows]
            cache_rows = content.generate_cache_rows(stream, span)
            cache.write_rows(self._backend, cache_rows, slab_slots, positions)

    def _run_attention(
        self, content: LayerContent, chunks: list[Chunk], batches: list[tuple[slice, PagedBatch]]
    ) -> None:
        layer, shape = content.layer, content.layer.attention
        row_count = sum(chunk.token_count for chunk in chunks)
        q, out = (
            buffer[: row_count * shape.heads * dim].view(row_count, shape.heads, dim)
            for buffer, dim in (
                (self._query_buffer, shape.head_dim),
                (self._output_buffer, shape.value_dim),
            )
        )
        slabs = list(self._split_chunks(chunks, shape.q_width))
        for stream, span, rows in slabs:
            positions = torch.arange(span.start, span.stop, device=self._device)
            raw_queries = content.generate_queries(stream, positions)
            self.recordings[stream, layer.index].insert_sampled_queries(raw_queries, span)
            query_slots = torch.arange(rows.start, rows.stop, device=self._device)
            self._backend.write_cache(raw_queries, q, query_slots, positions, content.q_projection)
            # Otherwise a row that the kernel skips would keep a plausible value.
            out[rows] = torch.nan
        cache = self._caches[layer.kv_source]
        for rows, batch in batches:
            self._backend.compute_attention(
                q[rows], cache.keys, cache.values, out[rows], batch, content.spec
            )
        for stream, span, rows in slabs:
            self.recordings[stream, layer.index].record_output(out[rows], span)
            self._record_slab()

    def _split_chunks(
        self, chunks: list[Chunk], values_per_row: int
    ) -> Iterator[tuple[int, range, slice]]:
        """Yields each slab's stream, its positions, and its rows in the step."""
        row = 0
        for chunk in chunks:
            for stream, stream_span in chunk.split_by_stream():
                for span in split_into_slabs(stream_span, values_per_row, self._device):
                    yield stream, span, slice(row, row + len(span))
                    row += len(span)
