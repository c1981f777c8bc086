"""`monitor` on scripted servers, for states that llama.cpp does not have."""

import math
import socket
import time

import pytest
from support.cli import run_stallscope, wait_until
from support.scripted_server import Handler, start_scripted_server

from stallscope.harness import InputError, compare, report
from stallscope.harness.errors import TargetError
from stallscope.harness.monitoring.api import monitor
from stallscope.harness.monitoring.options import parse_listen_address


@pytest.fixture
def vllm():
    """`waiting` and `running` set its gauges. A waiting request is examined, and never admitted."""

    def serve_metrics(handler):
        metrics = {
            "num_requests_running": server.running,
            "num_requests_waiting": server.waiting,
            "kv_cache_usage_perc": server.running / 2,
            "prefix_cache_queries_total": time.monotonic() * server.waiting,
        }
        handler.answer(200, "".join(f"vllm:{name} {value}\n" for name, value in metrics.items()))

    pages = {"/metrics": serve_metrics, "/health": "ok"}
    with start_scripted_server(pages=pages, owned_by="vllm", max_model_len=4096) as server:
        server.running = server.waiting = 0
        yield server


def list_prompts(server):
    return [body for _, _, body in server.seen if body]


def test_each_stall_is_one_incident_and_a_restarted_monitor_continues(
    vllm, start_monitor, tmp_path
):
    for expected_id in ("incident-0001", "incident-0002"):
        with start_monitor(vllm.url, on_hang="sleep 600", hook_timeout=0.2) as running:
            running.wait_for_event("idle")
            vllm.waiting = 1
            running.wait_for_event(f"{expected_id}: the hook was terminated at its timeout")
            assert running.get("/healthz").status_code == 503
            vllm.waiting = 0
            running.wait_for_event(f"{expected_id}: recovered")
            assert running.get("/healthz").status_code == 200
            assert running.get("/report.json").status_code == 404
    run = running.future.result()
    assert [case.label for case in run.report.cases] == ["hang (admission_stall)"] * 2
    assert len(list(tmp_path.glob("run/cases/*"))) == 2
    assert not report(run.folder).changed_cases
    assert not list_prompts(vllm)

    vllm.waiting = 1
    later = monitor(vllm.url, once=True, out=tmp_path / "later")
    assert (later.report.exit_code, compare(run.folder, later.folder).exit_code) == (1, 0)
    assert run.report.cases[0].detect_seconds and later.report.cases[0].detect_seconds is None


@pytest.mark.parametrize(("check_request", "prompt_count"), [(True, 1), (False, 0)])
def test_once_checks_an_idle_vllm_with_one_token(vllm, tmp_path, check_request, prompt_count):
    run = monitor(vllm.url, once=True, check_request=check_request, out=tmp_path)
    assert run.report.exit_code == 0
    assert [body["max_tokens"] for body in list_prompts(vllm)] == [1] * prompt_count


@pytest.mark.parametrize("is_blocking", [True, False])
def test_a_request_that_sglang_does_not_count_is_tested_with_one_token(start_monitor, is_blocking):
    def serve_loads(handler):
        load = {"num_running_reqs": 0, "num_waiting_reqs": 0, "token_usage": 0}
        handler.answer(200, {"loads": [load | {"timestamp": min(time.time(), arrival_time)}]})

    arrival_time, pages = math.inf, {"/v1/loads": serve_loads, "/server_info": {"page_size": 1}}
    with (
        start_scripted_server(pages=pages, owned_by="sglang") as server,
        start_monitor(server.url) as running,
    ):
        server.on_short_prompt = Handler.hold if is_blocking else Handler.complete
        wait_until(lambda: sum(path == "/v1/loads" for path, _, _ in server.seen) > 3)
        arrival_time = time.time()
        wait_until(lambda: any("prompt" in body for body in list_prompts(server)))
        if is_blocking:
            running.wait_for_event("hang (admission_stall)")
        else:
            time.sleep(3)
            assert not any("hang" in event for event in running.events)
    assert sum("prompt" in body for body in list_prompts(server)) == 1


def test_once_is_undecided_about_a_long_step_and_about_a_server_without_metrics(vllm, tmp_path):
    vllm.running = 1
    run = monitor(vllm.url, once=True, duration=1, out=tmp_path / "step")
    assert (run.report.exit_code, (run.folder / "bundle.zip").exists()) == (3, True)
    with start_scripted_server() as generic:
        options = {"once": True, "duration": 1, "check_request": False}
        assert monitor(generic.url, **options, out=tmp_path / "off").report.exit_code == 3
        assert monitor(generic.url, once=True, out=tmp_path / "on").report.exit_code == 0


def test_a_suspicion_that_ends_is_a_pass_and_never_fails_healthz(vllm, start_monitor, monkeypatch):
    monkeypatch.setattr(
        "stallscope.harness.targets.server.adapters.vllm.VllmAdapter.suspicion_seconds", 1
    )
    vllm.running = 1
    with start_monitor(vllm.url, on_hang="true") as running:
        running.wait_for_event("suspected")
        assert running.get("/healthz").status_code == 200
        vllm.running = 0
        running.wait_for_event("recovered")
    run = running.future.result()
    (case,) = run.report.cases
    assert (case.verdict, case.slowdown.seconds >= 1, run.report.exit_code) == ("pass", True, 0)
    assert not any("hook" in event for event in running.events)
    assert not report(run.folder).changed_cases


def test_it_waits_for_a_server_that_is_not_up_yet(start_monitor):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with start_monitor(f"http://127.0.0.1:{reserved.getsockname()[1]}") as running:
            running.wait_for_event("unreachable")
            assert running.get("/healthz").text == "unreachable\n"
    with pytest.raises(TargetError, match="before the server answered"):
        running.future.result()


def test_a_failed_save_does_not_end_the_monitor_or_fail_healthz(
    vllm, start_monitor, tmp_path, monkeypatch
):
    monkeypatch.setattr("stallscope.harness.monitoring.supervisor._ERROR_BACKOFF_SECONDS", 0.1)
    with start_monitor(vllm.url) as running:
        timeline = tmp_path / "run/cases/incident-0001/timeline.jsonl"
        wait_until(timeline.exists)
        timeline.with_name("case.json").mkdir()
        vllm.waiting = 1
        running.wait_for_event("monitoring failed")
        assert running.get("/healthz").status_code == 200
        running.wait_for_event("stalled")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pid": 1, "serve": "x"}, "give only one"),
        ({"pid": 2**40}, "no process"),
        ({"on_hang": " "}, "the command is empty"),
        ({"duration": float("nan")}, "not a positive number"),
        ({"listen": "localhost"}, "expected PORT or HOST:PORT"),
        ({"listen": "0", "once": True}, "does not go with --once"),
        ({"max_disk_mb": 1}, "is below 32"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(vllm, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        monitor(vllm.url, out=tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_the_command_line_reports_a_port_in_use(vllm, tmp_path):
    completed = run_stallscope(
        "monitor", "--url", vllm.url, "--listen", vllm.server_port, cwd=tmp_path
    )
    assert (completed.returncode, "cannot listen" in completed.stderr) == (2, True)


def test_listen_binds_loopback_unless_a_host_is_given():
    assert [parse_listen_address(text) for text in ("90", ":90", "0.0.0.0:90", "[::1]:90")] == [
        ("127.0.0.1", 90),
        ("127.0.0.1", 90),
        ("0.0.0.0", 90),
        ("::1", 90),
    ]


def test_a_server_that_answers_nothing_is_a_hang_at_the_timeout(start_monitor):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with start_monitor(url, stall_after=1) as running:
            running.wait_for_event("stalled")
    (case,) = running.future.result().report.cases
    assert (case.verdict, case.by_timeout) == ("hang", True)


def test_once_identifies_a_server_whose_first_response_is_late(vllm, tmp_path):
    model_list = vllm.pages["/v1/models"]
    vllm.pages["/v1/models"] = lambda handler: (
        vllm.pages.update({"/v1/models": model_list}),
        vllm.closing.wait(),
    )
    run = monitor(vllm.url, once=True, duration=60, out=tmp_path)
    assert (run.report.exit_code, run.report.environment.server.name) == (0, "vLLM")
