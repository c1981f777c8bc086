import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shrinker.predicate_target import HANG, PASS, PredicateTarget, run_shrinker

from stallscope.harness.shrinker import incidents, leaks, trace_edits
from stallscope.harness.targets.base import CaseContext, TargetLimits
from stallscope.reports.schema.requests import RequestSpan
from stallscope.scenarios.cases import Case, make_trace_case
from stallscope.scenarios.loader import load_scenario
from stallscope.scenarios.schema import Settings
from stallscope.scenarios.traces import expand_counts, resolve_token_segments


def build_case(requests):
    return make_trace_case(Settings(), "test", requests)


def build_random_requests(seed, count):
    rng, requests = random.Random(seed), []
    for index in range(count):
        request = {"tokens": rng.randint(1, 900), "start_seconds": rng.choice([0, 0.25, 1.5])}
        request["output_tokens"] = rng.choice([0, 9])
        if index and rng.random() < 0.5:
            source = rng.randrange(index)
            tokens = rng.randint(1, min(request["tokens"], requests[source]["tokens"]))
            request["prefix"] = {"request": source, "tokens": tokens}
        if index and rng.random() < 0.3:
            request["start_after"] = rng.randrange(index)
        if request["output_tokens"] and rng.random() < 0.3:
            request["cancel_after_output_tokens"] = 4
        requests.append(request)
    return requests


def count_shared_tokens(first_segments, second_segments):
    pairs = itertools.product(first_segments, second_segments)
    return max((min(a.stop, b.stop) for a, b in pairs if a.stream == b.stream), default=0)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(0, 10**6), st.sets(st.integers(0, 7), min_size=1))
def test_removal_leaves_a_valid_trace_that_shares_no_new_tokens(seed, indices):
    trace = build_case(build_random_requests(seed, 8)).requests
    kept = build_case(trace_edits.keep_requests(trace, indices)).requests
    before, after = resolve_token_segments(trace), resolve_token_segments(kept)
    for (new_a, old_a), (new_b, old_b) in itertools.combinations(enumerate(sorted(indices)), 2):
        shared_before = count_shared_tokens(before[old_a], before[old_b])
        shared_after = count_shared_tokens(after[new_a], after[new_b])
        assert shared_after <= shared_before
        assert bool(shared_after) == bool(shared_before)
    shortened = trace_edits.update_requests(trace, indices, tokens=1, output_tokens=1)
    build_case(request.model_dump() for request in shortened)
    assert expand_counts(trace_edits.collapse_copies(trace)) == trace


def test_a_trace_shrinks_to_the_requests_that_interact(tmp_path):
    def fails(case, _):
        is_long = [request.tokens > 3000 for request in case.requests]
        cancelled = [request.cancel_after_seconds is not None for request in case.requests]
        return any(
            is_long[a] and cancelled[b] for a, b in itertools.permutations(range(len(is_long)), 2)
        )

    requests = build_random_requests(1, 60)
    requests += [{"tokens": 20_000, "start_after": 7}, {"tokens": 700, "cancel_after_seconds": 3}]
    minimal = run_shrinker(tmp_path, PredicateTarget(fails), build_case(requests))
    assert minimal.outcome == "exact"
    assert minimal.requests == [{"tokens": 4096}, {"tokens": 1, "cancel_after_seconds": 0}]
    saved = load_scenario(str(tmp_path / minimal.scenario)).on_gpu
    assert saved.requests == build_case(minimal.requests).requests
    assert (tmp_path / "cases/case/reproduce.py").read_text() == "# [4096, 1]\n"


def test_long_prompts_are_shortened_before_requests_are_removed(tmp_path):
    target = PredicateTarget(lambda case, _: sum(each.tokens > 3000 for each in case.requests) > 1)
    minimal = run_shrinker(tmp_path, target, build_case([{"tokens": 200_000, "count": 5}]))
    assert minimal.requests == [{"tokens": 4096, "count": 2}]
    assert all(trial.same_failure for trial in minimal.trials if trial.tokens > 4096)


def test_requests_are_merged_where_their_total_matters(tmp_path):
    target = PredicateTarget(
        lambda case, _: sum(request.tokens for request in case.requests) > 7000,
        limits=TargetLimits(max_request_tokens=4097),
    )
    minimal = run_shrinker(tmp_path, target, build_case([{"tokens": 1024, "count": 8}]))
    assert sum(request.get("count", 1) for request in minimal.requests) == 2


def test_a_request_that_only_delays_another_is_removed(tmp_path):
    target = PredicateTarget(
        lambda case, _: any(request.prefix and request.start_after for request in case.requests)
    )
    resumed = {"tokens": 9, "prefix": {"request": 0, "tokens": 8}, "start_after": 1}
    minimal = run_shrinker(tmp_path, target, build_case([{"tokens": 8}, {"tokens": 8}, resumed]))
    assert [request.get("start_after") for request in minimal.requests] == [None, 0]


def test_concurrency_shrinks_as_a_trace(tmp_path):
    case = Case(scenario="test", mode="single", tokens=4096, concurrency=32)
    minimal = run_shrinker(tmp_path, PredicateTarget(lambda case, _: len(case.requests) > 8), case)
    assert minimal.requests == [{"tokens": 1, "count": 9}]


def test_a_flaky_trace_gets_its_rate(tmp_path):
    failures = itertools.cycle([False, True])
    target = PredicateTarget(lambda case, _: len(case.requests) > 1 and next(failures))
    minimal = run_shrinker(tmp_path, target, build_case(build_random_requests(2, 9)))
    assert (minimal.outcome, minimal.failure_rate) == ("flaky", 0.5)
    assert minimal.requests == [{"tokens": 1, "count": 2}]


def test_a_request_that_makes_a_race_reliable_is_kept(tmp_path):
    wins_race = itertools.cycle([True, False])
    target = PredicateTarget(
        lambda case, _: len(case.requests) > 2 or (len(case.requests) == 2 and next(wins_race))
    )
    minimal = run_shrinker(tmp_path, target, build_case([{"tokens": 64, "count": 3}]))
    assert (minimal.outcome, minimal.requests) == ("exact", [{"tokens": 64, "count": 3}])


def test_state_left_by_earlier_trials_does_not_reach_the_result(tmp_path):
    def fails(case, _):
        lengths = [
            request.tokens for each in target.cases_since_restart for request in each.requests
        ]
        return max(lengths) >= 1024 and any(request.output_tokens for request in case.requests)

    target = PredicateTarget(fails, can_restart=True)
    case = build_case([{"tokens": 2000}, {"tokens": 9}, {"tokens": 50, "output_tokens": 8}])
    minimal = run_shrinker(tmp_path, target, case)
    assert minimal.requests == [{"tokens": 1024}, {"tokens": 1, "output_tokens": 1}]
    assert (minimal.outcome, "restarted server" in minimal.summary) == ("exact", True)


def test_a_trace_that_was_only_slow_is_not_reproduced(tmp_path):
    timeout_hang = HANG.model_copy(update={"by_timeout": True})
    target = PredicateTarget(lambda _, context: timeout_hang if context.timeouts.is_short else PASS)
    minimal = run_shrinker(tmp_path, target, build_case([{"tokens": 64, "count": 3}]))
    assert (minimal.outcome, minimal.requests) == ("not_reproduced", None)


def build_spans(count):
    return [
        RequestSpan(
            index=1000 + index,
            prompt_tokens=100 + index,
            output_tokens=4,
            state="finished",
            start_seconds=60.0 * (index - count),
        )
        for index in range(count)
    ]


def shrink_incident(tmp_path, target, spans):
    spans = incidents.select_replayed_spans(spans)
    case = build_case(incidents.build_incident_trace(spans))
    return run_shrinker(tmp_path, target, case, spans=spans)


def test_an_incident_shrinks_to_its_stuck_request_without_replaying_the_rest(tmp_path):
    spans = build_spans(300)
    spans[280] = spans[280].model_copy(
        update={"prompt_tokens": 40_000, "state": "waiting", "stuck": True}
    )
    target = PredicateTarget(lambda case, _: case.tokens >= 29_185, predicted_tokens=29_185)
    minimal = shrink_incident(tmp_path, target, spans)
    assert (minimal.outcome, minimal.requests) == ("exact", [{"tokens": 29_185}])
    assert {trial.request_count for trial in minimal.trials} == {1}


def test_an_incident_keeps_an_earlier_cancellation_that_caused_it(tmp_path):
    def fails(case, _):
        return any(request.cancel_after_seconds is not None for request in case.requests[:-1])

    spans = build_spans(300)
    spans[20].state, spans[20].end_seconds = "cancelled", spans[20].start_seconds + 2
    spans[-1].state, spans[-1].stuck = "waiting", True
    minimal = shrink_incident(tmp_path, PredicateTarget(fails), spans)
    assert minimal.requests == [{"tokens": 1, "cancel_after_seconds": 0}, {"tokens": 1}]
    assert len(minimal.trials) < 60


def test_an_incident_keeps_prefixes_and_shortens_idle_time():
    spans = build_spans(3)
    spans[2].prefix_request, spans[2].prefix_tokens = 1000, 96
    spans[1].prefix_request, spans[1].prefix_tokens = 7, 96
    trace = incidents.build_incident_trace(incidents.select_replayed_spans(spans[::-1]))
    assert [request.start_seconds for request in trace] == [0, 1, 2]
    assert [request.prefix and request.prefix.request for request in trace] == [None, None, 0]


def run_leak_check(tmp_path, usages):
    """`usages` is the idle KV usage before the case, after it, and after one more request."""
    remaining = iter(usages)
    target = PredicateTarget(lambda *_: setattr(target, "kv_usage", next(remaining)))
    target.kv_usage = next(remaining)
    return leaks.run_with_leak_check(target, build_case([{"tokens": 64}]), CaseContext(tmp_path))


def test_only_usage_that_stays_above_its_baseline_is_a_leak(tmp_path, monkeypatch):
    monkeypatch.setattr(leaks, "DRAIN_SECONDS", 0.01)
    assert run_leak_check(tmp_path, [0.25, 0.26, 0.26]).label == "hang (kv_leak)"
    for usages in ([0.25, 0.25], [0, 0.5, 0], [0, None, None], [None, 0.5]):
        assert run_leak_check(tmp_path, usages).verdict == "pass"


@pytest.mark.parametrize(("usage", "cause"), [(0, "admission_stall"), (0.9, "kv_leak")])
def test_a_stall_that_leaves_blocks_held_is_a_leak(tmp_path, monkeypatch, usage, cause):
    def stall(*_):
        target.kv_usage = usage
        return HANG

    monkeypatch.setattr(leaks, "DRAIN_SECONDS", 0.01)
    target = PredicateTarget(stall)
    target.kv_usage = 0
    context = CaseContext(tmp_path, lambda _: None)
    assert leaks.run_with_leak_check(target, build_case([{"tokens": 9}]), context).cause == cause


def test_a_stall_in_a_pool_that_is_already_held_is_not_exact(tmp_path):
    target = PredicateTarget(lambda case, _: case.tokens > 100)
    target.kv_usage = 0.8
    minimal = run_shrinker(tmp_path, target, build_case([{"tokens": 900}]))
    assert minimal.outcome == "approximate"
    assert "already held 80% of its KV pool" in minimal.summary
