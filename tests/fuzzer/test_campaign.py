from threading import Event

import pytest
from shrinker.predicate_target import HANG, PASS, PredicateTarget

from stallscope.harness.errors import RunCancelledError
from stallscope.harness.fuzzer import api
from stallscope.harness.runner import replay
from stallscope.harness.runner.listener import RunListener
from stallscope.harness.shrinker import leaks
from stallscope.reports.schema.report import CaseResult


@pytest.fixture
def run_fuzzer(tmp_path, monkeypatch):
    """Returns a function that fuzzes `target` until it has run `trial_count` cases."""

    def run(target, trial_count=200, **options):
        cancellation, get_result = Event(), target.get_result

        def count_and_get_result(case, context):
            if len(target.cases_since_restart) >= trial_count:
                cancellation.set()
                raise RunCancelledError
            return get_result(case, context)

        target.get_result = count_and_get_result
        monkeypatch.setattr(api, "open_target", lambda *_: target)
        return api.fuzz(url="unused", out=tmp_path, cancellation=cancellation, **options).report

    return run


def test_each_fingerprint_is_one_case(run_fuzzer, tmp_path):
    livelock = HANG.model_copy(update={"cause": "livelock"})

    def get_result(case, _):
        return livelock if any(each.prefix for each in case.requests) else case.tokens > 8000

    report = run_fuzzer(PredicateTarget(get_result))
    minimal = {case.cause: case.minimal.requests for case in report.findings}
    assert [case.id for case in report.findings] == ["fuzz-0-1", "fuzz-0-2"]
    assert minimal["admission_stall"] == [{"tokens": 8001}]
    assert len(minimal["livelock"]) == 2
    assert sorted(path.name for path in (tmp_path / "cases").iterdir()) == [
        "fuzz-0",
        "fuzz-0-1",
        "fuzz-0-2",
    ]
    assert (report.exit_code, report.state) == (1, "interrupted")


def test_the_notice_comes_before_the_first_request(run_fuzzer):
    events = []
    listener = RunListener()
    listener.on_note = events.append
    run_fuzzer(PredicateTarget(lambda *_: events.append("request")), 3, listener=listener)
    assert "will load the server" in events[0]
    assert events[1] == "request"


@pytest.mark.parametrize(("max_usage", "causes"), [(1, ["kv_leak"]), (0.001, [])])
def test_usage_that_keeps_rising_is_a_leak(run_fuzzer, tmp_path, monkeypatch, max_usage, causes):
    def get_result(case, _):
        if any(request.cancel_after_seconds is not None for request in case.requests):
            target.kv_usage = min(target.kv_usage + 0.001, max_usage)

    monkeypatch.setattr(leaks, "DRAIN_SECONDS", 0)
    target = PredicateTarget(get_result)
    target.kv_usage = 0
    findings = run_fuzzer(target, max_findings=1).findings
    assert [case.cause for case in findings] == causes
    # The timeline of a leaking trace shows a pass.
    monkeypatch.setattr(replay, "replay_timeline", lambda _: PASS)
    for case in findings:
        (tmp_path / "cases" / case.id / "timeline.jsonl").touch()
    assert not replay.report(tmp_path).changed_cases
    assert all(
        case.minimal.requests == [{"tokens": 1, "cancel_after_seconds": 0}] for case in findings
    )


@pytest.mark.parametrize("leaks_in_decode", [True, False])
def test_a_leak_that_exhausts_the_pool_is_reported_as_the_leak(
    run_fuzzer, monkeypatch, leaks_in_decode
):
    def get_result(case, _):
        if target.kv_usage > 0.5 and case.tokens > 4000:
            return HANG
        if any(each.cancel_after_seconds and each.tokens > 4000 for each in case.requests):
            target.kv_usage += 0.6
        elif leaks_in_decode and target.kv_usage and case.requests[0].cancel_after_output_tokens:
            target.kv_usage += 0.001
        return PASS

    monkeypatch.setattr(leaks, "DRAIN_SECONDS", 0)
    target = PredicateTarget(get_result)
    target.kv_usage = 0
    [finding] = run_fuzzer(target, max_findings=1).findings
    assert finding.cause == "kv_leak"
    assert finding.minimal.outcome == ("exact" if leaks_in_decode else "not_reproduced")


def test_a_lost_server_ends_the_search_undecided(run_fuzzer):
    skipped = CaseResult(verdict="skipped", summary="The server did not recover.")
    report = run_fuzzer(PredicateTarget(lambda *_: skipped))
    assert (report.exit_code, report.state) == (3, "finished")
    assert "did not recover" in report.cases[0].summary


def test_a_suspicion_that_is_open_at_the_end_stays_in_the_report(run_fuzzer):
    def get_result(_, context):
        context.save_result(CaseResult(verdict="inconclusive", provisional=True, summary="Slow."))
        if len(target.cases_since_restart) == 3:
            raise RunCancelledError

    target = PredicateTarget(get_result)
    report = run_fuzzer(target)
    assert [(case.id, case.verdict) for case in report.undecided] == [("fuzz-0-1", "inconclusive")]
    assert report.exit_code == 3
