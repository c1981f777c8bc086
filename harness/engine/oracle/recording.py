"""The part of the attention output that is kept for the oracle."""

import torch

from stallscope.harness.engine.content import LayerContent
from stallscope.harness.engine.oracle.sampled_rows import SampledRows
from stallscope.harness.engine.streams import TokenStream

SKETCH_SUM_COUNT = 4


def compare_sketches(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The relative difference of each row, which is NaN where either sketch has a NaN."""
    difference: torch.Tensor = (actual - expected).norm(dim=1) / expected[:, -1]
    return difference


class OutputRecording:
    """One layer's output for one stream: each sampled row in full, and a sketch of every row."""

    def __init__(self, content: LayerContent, stream: TokenStream) -> None:
        self.content = content
        self.stream = stream
        self.samples = SampledRows(content, stream)
        output_shape = (*self.samples.queries.shape[:2], content.layer.attention.value_dim)
        self.sampled_outputs = self.samples.queries.new_full(output_shape, torch.nan)
        row_count, device = len(stream.positions), content.device
        self.sketch = torch.full((row_count, SKETCH_SUM_COUNT + 1), torch.nan, device=device)
        """For each of `stream.positions`: the sums of equal parts of the row, then its norm."""
        self.recomputation_errors = torch.zeros(row_count, device=device)
        """The largest difference between two computations of each row: by requests that share it,
        or before and after a preemption."""
        first_row = max(stream.positions.start, stream.first_query)
        self.computed_rows = range(first_row, first_row)
        """After a cancellation, this ends before the stream does."""

    def get_sketch_slice(self, rows: range) -> slice:
        offset = self.stream.positions.start
        return slice(rows.start - offset, rows.stop - offset)

    def insert_sampled_queries(self, queries: torch.Tensor, span: range) -> None:
        indices = self.samples.find_indices(span)
        if indices.stop > indices.start:
            queries[self.samples.positions[indices] - span.start] = self.samples.queries[indices]

    def record_output(self, out: torch.Tensor, span: range) -> None:
        indices = self.samples.find_indices(span)
        if indices.stop > indices.start:
            self.sampled_outputs[indices] = out[self.samples.positions[indices] - span.start]
        computed = self.computed_rows
        recomputed = range(max(span.start, computed.start), min(span.stop, computed.stop))
        overlap = self.get_sketch_slice(recomputed)
        previous_sketch = self.sketch[overlap].clone() if recomputed else None

        sketch = self.sketch[self.get_sketch_slice(span)]
        parts = out.view(len(out), SKETCH_SUM_COUNT, -1)
        sketch[:, :-1] = parts.sum(-1, dtype=torch.float32)
        sketch[:, -1] = torch.linalg.vector_norm(parts, dim=(1, 2), dtype=torch.float32)
        self.computed_rows = range(computed.start, max(computed.stop, span.stop))
        if previous_sketch is not None:
            errors = compare_sketches(self.sketch[overlap], previous_sketch)
            self.recomputation_errors[overlap] = errors.maximum(self.recomputation_errors[overlap])


RecordingKey = tuple[int, int]
"""A stream index and a layer index."""
Recordings = dict[RecordingKey, OutputRecording]
