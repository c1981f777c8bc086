"""`monitor` on real llama.cpp."""

import os
import shlex
import signal
import subprocess
import zipfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from support import llama_servers
from support.cli import read_report, run_stallscope, start_stallscope, wait_until

from stallscope.harness import report

pytestmark = pytest.mark.skipif(not llama_servers.PROGRAM, reason="needs llama-server")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return llama_servers.write_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture
def server(model, tmp_path):
    source, library = Path(__file__).with_name("block_decode.c"), tmp_path / "block_decode.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_PRELOAD", str(library))
        patch.setenv("BLOCK_FILE", str(tmp_path / "block"))
        with llama_servers.start_server(model, "--metrics") as process:
            patch.undo()
            yield process


@contextmanager
def start_decoding(url):
    body = {"prompt": [300] * 8, "max_tokens": 30000, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, trust_env=False) as response:
        lines = response.iter_lines()
        next(lines)
        yield


def test_a_blocked_decode_is_one_incident_with_one_hook_run(server, start_monitor, tmp_path):
    hook = (
        f'echo "$STALLSCOPE_INCIDENT $STALLSCOPE_CAUSE $STALLSCOPE_SERVER_PID" >> {tmp_path}/hook'
    )
    with start_monitor(server.url, pid=server.pid, on_hang=hook) as running:
        running.wait_for_event("idle")
        assert running.get("/healthz").status_code == 200
        with start_decoding(server.url):
            (tmp_path / "block").touch()
            wait_until(lambda: running.get("/healthz").status_code == 503, 40)
            (case,) = read_report(tmp_path / "run")["cases"]
            running.wait_for_event("the hook exited with code 0")
            metrics = running.get("/metrics").text
        (tmp_path / "block").unlink()
        running.wait_for_event("recovered")
        assert running.get("/healthz").status_code == 200
    assert (case["verdict"], case["cause"]) == ("hang", "host_deadlock")
    assert case["evidence"]["waits"] and case["evidence"]["series"]
    assert 'stallscope_incidents_total{cause="host_deadlock",verdict="hang"} 1.0' in metrics
    assert (tmp_path / "hook").read_text() == f"incident-0001 host_deadlock {server.pid}\n"
    assert [case.id for case in running.future.result().report.cases] == ["incident-0001"]
    assert report(tmp_path / "run").diagnoses["incident-0001"].label == "hang (host_deadlock)"


def test_once_distinguishes_healthy_from_blocked_and_stopped(server, tmp_path):
    def diagnose(name):
        options = ["--url", server.url, "--pid", server.pid, "--out", tmp_path / name]
        completed = run_stallscope("monitor", "--once", *options)
        (case,) = read_report(tmp_path / name)["cases"]
        return completed.returncode, case["cause"]

    assert diagnose("idle") == (0, None)
    with start_decoding(server.url):
        (tmp_path / "block").touch()
        assert diagnose("blocked") == (1, "host_deadlock")
    (tmp_path / "block").unlink()
    server.send_signal(signal.SIGSTOP)
    assert diagnose("stopped") == (1, "process_stopped")
    with zipfile.ZipFile(tmp_path / "blocked/bundle.zip") as bundle:
        assert "cases/incident-0001/timeline.jsonl" in bundle.namelist()


def test_serve_restarts_a_killed_server_and_stops_it_at_the_end(model, tmp_path):
    command, url = llama_servers.build_command(model, "--metrics")
    serve = f"echo $$ > {tmp_path}/pid; exec {shlex.join(command)}"
    arguments = ["monitor", "--url", url, "--serve", serve, "--out", tmp_path / "run"]
    variables = {"PYTHONPROFILEIMPORTTIME": "1"}
    with (
        (tmp_path / "log").open("w") as log,
        start_stallscope(*arguments, env=variables, stdout=log, stderr=log) as process,
    ):
        wait_until(lambda: " idle" in (tmp_path / "log").read_text())
        with start_decoding(url):
            wait_until(lambda: " busy, 1 running" in (tmp_path / "log").read_text())
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
        wait_until(lambda: "restarted: llama.cpp" in (tmp_path / "log").read_text())
        process.terminate()
        assert process.wait() == 1
    output = (tmp_path / "log").read_text()
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "httpx" in imported
    assert not imported & {"torch", "triton", "numpy"}
    assert "listening" in output
    assert [case["verdict"] for case in read_report(tmp_path / "run")["cases"]] == ["crash"]
