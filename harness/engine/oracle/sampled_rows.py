"""Selects the rows of one layer and stream that the oracle checks, and generates their queries."""

import bisect

import torch

from stallscope.harness.engine.content import DIRECTION_COUNT, LANDMARK_SPACING, LayerContent
from stallscope.harness.engine.streams import TokenStream
from stallscope.scenarios.models.shapes import Attention

_MIN_STRIDED_ROWS = 32
_MAX_STRIDED_ROWS = 4096
_EDGE_ROW_COUNT = 12
_MAX_CHUNK_BOUNDARIES = 64


def get_max_sampled_rows(positions: range, shape: Attention) -> int:
    """An upper bound on `len(SampledRows.rows)`."""
    boundary_row_count = 2 * len(_list_chunk_boundaries(positions.stop, shape))
    strided_row_count = len(positions) // _get_stride(positions.stop, shape)
    return min(strided_row_count + boundary_row_count + 128, len(positions))


def _get_stride(length: int, shape: Attention) -> int:
    """At most the window, so that a sampled row attends to every key."""
    stride = min(length // _MIN_STRIDED_ROWS, shape.window or shape.chunk or length)
    return max(stride, length // _MAX_STRIDED_ROWS, 1)


def _list_chunk_boundaries(length: int, shape: Attention) -> range:
    if not shape.chunk:
        return range(0)
    boundaries = range(shape.chunk, length, shape.chunk)
    return boundaries[:: len(boundaries) // _MAX_CHUNK_BOUNDARIES + 1]


class SampledRows:
    """Tail rows target each landmark direction in turn, so together they depend on every page.

    Edge rows target the keys just inside and just outside each end of their mask. The other rows
    keep their random queries: at a fixed stride, and on both sides of each power of two.
    """

    def __init__(self, content: LayerContent, stream: TokenStream) -> None:
        shape, length = content.layer.attention, stream.positions.stop
        tail_rows = range(max(length - DIRECTION_COUNT, 0), length)
        boundary_rows = {
            boundary - offset
            for boundary in _list_chunk_boundaries(length, shape)
            for offset in (0, 1)
        }
        random_rows = {
            stream.positions.start,
            *range(0, tail_rows.start, _get_stride(length, shape)),
            *(2**bits - offset for bits in range(length.bit_length()) for offset in (0, 1)),
        }
        edge_rows = {
            *range(max(tail_rows.start - _EDGE_ROW_COUNT, 0), tail_rows.start),
            *range(5, tail_rows.start, max(length // _EDGE_ROW_COUNT, 1)),
        }
        targeted_rows = (edge_rows - random_rows) | boundary_rows | {*tail_rows}
        self.rows = sorted(row for row in random_rows | targeted_rows if row in stream.positions)
        self.positions = torch.tensor(self.rows, device=content.device)
        self.queries = content.generate_queries(stream.index, self.positions)

        indices = [index for index, row in enumerate(self.rows) if row in targeted_rows]
        targets = self._select_targets(content, length, tail_rows.start)[indices]
        segment_streams, _, segment_stops = torch.tensor(stream.segments).T
        segment_indices = torch.bucketize(targets, segment_stops[:-1].contiguous(), right=True)
        self.queries[indices] = content.generate_targeted_queries(
            self.positions[indices],
            targets.to(content.device),
            segment_streams[segment_indices].to(content.device),
        )

    def find_indices(self, span: range) -> slice:
        """The slice of `rows` that lies in `span`."""
        return slice(*(bisect.bisect_left(self.rows, bound) for bound in (span.start, span.stop)))

    def _select_targets(self, content: LayerContent, length: int, tail_start: int) -> torch.Tensor:
        """A key position for each row and head."""
        spec, rows = content.spec, torch.tensor(self.rows)[:, None]
        rotation = torch.arange(len(rows))[:, None] + torch.arange(content.layer.attention.heads)
        # Derived from the window itself, not from the bounds that the kernels compute.
        first_keys = rows - (length if spec.window is None else spec.window - spec.causal)
        if spec.chunk_size:
            first_keys = rows - rows % spec.chunk_size
        last_keys = rows + (0 if spec.causal else spec.window or length)
        edges = torch.cat((first_keys - 1, first_keys, last_keys, last_keys + 1), dim=1)
        edge_targets = edges.gather(1, rotation % 4).clamp(0, length - 1)
        landmark_targets = rotation % DIRECTION_COUNT * LANDMARK_SPACING
        return landmark_targets.where(rows >= tail_start, edge_targets)
