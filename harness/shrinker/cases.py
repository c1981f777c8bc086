"""Shrinks one failing case, and saves the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stallscope.harness.errors import RunCancelledError
from stallscope.harness.shrinker.base import Shrinker
from stallscope.harness.shrinker.incidents import list_suspects
from stallscope.harness.shrinker.lengths import LengthShrinker
from stallscope.harness.shrinker.traces import TraceShrinker
from stallscope.harness.shrinker.trials import ShrinkAbortedError, TrialLimits, TrialRunner
from stallscope.harness.shrinker.variations import update_engine, vary_server_flags
from stallscope.harness.targets.base import Target
from stallscope.reports.schema.report import CaseReport
from stallscope.reports.schema.requests import RequestSpan
from stallscope.reports.schema.shrinking import Minimal
from stallscope.reports.store.run_directory import RunDirectory
from stallscope.scenarios.cases import Case
from stallscope.scenarios.serializer import serialize_scenario

_MAX_CLEAN_KV_FRACTION = 0.01


@dataclass(frozen=True)
class FailingCase:
    case: Case
    report: CaseReport
    spans: Sequence[RequestSpan] = ()
    """The state of its requests at the failure, by their index in `case.build_trace()`."""


def shrink_case(
    target: Target,
    failing: FailingCase,
    run_directory: RunDirectory,
    limits: TrialLimits,
    report_activity: Callable[[str], None],
    flag_variations: Sequence[str] = (),
) -> None:
    """Sets `failing.report.minimal` and writes the case's files, also if it is interrupted."""
    directory = run_directory.open_case(failing.report.id)
    directory.reset_trials()
    runner = TrialRunner(target, failing.report, directory, limits, report_activity)
    shrinker = _create_shrinker(failing, runner)
    stop_reason: str | None = "it was interrupted"
    try:
        shrinker.run_search()
        stop_reason = None
    except ShrinkAbortedError as error:
        stop_reason = str(error)
    except RunCancelledError:
        stop_reason = "the budget ran out" if runner.is_over_budget else "it was cancelled"
        raise
    finally:
        minimal, minimal_case = shrinker.build_result()
        if stop_reason:
            minimal.summary += f" Shrinking ended early: {stop_reason.rstrip('.')}."
        if minimal_case:
            _qualify_for_held_blocks(minimal, runner)
            if minimal.outcome == "flaky":
                minimal_case = minimal_case.model_copy(update={"repeats": failing.case.repeats})
            scenario = serialize_scenario(
                minimal_case, include_model=target.capabilities.applies_engine_settings
            )
            minimal.scenario = directory.save_minimal_scenario(scenario)
            if script := target.build_reproducer(minimal_case, runner.last_failure):
                directory.save_reproducer(script)
        minimal.trials = list(runner.trials)
        failing.report.minimal = minimal
        directory.save_case(failing.report)
    if minimal_case and flag_variations:
        try:
            vary_server_flags(runner, minimal_case, minimal, flag_variations)
        finally:
            minimal.trials = list(runner.trials)
            directory.save_case(failing.report)


def _qualify_for_held_blocks(minimal: Minimal, runner: TrialRunner) -> None:
    """A stall in a pool that earlier requests have leaked may not occur on a fresh server."""
    usage = runner.last_failure_kv_usage or 0
    if runner.last_failure.cause == "admission_stall" and usage > _MAX_CLEAN_KV_FRACTION:
        minimal.outcome = "approximate" if minimal.outcome == "exact" else minimal.outcome
        minimal.summary += (
            f" The idle server already held {usage:.0%} of its KV pool, so a fresh one may pass."
        )


def _create_shrinker(failing: FailingCase, runner: TrialRunner) -> Shrinker:
    case = failing.case
    if failing.report.verdict == "rejected" and runner.target.capabilities.applies_engine_settings:
        case = update_engine(case, admit_only=True)
    if case.mode != "trace" and case.concurrency == 1:
        return LengthShrinker(case, runner)
    return TraceShrinker(case, runner, list_suspects(failing.spans, len(case.build_trace())))
