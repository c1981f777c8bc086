import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shrinker.predicate_target import HANG, PASS, PredicateTarget, run_shrinker

from stallscope.harness.errors import RunCancelledError, TargetError
from stallscope.harness.shrinker.search import Bracket
from stallscope.reports.schema.errors import ErrorDetail
from stallscope.reports.schema.report import CaseResult, Check
from stallscope.reports.store.run_directory import RunDirectory
from stallscope.scenarios.cases import Case

CASE = Case(scenario="test", mode="single", tokens=65_537)
TIMEOUT_HANG = HANG.model_copy(update={"by_timeout": True})


@settings(derandomize=True, max_examples=300)
@given(st.integers(1, 2**20), st.integers(0, 2**20), st.none() | st.integers(1, 2**21))
def test_any_threshold_is_found_in_few_trials(boundary, excess, predicted_tokens):
    lengths = []
    bracket = Bracket(failing_tokens=boundary + excess)
    bracket.narrow(lambda tokens: lengths.append(tokens) or tokens >= boundary, predicted_tokens)
    assert (bracket.passing_tokens, bracket.failing_tokens) == (boundary - 1, boundary)
    assert len(lengths) == len(set(lengths)) <= (38 if predicted_tokens else 32)


@pytest.mark.parametrize("mode", ["single", "decode"])
def test_a_predicted_boundary_takes_at_most_eight_trials(tmp_path, mode):
    target = PredicateTarget(lambda case, _: case.tokens >= 29_185, predicted_tokens=29_185)
    minimal = run_shrinker(tmp_path, target, CASE.model_copy(update={"mode": mode}))
    assert (minimal.outcome, minimal.passes_at, minimal.tokens) == ("exact", 29_184, 29_185)
    assert len(minimal.trials) <= 8
    assert (tmp_path / "cases/case/reproduce.py").read_text().startswith("# [29")


def test_only_the_confirmation_uses_the_long_timeout(tmp_path):
    long_lengths = []

    def get_result(case, context):
        if not context.timeouts.is_short:
            long_lengths.append(case.tokens)
        return TIMEOUT_HANG if case.tokens > 5000 else PASS

    minimal = run_shrinker(tmp_path, PredicateTarget(get_result), CASE)
    assert (minimal.outcome, minimal.tokens, long_lengths) == ("exact", 5001, [5001])


@pytest.mark.parametrize(("boundary", "outcome"), [(9000, "exact"), (10**6, "not_reproduced")])
def test_slow_work_is_not_the_boundary_of_a_hang(tmp_path, boundary, outcome):
    def get_result(case, context):
        is_slow = case.tokens >= 2000 and context.timeouts.is_short
        return TIMEOUT_HANG if is_slow or case.tokens >= boundary else PASS

    minimal = run_shrinker(tmp_path, PredicateTarget(get_result), CASE)
    assert (minimal.outcome, minimal.tokens) == (outcome, boundary if outcome == "exact" else None)


@pytest.mark.parametrize(
    ("worst_error", "is_abrupt", "outcome"),
    [(0.5, True, "exact"), (0.03, False, "approximate"), (None, None, "exact")],
)
def test_a_mismatch_boundary_is_exact_only_at_the_first_wrong_position(
    tmp_path, worst_error, is_abrupt, outcome
):
    check = Check(rows=8, worst_error=worst_error, is_abrupt=is_abrupt)
    mismatch = CaseResult(verdict="mismatch", summary="Wrong.", check=check)
    target = PredicateTarget(lambda case, _: mismatch if case.tokens > 4096 else PASS)
    minimal = run_shrinker(tmp_path, target, CASE, mismatch)
    assert (minimal.outcome, minimal.tokens) == (outcome, 4097)
    assert ("passed the tolerance" in minimal.summary) == (outcome == "approximate")


def test_a_trial_counts_by_fingerprint_and_not_by_summary(tmp_path):
    def get_result(case, _):
        code = "IndexError" if case.tokens > 8000 else "KeyError"
        error = ErrorDetail(kind="exception", code=code, message=f"at {case.tokens}")
        summary = "Reworded." if case.tokens % 2 else "The worker raised."
        return CaseResult(verdict="crash", summary=summary, error=error)

    minimal = run_shrinker(tmp_path, PredicateTarget(get_result), CASE, get_result(CASE, None))
    assert (minimal.tokens, minimal.passes_at) == (8001, None)
    assert "fails in another way at 8,000" in minimal.summary


@pytest.mark.parametrize("error_type", [RunCancelledError, KeyboardInterrupt])
def test_an_interrupted_search_saves_its_bracket(tmp_path, error_type):
    def get_result(case, _):
        if case.tokens == 4097:
            raise error_type
        return case.tokens > 5000

    with pytest.raises(error_type):
        run_shrinker(tmp_path, PredicateTarget(get_result), CASE)
    minimal = RunDirectory(tmp_path).open_case("case").load_case().minimal
    assert (minimal.outcome, minimal.passes_at, minimal.tokens) == ("approximate", 1025, 65_537)
    assert "ended early" in minimal.summary


def test_vary_tabulates_the_flags_that_avoid_the_failure(tmp_path):
    class FlagTarget(PredicateTarget):
        def restart(self, context, extra_flags=""):
            if extra_flags == "--invalid":
                raise TargetError("it exited with code 2")
            super().restart(context, extra_flags)

    target = FlagTarget(
        lambda case, _: case.tokens > 100 and target.restart_flags[-1:] != ["--no-cache"],
        can_restart=True,
    )
    minimal = run_shrinker(tmp_path, target, CASE, vary=["--invalid", "default", "--chunk 64"])
    assert [(factor.change, factor.avoids_failure) for factor in minimal.factors][-3:] == [
        ("flags --eager", False),
        ("flags --no-cache", True),
        ("flags --chunk 64", False),
    ]
    assert "did not start with --invalid: it exited with code 2." in minimal.summary
