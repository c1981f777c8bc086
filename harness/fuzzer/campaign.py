"""The fuzzing loop: run a trace, and save and shrink each new failure."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event

from stallscope.harness.errors import RunCancelledError, TargetError
from stallscope.harness.runner.listener import RunListener
from stallscope.harness.shrinker.base import format_count
from stallscope.harness.shrinker.cases import FailingCase, shrink_case
from stallscope.harness.shrinker.leaks import list_small_cancellations, run_with_leak_check
from stallscope.harness.shrinker.matching import compute_result_fingerprint
from stallscope.harness.shrinker.trials import TrialLimits, prepare_target
from stallscope.harness.targets.base import CaseContext, Target
from stallscope.harness.trace_generator.generator import TraceGenerator
from stallscope.harness.watchdog.samples import TimeoutPolicy
from stallscope.reports.schema.report import CaseIdentity, CaseReport, CaseResult
from stallscope.reports.schema.verdicts import FINDINGS
from stallscope.reports.store.writer import ReportWriter
from stallscope.scenarios.cases import Case, make_trace_case
from stallscope.scenarios.serializer import serialize_scenario

_MAX_CONSECUTIVE_UNDECIDED = 10
_LEAK_REPETITIONS = 3


@dataclass(frozen=True)
class CampaignConfig:
    seed: int
    deadline: float
    """On the clock of `time.monotonic`. The caller sets `cancellation` at that time."""
    cancellation: Event
    stall_after_seconds: float | None
    max_findings: int | None
    format_rerun: Callable[[Path], str]
    """Returns the command that runs a scenario file on the same target."""


class Campaign:
    def __init__(
        self,
        target: Target,
        generators: Sequence[TraceGenerator],
        writer: ReportWriter,
        listener: RunListener,
        config: CampaignConfig,
    ) -> None:
        self._target, self._generators, self._config = target, generators, config
        self._writer, self._listener = writer, listener
        self._verdict_counts: Counter[str] = Counter()
        self._request_count = 0
        self._fingerprints: set[str] = set()
        self._undecided_results: list[CaseResult] = []
        """Since the last trace that passed or failed."""
        self._stop_reason: str | None = None

    def run_traces(self) -> None:
        """Until it is cancelled, reaches `max_findings`, or loses the target."""
        config = self._config
        try:
            while not config.cancellation.is_set() and not self._stop_reason:
                self._run_trace(min(self._generators, key=lambda generator: generator.cost))
                if len(self._fingerprints) == config.max_findings:
                    return
        except RunCancelledError:
            return
        except TargetError as error:
            self._stop_reason = f"The server could not be restarted: {error}"

    def build_summary(self, is_interrupted: bool) -> CaseResult:
        """The result for the search as a whole, which passes only if it was not cut short."""
        counts, reason = self._verdict_counts, self._stop_reason
        state_count = len(
            {state for each in self._generators for state in each.corpus.state_counts}
        )
        summary = (
            f"{counts['pass']:,} of {format_count(counts.total(), 'trace')} passed, with "
            f"{format_count(self._request_count, 'request')} in all"
            + f" and {format_count(state_count, 'scheduler state')}" * bool(state_count)
            + "."
        )
        if is_interrupted:
            reason = "It was interrupted."
        is_complete = counts["pass"] and not reason
        return CaseResult(
            verdict="pass" if is_complete else "inconclusive",
            summary=f"{summary} {reason}" if reason else summary,
        )

    def _run_trace(self, generator: TraceGenerator) -> None:
        name = f"fuzz-{self._config.seed}-{len(self._fingerprints) + 1}"
        case = make_trace_case(generator.settings, name, generator.generate_trace())
        result = self._execute_case(case)
        generator.record_result(result)
        self._verdict_counts[result.verdict] += 1
        self._request_count += sum(request.count for request in case.requests)
        if result.verdict in ("pass", *FINDINGS):
            self._undecided_results.clear()
        else:
            self._undecided_results.append(result)
            if len(self._undecided_results) == _MAX_CONSECUTIVE_UNDECIDED:
                self._stop_reason = f"The last traces were {result.verdict}: {result.summary}"
        if result.verdict in FINDINGS and (
            (fingerprint := compute_result_fingerprint(result)) not in self._fingerprints
        ):
            self._fingerprints.add(fingerprint)
            self._shrink_finding(case, self._save_result(case, result))
        else:
            self._discard_case(name)

    def _execute_case(self, case: Case) -> CaseResult:
        config, trace_number = self._config, self._verdict_counts.total() + 1
        context = CaseContext(
            self._writer.directory.get_case_directory(case.scenario),
            lambda text: self._listener.on_activity("fuzz", f"trace {trace_number:,}, {text}"),
            partial(self._save_snapshot, case),
            timeouts=TimeoutPolicy(stall_after_seconds=config.stall_after_seconds),
            cancellation=config.cancellation,
        )
        try:
            prepare_target(self._target, context)
            result = run_with_leak_check(self._target, case, context)
            if result.cause != "kv_leak" or result.evidence:
                return result
            return self._confirm_leak(case, result, context)
        except BaseException:
            # A suspicion that was open when the search ended stays in the report as inconclusive.
            if not self._writer.directory.open_case(case.scenario).has_case:
                self._discard_case(case.scenario)
            raise

    def _confirm_leak(self, case: Case, leak: CaseResult, context: CaseContext) -> CaseResult:
        """A server may allocate blocks once and keep them. A leak grows again, or stalls it."""
        small_cases = [
            make_trace_case(case, case.scenario, trace)
            for trace in list_small_cancellations(case.build_trace())
        ]
        for repetition in [*small_cases, *[case] * _LEAK_REPETITIONS]:
            result = run_with_leak_check(self._target, repetition, context)
            if result.cause in ("kv_leak", "admission_stall"):
                return leak
            if result.verdict != "pass":
                break
        return result

    def _save_snapshot(self, case: Case, result: CaseResult) -> None:
        report = self._save_result(case, result)
        if result.provisional:
            self._listener.on_suspicion(report)

    def _save_result(self, case: Case, result: CaseResult) -> CaseReport:
        directory = self._writer.directory.open_case(case.scenario)
        is_engine = self._target.capabilities.applies_engine_settings
        directory.save_scenario(serialize_scenario(case, include_model=is_engine))
        identity = CaseIdentity(
            id=case.scenario,
            scenario=case.scenario,
            model=case.model.name,
            mode=case.mode,
            tokens=case.tokens,
            rerun=self._config.format_rerun(directory.scenario_path),
        )
        return self._writer.save_result(identity, result)

    def _discard_case(self, case_id: str) -> None:
        if (directory := self._writer.directory.open_case(case_id)).has_case:
            self._writer.delete_cases(case_id)
        directory.delete()

    def _shrink_finding(self, case: Case, report: CaseReport) -> None:
        config, directory = self._config, self._writer.directory
        self._listener.on_case_end(report)
        if script := self._target.build_reproducer(case, report):
            directory.open_case(report.id).save_reproducer(script)
        failing = FailingCase(case, report, report.evidence.requests if report.evidence else ())
        remaining_seconds = max(config.deadline - time.monotonic(), 0)
        limits = TrialLimits(remaining_seconds, config.stall_after_seconds, config.cancellation)
        try:
            shrink_case(
                self._target,
                failing,
                directory,
                limits,
                partial(self._listener.on_activity, report.id),
            )
        finally:
            self._writer.replace_case(report)
        assert report.minimal
        self._listener.on_note(f"{report.id}: {report.minimal.summary}")
