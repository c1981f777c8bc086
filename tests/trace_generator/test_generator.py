import pytest
from shrinker.predicate_target import PASS, PredicateTarget

from stallscope.harness.targets.base import TargetLimits
from stallscope.harness.trace_generator.generator import TraceGenerator
from stallscope.harness.trace_generator.suite import generate_trace_cases
from stallscope.scenarios.cases import make_trace_case
from stallscope.scenarios.schema import Settings
from stallscope.scenarios.traces import expand_counts

LIMITS = TargetLimits(
    max_request_tokens=262_143,
    block_tokens=32,
    chunk_tokens=8192,
    window_tokens=(1024,),
    pool_tokens=(300_000,),
    max_running_requests=8,
)


def generate_traces(limits, count, seed="0", max_seconds=1e6, get_states=lambda trace: ()):
    generator = TraceGenerator(PredicateTarget(None, limits=limits), Settings(), seed, max_seconds)
    traces = []
    for _ in range(count):
        traces.append(make_trace_case(Settings(), "test", generator.generate_trace()).requests)
        generator.record_result(PASS.model_copy(update={"coverage": set(get_states(traces[-1]))}))
    return traces


@pytest.mark.parametrize(
    "limits",
    [
        LIMITS,
        TargetLimits(),
        TargetLimits(max_request_tokens=2),
        TargetLimits(max_request_tokens=15, pool_tokens=(10**9,), max_running_requests=10**6),
        TargetLimits(max_request_tokens=10**7, pool_tokens=(10**8,)),
    ],
)
def test_every_trace_is_valid_and_within_the_limit(limits):
    traces = generate_traces(limits, 400, get_states=lambda trace: {str(len(trace))})
    longest = max(each.tokens + each.completion_tokens for trace in traces for each in trace)
    assert longest <= (limits.max_request_tokens or 8192)


def test_a_seed_fixes_the_traces():
    assert generate_traces(LIMITS, 60) == generate_traces(LIMITS, 60)
    assert generate_traces(LIMITS, 60) != generate_traces(LIMITS, 60, seed="1")


def test_lengths_fall_on_the_limits_of_the_target():
    requests = [request for trace in generate_traces(LIMITS, 1500) for request in trace]
    assert {32, 1025, 8192, 8193, 1024 + 8192 + 1, 262_142} <= {each.tokens for each in requests}


def test_a_trace_that_reached_a_new_state_is_mutated():
    traces = generate_traces(LIMITS, 200, get_states=lambda trace: {"state"})
    unguided = generate_traces(LIMITS, 200)
    first = traces[0]
    assert sum(first[0] in trace for trace in traces) > sum(first[0] in trace for trace in unguided)


def test_a_trace_that_would_be_too_slow_is_cancelled():
    traces = generate_traces(LIMITS, 100, max_seconds=5)
    long_requests = [request for trace in traces for request in trace if request.tokens > 200_000]
    assert long_requests
    assert all(request.cancel_after_seconds <= 5 for request in long_requests)


def test_the_cases_of_a_suite_do_not_depend_on_measured_speed():
    target = PredicateTarget(None, limits=LIMITS)
    cases = generate_trace_cases(target, Settings(), 0, 14)
    target.estimate_prefill_seconds = lambda tokens: tokens / 7
    assert generate_trace_cases(target, Settings(), 0, 14) == cases
    assert len({case.id for case in cases}) == 14
    assert 32_769 < max(case.tokens for case in cases) <= 65_537


def test_running_requests_fit_a_cache_that_cannot_queue_them():
    limits = TargetLimits(max_request_tokens=4096, max_running_requests=4, max_running_tokens=4096)
    totals = [
        sum(sorted(each.tokens + each.completion_tokens for each in expand_counts(trace))[-4:])
        for trace in generate_traces(limits, 300)
    ]
    assert max(totals) == 4096
