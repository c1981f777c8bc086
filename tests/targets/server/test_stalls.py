"""Stalls and explained pauses of scripted servers, through a whole run."""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from support.cli import ROOT, wait_until
from support.llama_servers import find_free_port
from support.scripted_server import Handler, get_long_requests, start_scripted_server

from stallscope.harness import api
from stallscope.harness.errors import RunCancelledError
from stallscope.harness.targets.base import TargetConfig
from stallscope.harness.targets.server.adapters.sglang import SglangAdapter
from stallscope.harness.targets.server.errors import ServerStartError
from stallscope.harness.targets.server.server import Server

SERVER_SCRIPT = """
import sys, threading
from support.scripted_server import start_scripted_server
with start_scripted_server(lambda handler: threading.Event().wait()) as server:
    print(server.url, flush=True)
    sys.stdin.read()
"""


def serve_vllm_metrics(get_waiting_count, get_query_count=lambda: 0, extra_lines=""):
    def serve(handler):
        values = {"num_requests_running": 0, "num_requests_waiting": get_waiting_count()}
        values |= {"kv_cache_usage_perc": 0, "prefix_cache_queries_total": get_query_count()}
        lines = (f"vllm:{name} {value}\n" for name, value in values.items())
        handler.answer(200, "".join(lines) + extra_lines)

    return serve


@pytest.fixture
def server_process():
    """A generic server in its own process, in which a long prompt blocks forever."""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", SERVER_SCRIPT], env=environment, **pipes
    ) as process:
        try:
            process.url = process.stdout.readline().strip()
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("owner", ["vllm-frontend-rs", "some-gateway"])
def test_engine_that_answers_between_steps_proves_an_admission_stall(run_case, owner):
    pages = {"/health_generate": "", "/health": ""}
    pages["/metrics"] = serve_vllm_metrics(lambda: len(get_long_requests(server)))
    with start_scripted_server(Handler.hold, pages, owned_by=owner) as server:
        case = run_case(server)
    assert (case.label, case.by_timeout) == ("hang (admission_stall)", False)
    assert "iterated" in " ".join(case.not_slow)
    paths = [path for path, _, body in server.seen if not body or len(body["prompt"]) == 1000]
    assert paths.index("/health_generate") > paths.index("/v1/completions")


@pytest.mark.parametrize(
    ("extra_lines", "pages"),
    [
        ('vllm:engine_sleep_state{sleep_state="awake"} 0\n', {}),
        ('vllm:num_requests_waiting_by_reason{reason="deferred"} 1\n', {}),
        ("", {"/is_paused": {"is_paused": True}}),
        ("", {"/health_generate": lambda handler: handler.answer(503, {"reason": "sleeping"})}),
    ],
    ids=["asleep", "deferred", "paused", "not ready"],
)
def test_explained_pause_is_not_an_admission_stall(run_case, extra_lines, pages):
    def complete_late(handler):
        time.sleep(2.5)
        handler.complete()

    metrics = serve_vllm_metrics(lambda: 1, itertools.count().__next__, extra_lines)
    with start_scripted_server(
        complete_late, pages | {"/metrics": metrics}, owned_by="vllm"
    ) as server:
        assert run_case(server).verdict == "pass"


def serve_loads_until_a_long_prompt(handler):
    timestamp = 1 if get_long_requests(handler.server) else time.time()
    load = {"num_running_reqs": 0, "num_waiting_reqs": 0, "token_usage": 0}
    handler.answer(200, {"loads": [load | {"timestamp": timestamp}]})


SGLANG_PAGES = {"/v1/loads": serve_loads_until_a_long_prompt, "/server_info": {"page_size": 1}}


def test_sglang_request_that_stops_the_load_reports_is_an_admission_stall(run_case):
    with start_scripted_server(Handler.hold, SGLANG_PAGES, owned_by="sglang") as server:
        case = run_case(server)
    assert (case.label, case.by_timeout) == ("hang (admission_stall)", False)
    assert [path for path, _, _ in server.seen].count("/generate") == 1


def test_paused_sglang_without_metrics_is_not_an_admission_stall(run_case):
    resumed = threading.Event()

    def complete_after_pause(handler):
        time.sleep(4)
        resumed.set()
        handler.complete()

    def reject_after_pause(handler):
        resumed.wait(10)
        handler.answer(400, "")

    with start_scripted_server(complete_after_pause, SGLANG_PAGES, owned_by="sglang") as server:
        server.on_other_request = reject_after_pause
        assert run_case(server).verdict == "pass"
    assert [path for path, _, _ in server.seen].count("/generate") == 1


def test_sglang_priority_labels_are_not_counted_twice():
    exposition = (
        'sglang:num_queue_reqs{priority=""} 3\nsglang:num_queue_reqs{priority="7"} 3\n'
        'sglang:realtime_tokens_total{mode="decode"} 1\n'
        'sglang:http_responses_total{endpoint="/pause_generation",status_code="200"} 1\n'
    )
    with (
        start_scripted_server(pages={"/metrics": exposition}) as scripted,
        Server(TargetConfig(url=scripted.url)) as server,
    ):
        assert isinstance(server.adapter, SglangAdapter)
        metrics = server.adapter.parse_metrics(exposition)
    assert (metrics.waiting_count, metrics.is_suspended) == (3, True)


def test_tensorrt_llm_statistics_accumulate_across_reads():
    def describe_iteration(context_tokens, queued_count):
        batch = {"numCtxTokens": context_tokens, "numGenRequests": 1}
        counts = {"numActiveRequests": 2, "numQueuedRequests": queued_count}
        return counts | {"inflightBatchingStats": batch}

    pages = {"/metrics": [describe_iteration(99, 0)], "/version": {"version": "1.2"}}
    with (
        start_scripted_server(pages=pages, owned_by="tensorrt_llm") as scripted,
        Server(TargetConfig(url=scripted.url)) as server,
    ):
        adapter = server.adapter
        assert (adapter.name, adapter.version, adapter.signal) == ("TensorRT-LLM", "1.2", "counter")
        adapter.parse_metrics(json.dumps([describe_iteration(9, 1), describe_iteration(0, 3)]))
        metrics = adapter.parse_metrics("[]")
    assert (metrics.finished_work, metrics.running_count, metrics.waiting_count) == (111, 2, 3)


def test_server_that_was_already_stalled_gets_a_verdict_and_evidence(tmp_path):
    pages = {"/metrics": serve_vllm_metrics(lambda: 4, itertools.count().__next__)}
    with start_scripted_server(Handler.hold, pages, owned_by="vllm") as server:
        server.on_short_prompt = Handler.hold
        (case,) = api.run(url=server.url, tokens=100, modes="single", out=tmp_path).report.cases
    assert case.label == "hang (admission_stall)"
    assert "before the case was sent" in " ".join(case.why)
    assert case.evidence.facts["requests on the server"] == "0 running, 4 waiting"


def test_server_that_was_already_stopped_gets_a_verdict(run_case, server_process):
    server_process.send_signal(signal.SIGSTOP)
    case = run_case(server_process, pid=server_process.pid)
    assert case.label == "hang (process_stopped)"
    assert {wait.state for wait in case.evidence.waits} == {"stopped"}


def test_idle_server_with_a_pending_request_is_a_deadlock(run_case, server_process):
    case = run_case(server_process, pid=server_process.pid)
    assert (case.label, case.by_timeout) == ("hang (host_deadlock)", False)


def test_busy_server_is_not_reported_as_absent(run_case):
    ready_time = time.monotonic() + 3

    def list_models(handler):
        wait_until(lambda: time.monotonic() > ready_time)
        handler.answer(200, {"data": [{"id": "slow"}]})

    with start_scripted_server(pages={"/v1/models": list_models}) as server:
        case = run_case(server)
    assert (case.model, case.verdict) == ("slow", "pass")


def test_stall_without_evidence_is_a_hang_by_timeout(run_case):
    with start_scripted_server(Handler.hold) as server:
        case = run_case(server, stall_after=1)
    assert (case.label, case.by_timeout) == ("hang (unknown)", True)


def test_failed_start_keeps_its_whole_log_and_shows_the_first_error():
    command = (
        "echo 'WARNING plugin failed to load'; echo 'ValueError: no weights'; seq 100000; "
        "echo 'RuntimeError: see above'; exit 1"
    )
    with pytest.raises(ServerStartError, match="first error: ValueError: no weights") as failure:
        Server(TargetConfig(url=f"http://127.0.0.1:{find_free_port()}", serve=command))
    assert len(failure.value.log.splitlines()) == 100_003


def test_started_command_gets_sigterm_and_time_to_exit(tmp_path):
    cancellation = threading.Event()

    def cancel_once_started():
        if (tmp_path / "started").exists():
            cancellation.set()

    command = (
        f"cd {tmp_path}; trap 'sleep 0.3; touch clean; exit' TERM; touch started; sleep 99 & wait"
    )
    config = TargetConfig(url=f"http://127.0.0.1:{find_free_port()}", serve=command)
    with pytest.raises(RunCancelledError):
        Server(config, cancellation, cancel_once_started)
    assert (tmp_path / "clean").exists()
