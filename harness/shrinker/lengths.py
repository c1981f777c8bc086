"""Shrinks a case of one length: reproduce, bracket, confirm, then vary its settings."""

from collections import defaultdict

from stallscope.harness.check import find_limits_at
from stallscope.harness.shrinker.base import (
    CONFIRMATION_COUNT,
    FAILURE_RATE_ATTEMPTS,
    Shrinker,
    format_count,
    is_gradual_mismatch,
)
from stallscope.harness.shrinker.search import Bracket
from stallscope.harness.shrinker.trials import UNDECIDED_VERDICTS, TrialRunner
from stallscope.harness.shrinker.variations import generate_variations
from stallscope.reports.schema.report import CaseResult
from stallscope.reports.schema.shrinking import Factor, Minimal, Trial
from stallscope.scenarios.cases import Case

_ROUND_LENGTH = 128


class _FlakyLengthError(Exception):
    """The length `tokens` both failed and passed."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens


class LengthShrinker(Shrinker):
    def __init__(self, case: Case, runner: TrialRunner) -> None:
        super().__init__(case, runner)
        self._bracket = Bracket(failing_tokens=case.tokens)
        self._trials: defaultdict[int, list[Trial]] = defaultdict(list)
        self._failures: dict[int, CaseResult] = {}
        self._factors: list[Factor] = []
        self._is_confirmed = False

    def run_search(self) -> None:
        try:
            if any(self._fails_at(self._case.tokens) for _ in range(self._max_attempts)):
                self._find_boundary()
        except _FlakyLengthError as error:
            while len(self._trials[error.tokens]) < FAILURE_RATE_ATTEMPTS:
                self._fails_at(error.tokens)

    def _find_boundary(self) -> None:
        runner, bracket, longest = self._runner, self._bracket, self._case.tokens
        predicted_tokens = runner.target.predict_boundary()
        attempt_count = 2 * CONFIRMATION_COUNT if self._is_repeated else CONFIRMATION_COUNT
        self._require_consistent(longest, 1 if predicted_tokens else attempt_count)
        bracket.narrow(self._fails_at, predicted_tokens)

        by_timeout = self._failures[bracket.failing_tokens].by_timeout
        if not self._fails_at(bracket.failing_tokens, is_confirmation=True) and by_timeout:
            self._restart_with_long_timeout()
            return
        for tokens in filter(None, (bracket.passing_tokens, bracket.failing_tokens)):
            self._require_consistent(tokens, CONFIRMATION_COUNT)
        self._is_confirmed = True

        self._check_monotonicity(1 if bracket.failing_tokens == predicted_tokens else 2)
        minimal_case = self._get_case(bracket.failing_tokens)
        for change, case in generate_variations(minimal_case, runner.target.capabilities):
            if (verdict := runner.run_trial(case, change).verdict) not in UNDECIDED_VERDICTS:
                self._factors.append(Factor(change=change, avoids_failure=verdict == "pass"))

    def _restart_with_long_timeout(self) -> None:
        """The short timeout took slow work for the hang, so its failures are discarded."""
        if not self._runner.uses_short_timeout:
            raise _FlakyLengthError(self._bracket.failing_tokens)
        self._runner.uses_short_timeout = False
        slow_tokens = self._bracket.failing_tokens
        for trials in self._trials.values():
            trials[:] = [trial for trial in trials if not trial.same_failure]
        self._bracket = Bracket(self._case.tokens, passing_tokens=slow_tokens)
        if slow_tokens < self._case.tokens and self._fails_at(self._case.tokens):
            self._find_boundary()

    def _require_consistent(self, tokens: int, trial_count: int) -> None:
        while len(self._trials[tokens]) < trial_count:
            self._fails_at(tokens)
        if len({trial.same_failure for trial in self._trials[tokens]}) > 1:
            raise _FlakyLengthError(tokens)

    def _check_monotonicity(self, max_trial_count: int) -> None:
        shortest, longest = self._bracket.failing_tokens, self._case.tokens
        next_round = -(-shortest // _ROUND_LENGTH) * _ROUND_LENGTH
        middle_round = (shortest + longest) // 2 // _ROUND_LENGTH * _ROUND_LENGTH
        for tokens in (next_round, middle_round)[:max_trial_count]:
            if shortest < tokens < longest and not self._trials[tokens]:
                self._fails_at(tokens)

    def _get_case(self, tokens: int) -> Case:
        return self._case.model_copy(update={"tokens": tokens})

    def _fails_at(self, tokens: int, is_confirmation: bool = False) -> bool:
        trial = self._runner.run_trial(self._get_case(tokens), is_confirmation=is_confirmation)
        self._trials[tokens].append(trial)
        if trial.same_failure:
            self._failures[tokens] = self._runner.last_failure
        return trial.same_failure

    def build_result(self) -> tuple[Minimal, Case | None]:
        trials = [trial for trials in self._trials.values() for trial in trials]
        failing = {trial.tokens for trial in trials if trial.same_failure}
        passing = {trial.tokens for trial in trials if trial.verdict == "pass"}
        if not failing:
            attempts = format_count(len(self._trials[self._case.tokens]), "attempt")
            summary = f"It did not reproduce in {attempts} at {self._case.tokens:,} tokens."
            return Minimal(outcome="not_reproduced", summary=summary), None
        if failing & passing:
            tokens = min(failing & passing)
            return self._describe_flaky_length(tokens), self._get_case(tokens)
        return self._describe_boundary(passing), self._get_case(self._bracket.failing_tokens)

    def _describe_flaky_length(self, tokens: int) -> Minimal:
        trials = self._trials[tokens]
        failure_count = sum(trial.same_failure for trial in trials)
        return Minimal(
            outcome="flaky",
            summary=f"It is flaky: {failure_count} of {len(trials)} attempts at {tokens:,} tokens "
            "failed, so it has no boundary.",
            tokens=tokens,
            failure_rate=failure_count / len(trials),
        )

    def _describe_boundary(self, passing: set[int]) -> Minimal:
        bracket = self._bracket
        low, high = bracket.passing_tokens, bracket.failing_tokens
        if not low:
            summary = f"It fails at {format_count(high, 'token')}."
        elif bracket.is_exact:
            below = "passes" if low in passing else "fails in another way"
            summary = f"It {below} at {format_count(low, 'token')} and fails at {high:,}."
        else:
            summary = f"It starts between {low:,} and {high:,} tokens."
        failure = self._failures[high]
        is_gradual = bool(low) and is_gradual_mismatch(failure)
        if is_gradual:
            summary += (
                " That is where the error passed the tolerance; the first wrong position may be "
                "earlier."
            )
        is_unconfirmed = failure.by_timeout and not self._is_confirmed
        if is_unconfirmed:
            summary += " It was not confirmed with the long timeout."
        if longer := sorted(tokens for tokens in passing if tokens > high):
            summary += f" It is not monotonic in length: {longer[0]:,} passes."
        if changes := [factor.change for factor in self._factors if factor.avoids_failure]:
            summary += f" At {high:,} it is avoided by {', or by '.join(changes)}."
        is_exact = bracket.is_exact and not is_gradual and not is_unconfirmed
        knows_geometry = self._runner.target.capabilities.applies_engine_settings
        return Minimal(
            outcome="exact" if is_exact else "approximate",
            summary=summary,
            tokens=high,
            passes_at=low if low in passing else None,
            monotonic=not longer,
            sits_on=[
                limit.description
                for limit in (find_limits_at(self._case, high) if is_exact else ())
                if knows_geometry or limit.kind in ("tile", "block")
            ],
            factors=self._factors,
        )
