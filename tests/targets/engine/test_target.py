"""Traces on a real worker process, with `admit_only`."""

from threading import Event

import psutil
import pytest

from stallscope.harness.errors import RunCancelledError
from stallscope.harness.targets.base import CaseContext, TargetLimits
from stallscope.harness.targets.engine.target import EngineTarget
from stallscope.harness.targets.replay import replay_timeline
from stallscope.reports.store.case_directory import CaseDirectory
from stallscope.scenarios.cases import make_trace_case
from stallscope.scenarios.schema import Settings
from stallscope.scenarios.traces import MAX_REQUESTS

ENGINE = {
    "admit_only": True,
    "token_budget": "2K",
    "max_length": "16K",
    "full_pool_blocks": 1025,
    "sliding_pool_blocks": 257,
}
LONG_BEHIND_SHORT = [
    {"tokens": 100, "output_tokens": 50},
    {"tokens": "16K"},
    {"tokens": 100, "count": 8},
]


@pytest.fixture(scope="module")
def target():
    with EngineTarget("cpu") as target:
        yield target


@pytest.fixture
def run_trace(target, tmp_path):
    def run(requests, fault=None, **context):
        case = make_trace_case(Settings(model="tiny", engine=ENGINE, fault=fault), "s", requests)
        return target.run_case(case, CaseContext(tmp_path, **context))

    return run


def test_limits_come_from_the_settings(target):
    assert target.read_limits(Settings(model="tiny", engine=ENGINE)) == TargetLimits(
        16_384, 16, 2048, (1024,), (4096, 16_384), 512
    )


def test_largest_trace_passes_and_reports_coverage(run_trace):
    requests = [
        {"tokens": 20 + index % 50, "start_seconds": index / 1e5, "cancel_after_seconds": 0.9}
        for index in range(MAX_REQUESTS)
    ]
    result = run_trace(requests)
    assert result.verdict == "pass"
    assert any(state.startswith("cancel queued") for state in result.coverage)


def test_starved_request_among_healthy_ones_is_marked(run_trace, tmp_path):
    assert run_trace(LONG_BEHIND_SHORT).verdict == "pass"
    result = run_trace(LONG_BEHIND_SHORT, "starvation")
    assert result.summary.startswith("Request 1 was not admitted while 8 later requests ran")
    assert [span.index for span in result.evidence.requests if span.stuck] == [1]
    assert replay_timeline(CaseDirectory(tmp_path).timeline_path).label == "hang (starvation)"


def test_leak_is_found_at_the_drain(run_trace):
    result = run_trace([{"tokens": "8K", "cancel_after_seconds": 0.01}], "cancel-leak")
    assert result.label == "hang (kv_leak)"
    assert "64 blocks of the sliding pool and 128 blocks of the full pool" in result.summary
    (span,) = result.evidence.requests
    assert (span.state, span.computed_tokens, span.stuck) == ("cancelled", 2048, False)


def test_evidence_has_the_span_of_each_submitted_request(run_trace):
    requests = [
        {"tokens": "8K"},
        {"tokens": "12K", "start_after": 0},
        {"tokens": "9K", "start_after": 0, "prefix": {"request": 0, "tokens": "8K"}},
        {"tokens": 1, "start_after": 2},
    ]
    result = run_trace(requests, "resume-deadlock")
    assert result.label == "hang (admission_stall)"
    first, *blocked = result.evidence.requests
    assert 0 < first.start_seconds <= first.admitted_seconds <= first.end_seconds < result.seconds
    assert (first.state, first.stuck) == ("finished", False)
    assert [(span.state, span.stuck, span.prefix_request) for span in blocked] == [
        ("waiting", True, None),
        ("waiting", True, 0),
    ]


def test_cancelled_run_kills_its_worker_and_leaves_the_target_usable(run_trace):
    assert run_trace([{"tokens": 1}]).verdict == "pass"
    process_count = len(psutil.Process().children(recursive=True))
    cancellation = Event()
    cancellation.set()
    with pytest.raises(RunCancelledError):
        run_trace([{"tokens": "8K"}], "swa-admission", cancellation=cancellation)
    assert len(psutil.Process().children(recursive=True)) == process_count - 1
    assert run_trace([{"tokens": 1}]).verdict == "pass"
