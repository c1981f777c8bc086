"""Checks sampled rows against float64, and a sketch of every row against other computations."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from stallscope.harness.engine.oracle.recording import (
    OutputRecording,
    RecordingKey,
    Recordings,
    compare_sketches,
)
from stallscope.harness.engine.request import split_by_stream
from stallscope.harness.engine.slabs import split_into_slabs
from stallscope.kernels.reference import ExpectedOutput, ReferenceAttention, apply_projection
from stallscope.kernels.spec import Projection
from stallscope.scenarios.cases import Case

# Rounding stays under a third of each; a page lost at 256K tokens costs twice the first.
REFERENCE_TOLERANCE = 0.018
MODE_TOLERANCE = 0.05
_ROUNDING_FRACTION = 0.5
"""Of a tolerance. Rounding alone does not explain a larger error."""
_ABRUPT_FACTOR = 2


@dataclass(frozen=True)
class RowMismatch:
    """The first row at which one comparison of one layer and stream exceeded its tolerance."""

    request_index: int
    layer: int
    row: int
    error: float
    tolerance: float
    reference: str
    last_accurate_row: int | None
    """Up to this row, every compared row is within rounding error."""
    is_abrupt: bool
    """The error rises from rounding level to twice the tolerance between two compared rows.
    Otherwise `row` is only where a growing error passed the tolerance."""


@dataclass
class OracleResult:
    row_count: int = 0
    worst_error: float = 0
    compared_with: str | None = None
    worst_mode_difference: float | None = None
    mismatches: list[RowMismatch] = field(default_factory=list)

    def check_errors(
        self,
        recording: OutputRecording,
        rows: Sequence[int],
        errors: torch.Tensor,
        tolerance: float,
        reference: str,
    ) -> float:
        """Appends a mismatch if `errors`, one per row, exceed `tolerance`. Returns the largest."""
        errors = errors.nan_to_num(nan=torch.inf, posinf=torch.inf)
        worst_error = float(errors.max())
        if worst_error > tolerance:
            wrong_index, inaccurate_index = (
                int((errors > limit).nonzero()[0])
                for limit in (tolerance, _ROUNDING_FRACTION * tolerance)
            )
            error = float(errors[wrong_index])
            mismatch = RowMismatch(
                recording.stream.request_index,
                recording.content.layer.index,
                rows[wrong_index],
                error,
                tolerance,
                reference,
                last_accurate_row=rows[inaccurate_index - 1] if inaccurate_index else None,
                is_abrupt=wrong_index == inaccurate_index and error >= _ABRUPT_FACTOR * tolerance,
            )
            self.mismatches.append(mismatch)
        return worst_error


@dataclass(frozen=True)
class _Baseline:
    """The sketches of a mode that passed, and the rows that it computed."""

    case: Case
    sketches: dict[RecordingKey, torch.Tensor]
    rows: dict[RecordingKey, range]


class Oracle:
    """Caches its results for the latest content, as the modes of one length run consecutively."""

    def __init__(self) -> None:
        self._content_key: object = None
        self._expected: dict[RecordingKey, ExpectedOutput] = {}
        self._baseline: _Baseline | None = None

    def check_output(self, case: Case, recordings: Recordings) -> OracleResult:
        streams = [recording.stream for recording in recordings.values()]
        content_key = (case.model, case.get_layer_stack(), case.seed, case.engine.dtype, streams)
        if self._content_key != content_key:
            self._content_key, self._expected, self._baseline = content_key, {}, None
        result = OracleResult()
        recordings = {key: each for key, each in recordings.items() if each.computed_rows}
        sketches = {key: recording.sketch.cpu() for key, recording in recordings.items()}
        for key, recording in recordings.items():
            self._compare_with_reference(key, recording, result)
            rows = recording.computed_rows
            indices = recording.get_sketch_slice(rows)
            errors = torch.where(sketches[key][indices].isfinite().all(1), 0, torch.inf)
            result.check_errors(recording, rows, errors, 0, "any finite value")
            errors = recording.recomputation_errors[indices]
            result.check_errors(recording, rows, errors, MODE_TOLERANCE, "an earlier computation")
        if case.mode == "trace":
            return result
        if self._baseline and self._baseline.case.mode != case.mode:
            _compare_with_baseline(self._baseline, recordings, sketches, result)
        if not result.mismatches and (not self._baseline or self._baseline.case.first_query):
            computed_rows = {key: each.computed_rows for key, each in recordings.items()}
            self._baseline = _Baseline(case, sketches, computed_rows)
        return result

    def _compare_with_reference(
        self, key: RecordingKey, recording: OutputRecording, result: OracleResult
    ) -> None:
        indices = recording.samples.find_indices(recording.computed_rows)
        if key not in self._expected:
            self._expected[key] = _compute_reference(recording)
        errors = self._expected[key].compute_error(recording.sampled_outputs)[indices].amax(1)
        rows = recording.samples.rows[indices]
        worst_error = result.check_errors(
            recording, rows, errors, REFERENCE_TOLERANCE, "the float64 reference"
        )
        result.row_count += len(rows)
        result.worst_error = max(result.worst_error, worst_error)


def _compare_with_baseline(
    baseline: _Baseline,
    recordings: Recordings,
    sketches: dict[RecordingKey, torch.Tensor],
    result: OracleResult,
) -> None:
    result.compared_with = baseline.case.mode
    for key, recording in recordings.items():
        computed = recording.computed_rows
        rows = range(max(computed.start, baseline.rows[key].start), computed.stop)
        indices = recording.get_sketch_slice(rows)
        errors = compare_sketches(sketches[key][indices], baseline.sketches[key][indices])
        difference = result.check_errors(
            recording, rows, errors, MODE_TOLERANCE, f"the {baseline.case.mode} mode"
        )
        result.worst_mode_difference = max(result.worst_mode_difference or 0, difference)


def _compute_reference(recording: OutputRecording) -> ExpectedOutput:
    """Never reads the cache: it generates the keys and values again from their positions."""
    content, samples, shape = (
        recording.content,
        recording.samples,
        recording.content.layer.attention,
    )

    def project_rows(raw: torch.Tensor, positions: torch.Tensor, step: Projection) -> torch.Tensor:
        return apply_projection(raw.double(), positions, step).to(raw.dtype)

    queries = project_rows(samples.queries, samples.positions, content.q_projection)
    reference = ReferenceAttention(queries, samples.positions, content.spec, shape.value_dim)
    rows_per_key = min(len(samples.rows), 256)
    values_per_key = 2 * max(shape.kv_width, rows_per_key * shape.heads)
    all_keys = range(recording.stream.positions.stop)
    for stream, stream_span in split_by_stream(recording.stream.segments, all_keys):
        for span in split_into_slabs(stream_span, values_per_key, content.device):
            positions = torch.arange(span.start, span.stop, device=content.device)
            raw_rows = content.generate_cache_rows(stream, span)
            cached = [
                project_rows(raw, positions, projection)
                for raw, projection in zip(raw_rows, content.cache_projections, strict=True)
            ]
            reference.accumulate_keys(cached[0], cached[-1][..., : shape.value_dim], span.start)
    return reference.compute_output()
