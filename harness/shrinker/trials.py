"""Runs the trials of one failing case within a time budget, and records them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from threading import Event

from stallscope.harness.errors import TargetError
from stallscope.harness.shrinker.leaks import run_with_leak_check
from stallscope.harness.shrinker.matching import FailureMatcher
from stallscope.harness.targets.base import CaseContext, Target
from stallscope.harness.watchdog.samples import TimeoutPolicy
from stallscope.reports.schema.report import CaseResult
from stallscope.reports.schema.shrinking import Trial
from stallscope.reports.store.case_directory import CaseDirectory
from stallscope.scenarios.cases import Case

UNDECIDED_VERDICTS = ("over_budget", "inconclusive", "skipped")
MAX_LEAKED_KV_FRACTION = 0.25
"""With more of its pool held while it is idle, a server is restarted if it can be."""


class ShrinkAbortedError(Exception):
    """The search cannot continue, for the reason in the message."""


@dataclass(frozen=True)
class TrialLimits:
    budget_seconds: float
    """No trial starts after it. It never ends a trial during a stall."""
    stall_after_seconds: float | None
    cancellation: Event


def prepare_target(target: Target, context: CaseContext, needs_clean_state: bool = False) -> None:
    """Removes the state that earlier cases left. Raises `TargetError` if a restart fails."""
    if not target.capabilities.keeps_state:
        return
    target.reset_state(context)
    if target.capabilities.can_restart and (
        needs_clean_state or (target.read_idle_kv_usage() or 0) > MAX_LEAKED_KV_FRACTION
    ):
        target.restart(context)


class TrialRunner:
    def __init__(
        self,
        target: Target,
        failure: CaseResult,
        directory: CaseDirectory,
        limits: TrialLimits,
        report_activity: Callable[[str], None],
    ) -> None:
        self.target = target
        self.trials: list[Trial] = []
        self.last_failure = failure
        """The latest result with the fingerprint of the case."""
        self.last_failure_kv_usage: float | None = None
        """The fraction of its KV pool that the idle target held before that trial."""
        self.uses_short_timeout = True
        self.restarts_before_each_trial = False
        self._matcher = FailureMatcher(failure)
        self._directory = directory
        self._limits = limits
        self._deadline = time.monotonic() + limits.budget_seconds
        self._report_activity = report_activity

    @property
    def is_over_budget(self) -> bool:
        return time.monotonic() >= self._deadline

    def run_trial(
        self,
        case: Case,
        change: str = "",
        *,
        is_confirmation: bool = False,
        needs_clean_state: bool = False,
    ) -> Trial:
        """`is_confirmation` selects the long timeout. `change` names a varied setting.

        Raises `ShrinkAbortedError` when the budget has ended, or if a trial with no `change` is
        undecided.
        """
        if (remaining_seconds := self._deadline - time.monotonic()) <= 0:
            raise ShrinkAbortedError("the budget ran out")
        try:
            prepare_target(
                self.target,
                self._create_context("resetting the server"),
                needs_clean_state or self.restarts_before_each_trial,
            )
        except TargetError as error:
            raise ShrinkAbortedError(f"the server could not be restarted: {error}") from None
        case = case.model_copy(
            update={"budget_seconds": min(case.budget_seconds, remaining_seconds)}
        )
        return self._execute_trial(case, change, self.uses_short_timeout and not is_confirmation)

    def run_flag_trial(self, case: Case, change: str) -> Trial:
        """For a server that was restarted with other flags. The budget does not apply."""
        self.target.reset_state(self._create_context("resetting the server"))
        return self._execute_trial(case, change, is_short=False)

    def restart_target(self, extra_flags: str = "") -> None:
        """Raises `TargetError` if the server does not start."""
        activity = f"restarting the server {extra_flags}".rstrip()
        self.target.restart(self._create_context(activity), extra_flags)

    def _execute_trial(self, case: Case, change: str, is_short: bool) -> Trial:
        number = len(self.trials) + 1
        request_count = sum(request.count for request in case.requests) or None
        has_many_requests = request_count and request_count > 1
        size = f"{request_count:,} requests" if has_many_requests else f"{case.tokens:,} tokens"
        context = self._create_context(
            f"trial {number}, {size} {change}".rstrip(), f"{number:03}-{case.tokens}", is_short
        )
        kv_usage = None
        if self.last_failure.cause == "kv_leak":
            result = run_with_leak_check(self.target, case, context)
        else:
            kv_usage = self.target.read_idle_kv_usage()
            result = self.target.run_case(case, context)
        trial = Trial(
            tokens=case.tokens,
            request_count=request_count,
            change=change,
            verdict=result.verdict,
            cause=result.cause,
            same_failure=self._matcher.match_result(result),
            seconds=result.seconds,
        )
        self.trials.append(trial)
        if not change and trial.same_failure:
            self.last_failure, self.last_failure_kv_usage = result, kv_usage
        if not change and result.verdict in UNDECIDED_VERDICTS:
            raise ShrinkAbortedError(f"trial {number} was {result.verdict}: {result.summary}")
        return trial

    def _create_context(
        self, activity: str, name: str = "restart", is_short: bool = False
    ) -> CaseContext:
        return CaseContext(
            self._directory.get_trial_directory(name),
            lambda _: self._report_activity(f"shrinking, {activity}"),
            collects_evidence=self._matcher.needs_evidence,
            timeouts=TimeoutPolicy(
                stall_after_seconds=self._limits.stall_after_seconds, is_short=is_short
            ),
            cancellation=self._limits.cancellation,
            compares_output=self.last_failure.verdict == "mismatch",
        )
