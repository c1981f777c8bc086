"""Against real llama.cpp servers."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from support import llama_servers
from support.cli import read_report, run_stallscope, start_stallscope, wait_until

from stallscope.harness import api
from stallscope.harness.runner.listener import RunListener
from stallscope.harness.targets.replay import replay_timeline
from stallscope.scenarios.errors import InputError


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    if not llama_servers.PROGRAM:
        end = pytest.fail if os.environ.get("STALLSCOPE_REQUIRE_ALL") == "1" else pytest.skip
        end("needs llama-server on PATH, or from .ci/install-servers")
    return llama_servers.write_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


def find_llama_process():
    (server,) = [
        child
        for child in psutil.Process().children(recursive=True)
        if child.name() == "llama-server"
    ]
    llama_servers.remove_shared_memory(server.pid)
    return server


class PrefillSignaller(RunListener):
    def __init__(self, signal_number):
        self.signal_number = signal_number

    def on_activity(self, case_id, text):
        if self.signal_number and re.search(r"of 30,720 tokens, [1-9][\d,]* done", text):
            find_llama_process().send_signal(self.signal_number)
            self.signal_number = None


def run_two_cases(tmp_path, signal_number, **target):
    """The first is signalled. The second is short, and has a scenario of its own to come later."""
    for name, tokens in [("long", "30K"), ("short", "100")]:
        (tmp_path / f"{name}.yaml").write_text(f"tokens: [{tokens}]\nmodes: [single]\n")
    scenarios = [tmp_path / "long.yaml", tmp_path / "short.yaml"]
    listener = PrefillSignaller(signal_number)
    return api.run(*scenarios, out=tmp_path / "out", listener=listener, **target).report.cases


def test_every_mode_passes_up_to_the_limit(model, tmp_path):
    with llama_servers.start_server(model, "-c", "6144", "--metrics") as server:
        completed = run_stallscope(
            "run", "--url", f"{server.url}/v1/", "--tokens", "1,6K", "--out", tmp_path
        )
    assert completed.returncode == 0, completed.stdout + completed.stderr
    report = read_report(tmp_path)
    assert "llama.cpp" in report["environment"]["versions"]
    cases = {(case["tokens"], case["mode"]): case for case in report["cases"]}
    verdicts = {(tokens, case["verdict"]) for (tokens, _), case in cases.items()}
    assert (len(cases), verdicts) == (12, {(1, "pass"), (6143, "pass"), (6144, "skipped")})
    assert cases[6143, "single"]["id"] == "default-tiny-single-6143"
    assert cases[6143, "single"]["phase_seconds"]["step"] > 0
    assert cases[6143, "chunked"]["reused_tokens"] == 0
    assert cases[6143, "incremental"]["reused_tokens"] == 2048 + 4096


def test_router_mode_reads_the_properties_of_the_served_model(model, tmp_path):
    with llama_servers.start_server(None, "--models-dir", str(model.parent), "--metrics") as server:
        run = api.run(url=server.url, tokens="1K", modes="single", out=tmp_path)
    assert [case.verdict for case in run.report.cases] == ["pass"]
    assert run.report.environment.server.settings["n_ctx"] == 32768


def test_one_long_batch_is_not_a_hang(model, tmp_path):
    with llama_servers.start_server(model, "-b", "32768", "--metrics") as server:
        run = api.run(url=server.url, tokens="20K", modes="single", out=tmp_path)
    (case,) = run.report.cases
    assert case.verdict == "pass"
    assert case.longest_silence > 0.5 * (case.seconds - case.excused_seconds)


@pytest.mark.parametrize("flags", [["--metrics"], ["-np", "2"]], ids=["queued", "parallel"])
def test_second_client_is_not_a_hang(model, tmp_path, flags):
    finished = threading.Event()

    def send_other_requests():
        body = {"prompt": [200] * 3000, "max_tokens": 1, "cache_prompt": False}
        answered = 0
        while not finished.is_set():
            url = f"{server.url}/v1/completions"
            answered += httpx.post(url, json=body, timeout=None, trust_env=False).is_success
        return answered

    with llama_servers.start_server(model, *flags) as server, ThreadPoolExecutor() as pool:
        other = pool.submit(send_other_requests)
        try:
            run = api.run(url=server.url, tokens="3K", modes="single,decode", out=tmp_path)
        finally:
            finished.set()
    assert [case.verdict for case in run.report.cases] == ["pass", "pass"]
    assert other.result() > 1


def test_neighbours_decode_during_the_prefill(model, tmp_path):
    with llama_servers.start_server(model, "-np", "3") as server:
        run = api.run("mixed-batch", url=server.url, fault="none", out=tmp_path)
    (case,) = run.report.cases
    assert case.verdict == "pass"
    last = (tmp_path / "cases" / case.id / "timeline.jsonl").read_text().splitlines()[-1]
    # Each request is sent again alone, to compare its output.
    token_count = (300 + 64) + (77 + 64) + (4097 + 1)
    assert json.loads(last)["workload"]["done"] == 2 * token_count


def test_requests_that_overflow_a_shared_context_are_skipped(model, tmp_path):
    with llama_servers.start_server(model, "-c", "2048", "-np", "3", "--kv-unified") as server:
        scenario = tmp_path / "overflow.yaml"
        scenario.write_text("requests: [{tokens: 900, output_tokens: 600, count: 3}]")
        (case,) = api.run(scenario, url=server.url, out=tmp_path / "out").report.cases
    assert case.verdict == "skipped"
    assert "slots share" in case.summary


def test_slow_work_is_over_budget_and_the_run_continues(model, tmp_path):
    with llama_servers.start_server(model) as server:
        options = {"tokens": "31K", "modes": "single,chunked", "case_budget": 1}
        run = api.run(url=server.url, out=tmp_path, **options)
    assert [case.verdict for case in run.report.cases] == ["over_budget"] * 2


def test_stopped_server_is_a_hang_and_the_rest_is_skipped(model, tmp_path):
    with llama_servers.start_server(model, "--metrics") as server:
        hung, after = run_two_cases(tmp_path, signal.SIGSTOP, url=server.url)
    assert (hung.label, after.verdict) == ("hang (unknown)", "skipped")
    assert re.search(r"at token [1-9]", hung.location.summary)
    assert "did not recover" in after.summary
    assert all(point.gpu_percent is None for point in hung.evidence.series)
    assert replay_timeline(tmp_path / "out/cases" / hung.id / "timeline.jsonl").label == hung.label


def test_observed_server_is_not_signalled_and_the_reproducer_detects_its_hang(model, tmp_path):
    def run_reproducer():
        return subprocess.run([sys.executable, "-I", "-S", script, server.url]).returncode

    with llama_servers.start_server(model) as server:
        options = {"tokens": "30K", "modes": "single", "pid": server.pid}
        listener = PrefillSignaller(signal.SIGSTOP)
        run = api.run(url=server.url, out=tmp_path, listener=listener, **options)
        (hung,) = run.report.cases
        assert hung.label == "hang (process_stopped)"
        assert {wait.state for wait in hung.evidence.waits} == {"stopped"}
        assert psutil.Process(server.pid).status() == psutil.STATUS_STOPPED

        script = tmp_path / "cases" / hung.id / "reproduce.py"
        text = script.read_text()
        assert "30720" in text
        script.write_text(re.sub(r"('stall_seconds': )\d+", r"\g<1>1", text))
        assert run_reproducer() == 1
        server.send_signal(signal.SIGCONT)
        script.write_text(text.replace("30720", "3072"))
        assert run_reproducer() == 0
    assert run_reproducer() == 2


def test_killed_server_is_a_crash(model, tmp_path):
    with llama_servers.start_server(model) as server:
        killed, after = run_two_cases(tmp_path, signal.SIGKILL, url=server.url)
    assert (killed.verdict, after.verdict) == ("crash", "skipped")


@pytest.mark.parametrize(
    ("signal_number", "label"),
    [(signal.SIGSTOP, "hang (process_stopped)"), (signal.SIGKILL, "crash")],
)
def test_started_server_is_restarted(model, tmp_path, signal_number, label):
    command, url = llama_servers.build_command(model)
    failed, after = run_two_cases(tmp_path, signal_number, url=url, serve=shlex.join(command))
    assert (failed.label, after.verdict) == (label, "pass")
    assert "total time" in (tmp_path / "out/cases" / after.id / "server.log").read_text()
    assert failed.evidence.log_tail
    assert "llama-server" not in [each.name() for each in psutil.Process().children(recursive=True)]
    # gdb may be absent, refused or late, and then the report says so.
    if signal_number == signal.SIGSTOP and "native stacks" not in failed.evidence.missing:
        assert "start_loop" in str(failed.evidence.stacks[0].threads[0].frames)


def test_started_server_does_not_outlive_a_killed_run(model, tmp_path):
    command, url = llama_servers.build_command(model)
    options = ["--url", url, "--serve", shlex.join(command), "--tokens", "30K", "--out", tmp_path]
    with start_stallscope("run", *options) as run:
        wait_until(lambda: list(tmp_path.glob("cases/*/timeline.jsonl")))
        assert find_llama_process().is_running()
        run.kill()


def test_key_is_sent_and_never_saved(model, tmp_path, monkeypatch):
    key = "plum-orchard-77"
    command, url = llama_servers.build_command(model, "--api-key", key, "--metrics")
    options = {"url": url, "serve": shlex.join(command), "tokens": 100, "modes": "single"}
    monkeypatch.delenv("STALLSCOPE_API_KEY", raising=False)
    with pytest.raises(InputError, match=r"401.*STALLSCOPE_API_KEY"):
        api.run(out=tmp_path, **options)
    monkeypatch.setenv("STALLSCOPE_API_KEY", key)
    assert api.run(out=tmp_path, **options).report.exit_code == 0
    assert not [path for path in tmp_path.rglob("*.*") if key in path.read_text()]
