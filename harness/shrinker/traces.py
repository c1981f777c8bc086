"""Shrinks a trace: reproduce, reduce, then confirm from a clean state."""

from collections import defaultdict
from collections.abc import Sequence

from stallscope.harness.shrinker import trace_edits
from stallscope.harness.shrinker.base import (
    FAILURE_RATE_ATTEMPTS,
    Shrinker,
    format_count,
    is_gradual_mismatch,
)
from stallscope.harness.shrinker.leaks import list_small_cancellations
from stallscope.harness.shrinker.search import Bracket
from stallscope.harness.shrinker.trace_reducer import TraceReducer
from stallscope.harness.shrinker.trials import TrialRunner
from stallscope.reports.schema.shrinking import Minimal
from stallscope.scenarios.cases import Case, make_trace_case
from stallscope.scenarios.traces import Trace, TraceRequest, get_longest_prompt

_CONFIRMATION_COUNT = 3
_MAX_ATTEMPTS_PER_CANDIDATE = 6
_MAX_DESCRIBED_ENTRIES = 4


class TraceShrinker(Shrinker):
    def __init__(
        self, case: Case, runner: TrialRunner, suspects: Sequence[Sequence[int]] = ()
    ) -> None:
        """`suspects` are sets of request indices to try alone, before the whole trace."""
        super().__init__(case, runner)
        self._original = case.build_trace()
        self._suspects = suspects
        self._reducer = self._create_reducer()
        self._attempts_per_candidate = 1
        self._results: defaultdict[Trace, list[bool]] = defaultdict(list)
        self._confirmations: list[bool] = []
        self._bracket: Bracket | None = None
        self._predicted_tokens: int | None = None

    def run_search(self) -> None:
        runner = self._runner
        if not self._reproduce():
            return
        if len(self._reducer.trace) > 1:
            self._reducer.cap_lengths()
        self._reducer.reduce_structure()
        unreduced_values = self._reducer.trace
        self._reduce_values()
        if self._confirm():
            return
        if self._attempts_per_candidate == 1 and self._confirm_earlier_trace(unreduced_values):
            return
        if not any(self._confirmations) and self._remove_shortcut():
            self._reducer, self._bracket, self._confirmations = self._create_reducer(), None, []
            self._results.clear()
            self.run_search()
            return
        runner.restarts_before_each_trial = False
        while len(self._confirmations) < FAILURE_RATE_ATTEMPTS:
            self._confirmations.append(self._run_trial(self._reducer.trace))

    def _create_reducer(self) -> TraceReducer:
        limits = self._runner.target.read_limits(self._case)
        return TraceReducer(self._original, self._fails, limits.max_request_tokens)

    def _reproduce(self) -> bool:
        is_leak = self._runner.last_failure.cause == "kv_leak"
        if is_leak and any(map(self._reducer.try_trace, list_small_cancellations(self._original))):
            return True
        for indices in self._suspects:
            candidate = trace_edits.keep_requests(self._original, indices)
            if candidate != self._original and self._reducer.try_trace(candidate):
                return True
        for attempt_count in range(1, self._max_attempts + 1):
            if self._run_trial(self._original):
                if attempt_count > 1 or not self._run_trial(self._original):
                    self._attempts_per_candidate = min(
                        2 * attempt_count + 1, _MAX_ATTEMPTS_PER_CANDIDATE
                    )
                return True
        return False

    def _reduce_values(self) -> None:
        reducer = self._reducer
        while len(reducer.trace) > 1 or reducer.trace[0].cancel_after_seconds is not None:
            reducer.reduce_values()
            request_count = len(reducer.trace)
            reducer.reduce_structure()
            if len(reducer.trace) == request_count:
                return
        # One request that does not depend on timing has an exact boundary.
        reducer.reduce_values("output_tokens", "cancel_after_output_tokens")
        self._bracket = Bracket(reducer.trace[0].tokens)
        self._bracket.narrow(
            lambda tokens: reducer.try_trace(
                trace_edits.update_requests(reducer.trace, [0], tokens=tokens)
            ),
            self._predicted_tokens,
        )

    def _confirm(self) -> bool:
        """Whether the trace fails every time: first from a clean state, with the long timeout."""
        trace = self._reducer.trace
        self._confirmations = []
        self._confirmations.append(self._run_trial(trace, is_confirmation=True))
        while all(self._confirmations) and len(self._confirmations) < _CONFIRMATION_COUNT:
            self._confirmations.append(self._run_trial(trace))
        return all(self._confirmations)

    def _confirm_earlier_trace(self, unreduced_values: Trace) -> bool:
        """The last reductions can leave a race with no margin, so they are undone in turn."""
        reducer = self._reducer
        smallest, confirmations = reducer.trace, self._confirmations
        self._bracket = None
        for trace in dict.fromkeys((unreduced_values, reducer.longer_trace)):
            reducer.trace = trace
            if trace != smallest and any(self._results[trace]) and self._confirm():
                return True
        reducer.trace, self._confirmations = smallest, confirmations
        return False

    def _remove_shortcut(self) -> bool:
        """Turns off what may have misled the search. Returns False if nothing could have."""
        runner = self._runner
        if runner.last_failure.by_timeout and runner.uses_short_timeout:
            runner.uses_short_timeout = False
            return True
        is_reliable = self._attempts_per_candidate == 1
        can_restart = runner.target.capabilities.can_restart
        if is_reliable and can_restart and not runner.restarts_before_each_trial:
            runner.restarts_before_each_trial = True
            return True
        return False

    def _fails(self, trace: Trace) -> bool:
        return any(self._run_trial(trace) for _ in range(self._attempts_per_candidate))

    def _run_trial(self, trace: Trace, is_confirmation: bool = False) -> bool:
        trial = self._runner.run_trial(
            self._get_case(trace),
            is_confirmation=is_confirmation,
            needs_clean_state=is_confirmation,
        )
        self._results[trace].append(trial.same_failure)
        if trial.same_failure:
            self._predicted_tokens = self._runner.target.predict_boundary()
        return trial.same_failure

    def _get_case(self, trace: Trace) -> Case:
        return make_trace_case(self._case, self._case.scenario, trace)

    def build_result(self) -> tuple[Minimal, Case | None]:
        trace, confirmations = self._reducer.trace, self._confirmations
        original_size = format_count(len(self._original), "request")
        if not any(self._results[trace]):
            attempts = format_count(len(self._results[self._original]), "attempt")
            summary = f"It did not reproduce in {attempts} with its {original_size}."
            return Minimal(outcome="not_reproduced", summary=summary), None
        entries = trace_edits.collapse_copies(trace)
        description, size = _describe_trace(entries), original_size
        if len(trace) < len(self._original):
            size = f"{len(trace):,} of its {original_size}"
        minimal = Minimal(
            outcome="approximate",
            summary=f"It fails with {size}{description}.",
            requests=[entry.model_dump(mode="json", exclude_defaults=True) for entry in entries],
        )
        if not all(confirmations):
            # A trace that failed only during the search still has a rate above zero.
            attempts_made = confirmations if any(confirmations) else self._results[trace]
            minimal.outcome, minimal.failure_rate = "flaky", sum(attempts_made) / len(attempts_made)
            minimal.summary += (
                f" It is flaky: {sum(attempts_made)} of {len(attempts_made)} attempts failed."
            )
        elif len(confirmations) < _CONFIRMATION_COUNT:
            minimal.summary += " It was not confirmed."
        else:
            self._describe_confirmed_trace(minimal)
        return minimal, self._get_case(entries)

    def _describe_confirmed_trace(self, minimal: Minimal) -> None:
        minimal.outcome, capabilities = "exact", self._runner.target.capabilities
        if self._bracket and self._bracket.passing_tokens:
            if is_gradual_mismatch(self._runner.last_failure):
                minimal.outcome = "approximate"
                minimal.summary += " That length is where the error passed the tolerance."
            else:
                minimal.summary += " That is the shortest such prompt."
            minimal.tokens = get_longest_prompt(self._reducer.trace)
        if capabilities.can_restart:
            minimal.summary += " It was confirmed on a restarted server."
        elif capabilities.keeps_state:
            minimal.summary += " It was confirmed without a restart, which needs --serve."


def _describe_trace(entries: Trace) -> str:
    if len(entries) > _MAX_DESCRIBED_ENTRIES:
        return ""
    return ": " + "; ".join(map(_describe_entry, entries))


def _describe_entry(entry: TraceRequest) -> str:
    parts = [f"{entry.count:,} of " * (entry.count > 1) + format_count(entry.tokens, "token")]
    if entry.output_tokens:
        parts.append(f"{entry.output_tokens:,} of output")
    if entry.prefix:
        parts.append(f"sharing {entry.prefix.tokens:,} with request {entry.prefix.request}")
    if entry.cancel_after_seconds is not None:
        parts.append(f"cancelled after {entry.cancel_after_seconds:g} s")
    if entry.cancel_after_output_tokens:
        parts.append(f"cancelled at output token {entry.cancel_after_output_tokens:,}")
    return ", ".join(parts)
