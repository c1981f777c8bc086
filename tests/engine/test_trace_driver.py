"""Runs traces on the real scheduler, without kernels."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope.harness.engine.layout import Layout
from stallscope.harness.engine.policy import SchedulerPolicy
from stallscope.harness.engine.worker.publisher import StatusPublisher
from stallscope.scenarios.cases import make_trace_case
from stallscope.scenarios.schema import Settings

ATTENTION = {"heads": 1, "kv_heads": 1, "head_dim": 32}
MODELS = [
    {"layer_count": 2, "pattern": [kind, "full"], "full": ATTENTION, kind: shape}
    for kind, shape in [
        ("sliding", ATTENTION | {"window": 40}),
        ("chunked", ATTENTION | {"chunk": 72}),
        ("recurrent", {"heads": 1, "head_dim": 64, "state_size": 32}),
    ]
]


class RecordingPublisher(StatusPublisher):
    def reset(self):
        super().reset()
        self.steps, self.final_states, self.cancelled_states = [], {}, {}

    def record_schedule(self, scheduler, chunks):
        super().record_schedule(scheduler, chunks)
        assert chunks
        assert self.status.preemptions_without_progress < 3
        assert not self.status.leaked_blocks
        self.steps.append([(chunk.request.index, chunk.start, chunk.stop) for chunk in chunks])

    def record_cancellation(self, scheduler, request):
        super().record_cancellation(scheduler, request)
        self.cancelled_states[request.index] = (request.state, request.computed)

    def record_end(self, request):
        super().record_end(request)
        self.final_states[request.index] = request.state


@pytest.fixture(scope="module")
def run_trace():
    publisher = RecordingPublisher.create()

    def run(requests, model=MODELS[0], burst_tokens=1, **engine):
        case = make_trace_case(Settings(model=model, engine=engine), "test", requests)
        publisher.reset()
        driver = Layout(case, SchedulerPolicy()).create_driver(publisher)
        driver.run_trace(None, burst_tokens)
        assert all(pool.free_count == pool.capacity for pool in driver.scheduler.pools)
        assert len(publisher.final_states) == len(case.build_trace())
        return publisher

    return run


def test_requests_start_at_their_time_or_event(run_trace):
    requests = [
        {"tokens": 10, "output_tokens": 3},
        {"tokens": 20, "start_after": 0, "start_on": "first_token"},
        {"tokens": 30, "start_seconds": 0.015},
        {"tokens": 40, "start_after": [0, 2], "start_seconds": 3600},
        {"tokens": 50, "start_seconds": 60},
    ]
    assert run_trace(requests).steps == [
        [(0, 0, 10)],
        [(0, 10, 11), (1, 0, 20)],
        [(0, 11, 12), (2, 0, 30)],
        [(0, 12, 13)],
        [(4, 0, 50)],
        [(3, 0, 40)],
    ]


@pytest.mark.parametrize("burst_tokens", [1, 8])
@pytest.mark.parametrize(
    ("cancellation", "expected"),
    [
        ({"cancel_after_seconds": 0}, ("queued", 0)),
        ({"cancel_after_seconds": 0.02}, ("prefill", 200)),
        ({"cancel_after_seconds": 0.25}, ("decode", 419)),
        ({"cancel_after_output_tokens": 12}, ("decode", 411)),
    ],
)
def test_cancellation_in_each_state(run_trace, cancellation, expected, burst_tokens):
    requests = [
        {"tokens": 400, "output_tokens": 64, **cancellation},
        {"tokens": 9, "start_after": 0},
    ]
    result = run_trace(requests, token_budget=100, burst_tokens=burst_tokens)
    assert result.cancelled_states == {0: expected}
    assert result.final_states == {0: "cancelled", 1: "finished"}
    assert f"cancel {expected[0]} {expected[0] == 'queued'}" in result.coverage.list_states()


def test_queueing_and_preemption_overtake_no_request(run_trace):
    result = run_trace([{"tokens": 60, "output_tokens": 90, "count": 20}], full_pool_blocks=14)
    assert any(state.startswith("preemption") for state in result.coverage.list_states())
    assert result.status.starved_request is None


@st.composite
def generate_traces(draw):
    requests = []
    delays = st.sampled_from([0, 0.01, 0.03, 0.2])
    for index in range(draw(st.integers(1, 8))):
        request = {
            "tokens": draw(st.integers(1, 300)),
            "output_tokens": draw(st.integers(0, 50)),
            "start_seconds": draw(delays),
            "cancel_after_seconds": draw(st.none() | delays),
        }
        if index and draw(st.booleans()):
            request["start_after"] = draw(st.integers(0, index - 1))
        if index and draw(st.booleans()):
            source = draw(st.integers(0, index - 1))
            shared = min(request["tokens"], requests[source]["tokens"], draw(st.integers(1, 400)))
            request["prefix"] = {"request": source, "tokens": shared}
        requests.append(request)
    return requests


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(generate_traces(), st.sampled_from(MODELS), st.integers(8, 128))
def test_healthy_scheduler_drains_any_trace_without_a_finding(run_trace, requests, model, budget):
    pools = {"full_pool_blocks": 23, "sliding_pool_blocks": 15, "state_pool_blocks": 5}
    result = run_trace(requests, model, token_budget=budget, **pools)
    assert result.status.starved_request is None
