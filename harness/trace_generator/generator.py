"""Chooses the next trace, so that every strategy gets an equal share of the work."""

from dataclasses import dataclass
from random import Random

from stallscope.harness.targets.base import Target
from stallscope.harness.trace_generator.corpus import Corpus
from stallscope.harness.trace_generator.strategies import (
    STRATEGIES,
    Entry,
    Strategy,
    fit_entries,
    generate_long_request,
)
from stallscope.harness.trace_generator.values import ValueSource, list_scales
from stallscope.reports.schema.report import CaseResult
from stallscope.reports.schema.verdicts import FINDINGS
from stallscope.scenarios.schema import Settings
from stallscope.scenarios.traces import MAX_TRACE_TOKENS

# Costs are counted in prompt tokens and not in seconds, so that a seed fixes the order of traces.
_TRACE_COST = 2048
_DECODE_STEP_COST = 64
_ADMIT_ONLY_COST_FACTOR = 0.02
_FAILURE_COST_FACTOR = 20
_MUTATION_STREAM_COUNT = 3
_MAX_TOKENS = MAX_TRACE_TOKENS // 32


@dataclass
class _Stream:
    """One strategy at one scale, with its own random numbers."""

    strategy: Strategy
    values: ValueSource
    cost: float = 0


class TraceGenerator:
    """Generates the traces for one configuration of a target."""

    def __init__(
        self, target: Target, settings: Settings, seed: str, max_trace_seconds: float
    ) -> None:
        self.settings = settings
        self.corpus = Corpus()
        self._max_trace_seconds = max_trace_seconds
        limits = target.read_limits(settings)
        strategies = (*STRATEGIES, *[self.corpus.generate_mutant] * _MUTATION_STREAM_COUNT)
        estimate = target.estimate_prefill_seconds
        self._streams = [
            _Stream(
                strategy, ValueSource(Random(f"{seed}/{index}/{scale}"), limits, estimate, scale)
            )
            for scale in list_scales(limits, _MAX_TOKENS)
            for index, strategy in enumerate(strategies)
        ]
        # Ties go to the earlier stream, so one long prompt is sent before any concurrent trace.
        self._streams.sort(key=lambda stream: stream.strategy is not generate_long_request)
        self._current: tuple[_Stream, list[Entry]] | None = None

    @property
    def cost(self) -> float:
        factor = _ADMIT_ONLY_COST_FACTOR if self.settings.engine.admit_only else 1
        return factor * sum(stream.cost for stream in self._streams)

    def generate_trace(self) -> list[Entry]:
        stream = min(self._streams, key=lambda stream: stream.cost)
        entries = fit_entries(stream.strategy(stream.values), stream.values)
        self._current = (stream, entries)
        estimated_seconds = sum(
            entry.get("count", 1) * stream.values.estimate_prefill_seconds(entry["tokens"])
            for entry in entries
        )
        if estimated_seconds <= self._max_trace_seconds:
            return entries
        # A trace that is too slow to finish still tests admission and the start of its prefills.
        return [self._limit_duration(entry) for entry in entries]

    def record_result(self, result: CaseResult) -> None:
        """For the last trace. A failure costs extra, because its strategy tends to repeat it."""
        assert self._current
        stream, entries = self._current
        cost = _TRACE_COST + sum(entry.get("count", 1) * entry["tokens"] for entry in entries)
        cost += _DECODE_STEP_COST * max(entry["output_tokens"] for entry in entries)
        stream.cost += cost * (_FAILURE_COST_FACTOR if result.verdict in FINDINGS else 1)
        if result.verdict == "pass":
            self.corpus.add_trace(entries, result.coverage)

    def _limit_duration(self, entry: Entry) -> Entry:
        seconds = entry.get("cancel_after_seconds")
        if seconds is not None and seconds < self._max_trace_seconds:
            return entry
        return entry | {
            "cancel_after_seconds": self._max_trace_seconds,
            "start_seconds": min(entry.get("start_seconds", 0), self._max_trace_seconds),
        }
