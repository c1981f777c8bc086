"""Bad input, unexpected responses, and the adapters of servers that cannot run here."""

import itertools
import os
import shlex
import subprocess

import pytest
from support.cli import read_report, run_stallscope
from support.llama_servers import find_free_port
from support.scripted_server import Handler, get_long_requests, start_scripted_server

from stallscope.harness import api
from stallscope.harness.errors import TargetError
from stallscope.harness.targets.server.address import parse_address
from stallscope.reports.redaction.text import redact
from stallscope.scenarios.errors import InputError

TOKEN = {"choices": [{"text": "a"}]}


def respond_with(code, message="no"):
    return lambda handler: handler.answer(code, {"error": {"message": message}})


def build_vllm_pages(get_waiting_count):
    lookups = itertools.count()

    def serve_metrics(handler):
        values = {"num_requests_running": 0, "num_requests_waiting": get_waiting_count()}
        values |= {"kv_cache_usage_perc": 0, "prefix_cache_queries_total": next(lookups)}
        lines = (f'vllm:{name}{{engine="0"}} {value}\n' for name, value in values.items())
        handler.answer(200, "".join(lines))

    return {"/metrics": serve_metrics, "/health": ""}


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"url": "ftp://localhost"}, "in full"),
        ({"url": "http://localhost:99999"}, "in full"),
        ({"url": "http://localhost:1/v1?key=a"}, "STALLSCOPE_API_KEY"),
        ({"url": "http://[host]:8000"}, "replace"),
        ({"fault": "swa-admission"}, "--fault none"),
        ({"backend": "sdpa"}, "its own kernels"),
        ({"device": "cpu"}, "--device"),
        ({"pid": 2**31}, "no process"),
        ({"pid": os.getpid(), "serve": "true"}, "give one"),
        ({"serve": " "}, "empty"),
        ({"serve": "true"}, "already answers"),
    ],
)
def test_bad_input_error_names_the_cause(run_case, options, expected_text, tmp_path):
    with start_scripted_server() as server, pytest.raises(InputError, match=expected_text):
        run_case(server, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("page", "error", "expected_text"),
    [
        (respond_with(401), InputError, "401.*STALLSCOPE_API_KEY"),
        (respond_with(404), InputError, "404.*no such endpoint"),
        (respond_with(429), TargetError, "429.*rate"),
        (respond_with(503, "Loading model"), TargetError, "503.*unavailable.*Loading model"),
        ("<html>hello</html>", TargetError, "does not list a model"),
        ({"data": [7]}, TargetError, "does not list a model"),
        ({"data": [{"id": "a"}, {"id": "b"}]}, InputError, "STALLSCOPE_SERVED_MODEL.*a, b"),
    ],
)
def test_each_failure_to_connect_has_its_message(run_case, page, error, expected_text):
    with (
        start_scripted_server(pages={"/v1/models": page}) as server,
        pytest.raises(error, match=expected_text),
    ):
        run_case(server)


def test_nothing_listening_and_a_command_that_fails(tmp_path):
    url = f"http://127.0.0.1:{find_free_port()}"
    with pytest.raises(TargetError, match="connection refused"):
        api.run(url=url, out=tmp_path)
    with pytest.raises(TargetError, match=r"(?s)code 7 .*no weights"):
        api.run(url=url, serve="echo no weights; exit 7", out=tmp_path)


def test_budget_ends_the_wait_for_a_server(tmp_path):
    url = f"http://127.0.0.1:{find_free_port()}"
    with pytest.raises(TargetError, match=r"(?s)budget of 3 s ran out.*on another port"):
        api.run(url=url, serve="echo on another port; sleep 1000", budget=3, out=tmp_path)


def test_only_the_given_address_is_contacted(run_case, monkeypatch):
    with start_scripted_server() as other:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        with start_scripted_server(
            lambda handler: handler.answer(307, "", Location=other.url)
        ) as server:
            assert "redirects" in run_case(server).summary
    assert not other.seen


@pytest.mark.parametrize(
    ("behaviour", "verdict", "expected_text"),
    [
        (respond_with(400, "too long"), "rejected", "too long"),
        (respond_with(429), "inconclusive", "rate"),
        (respond_with(500, "out of memory"), "crash", "out of memory"),
        (respond_with(504), "inconclusive", "gateway"),
        (
            lambda h: h.stream({"error": {"message": "boom", "code": 500}}, "[DONE]"),
            "crash",
            "boom",
        ),
        (lambda h: h.stream({"error": {"message": "long", "code": 400}}), "rejected", "long"),
        (lambda h: h.stream({"choices": [{"finish_reason": "error"}]}), "crash", "200 stream"),
        (lambda h: h.stream("[DONE]"), "inconclusive", "before its last token"),
        (lambda h: h.stream(TOKEN), "inconclusive", "still there"),
        (lambda h: h.stream("\x1b[31m{"), "inconclusive", "not a stream"),
        (lambda h: h.stream({"choices": 5}), "inconclusive", "not a stream"),
        (lambda h: h.answer(200, "<html>"), "inconclusive", "not a stream"),
        (lambda h: h.hold(b"x" * 2**22), "inconclusive", "runs past 16 MB"),
        (lambda h: h.complete(prompt_tokens=512), "inconclusive", "512 of"),
        (
            lambda h: h.complete(prompt_tokens_details={"cached_tokens": 900}),
            "inconclusive",
            "cold",
        ),
    ],
)
def test_unexpected_response_has_its_verdict(run_case, behaviour, verdict, expected_text):
    with start_scripted_server(behaviour, max_model_len=2000) as server:
        case = run_case(server)
    assert case.verdict == verdict
    assert expected_text in case.summary


@pytest.mark.parametrize(
    ("chunk", "verdict"),
    [(b"", "inconclusive"), (b'data: {"choices": [{"text": "a"}]}\n\n', "mismatch")],
)
def test_endless_stream_is_never_a_pass_or_a_hang(run_case, chunk, verdict):
    with start_scripted_server(lambda handler: handler.hold(chunk)) as server:
        assert run_case(server, case_budget=1).verdict == verdict


@pytest.mark.parametrize(
    ("status", "message", "verdict"),
    [
        (400, "This model's maximum context length is 512 tokens", "skipped"),
        (400, "request (900 tokens) exceeds the available context size", "skipped"),
        (422, "`inputs` is too long", "skipped"),
        (413, "", "skipped"),
        (400, "CUDA out of memory at sequence length 1000", "rejected"),
        (422, "internal assertion failed", "rejected"),
    ],
)
def test_refusal_without_a_stated_limit_is_skipped_only_for_length(
    run_case, status, message, verdict
):
    with start_scripted_server(respond_with(status, message)) as server:
        assert run_case(server).verdict == verdict


def test_prefix_that_is_not_reused_is_not_a_pass(run_case):
    with start_scripted_server(
        lambda h: h.complete(prompt_tokens_details={"cached_tokens": 0})
    ) as server:
        assert "prefix cache off" in run_case(server, tokens="4K", modes="incremental").summary


def test_requests_of_each_mode(run_case):
    with start_scripted_server() as server:
        run_case(server, tokens=3000, modes="single,chunked,incremental,decode")
    bodies = get_long_requests(server)
    shapes = [(len(body["prompt"]), body["max_tokens"]) for body in bodies]
    assert shapes == [(3000, 1), (3000, 1), (2048, 1), (3000, 1), (2936, 64)]
    assert bodies[3]["prompt"][:2048] == bodies[2]["prompt"]
    assert len({tuple(body["prompt"][:16]) for body in bodies}) == 4
    assert {body["model"] for body in bodies} == {"org/tiny"}


def test_model_can_be_chosen(run_case, monkeypatch):
    monkeypatch.setenv("STALLSCOPE_SERVED_MODEL", "../b c")
    with start_scripted_server(
        pages={"/v1/models": {"data": [{"id": "a"}, {"id": "../b c"}]}}
    ) as server:
        assert run_case(server).id == "default-b-c-single-1000"
    assert get_long_requests(server)[0]["model"] == "../b c"


def test_sglang_has_its_own_limit_and_its_health_is_not_requested(run_case):
    counted = itertools.count()
    pages = {
        "/get_server_info": {"version": "0.5.9", "max_req_input_len": 900},
        "/metrics": lambda handler: handler.answer(
            200, f'sglang:realtime_tokens_total{{mode="prefill_compute"}} {next(counted)}\n'
        ),
    }
    with start_scripted_server(
        Handler.hold, pages, owned_by="sglang", max_model_len=2000
    ) as server:
        case = run_case(server, case_budget=1)
    assert (case.tokens, case.verdict) == (899, "over_budget")
    assert "/get_server_info" in [path for path, _, _ in server.seen]
    assert "/health" not in [path for path, _, _ in server.seen]


def test_dead_engine_behind_a_live_front_end(run_case):
    pages = build_vllm_pages(lambda: 0)
    pages["/health"] = lambda handler: handler.answer(503 if get_long_requests(server) else 200, "")
    with start_scripted_server(Handler.hold, pages, owned_by="vllm") as server:
        assert run_case(server).label == "hang (engine_dead)"


def test_stall_report_has_no_login_and_a_valid_rerun_command(tmp_path):
    pages = build_vllm_pages(lambda: len(get_long_requests(server)))
    pages["/version"] = {"version": "built for p@ss'word9"}
    with start_scripted_server(Handler.hold, pages, owned_by="vllm") as server:
        url = server.url.replace("//", "//ann:p%40ss'word9@")
        completed = run_stallscope(
            "run", "--url", url, "--tokens", 999, "--modes", "single", "--out", tmp_path
        )
    assert completed.returncode == 1, completed.stderr
    assert all(headers["Authorization"].startswith("Basic ") for _, headers, _ in server.seen)
    (case,) = read_report(tmp_path)["cases"]
    assert case["cause"] == "admission_stall"
    assert server.url in shlex.split(case["rerun"])
    assert subprocess.run(["sh", "-n", "-c", case["rerun"]]).returncode == 0
    saved = [path.read_text() for path in tmp_path.rglob("*.*") if path.is_file()]
    assert not [text for text in [*saved, completed.stdout] if "word9" in text]


def test_host_name_is_hidden_before_any_contact():
    address = parse_address("https://Rack7.example.test:8443/llm/v1/chat/completions")
    assert address.root == "https://rack7.example.test:8443/llm"
    assert "rack7" not in redact("certificate is not valid for 'Rack7.example.test'").lower()
