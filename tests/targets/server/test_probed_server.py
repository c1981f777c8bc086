"""A server process with the real probe: started by `--serve`, or found by its URL."""

import os
import shlex
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from support.cli import ROOT, wait_until
from support.llama_servers import find_free_port

from stallscope.harness import api
from stallscope.harness.errors import TargetError
from stallscope.harness.probe.installation import build_probe_environment
from stallscope.harness.targets.base import CaseContext, TargetConfig
from stallscope.harness.targets.factory import open_target
from stallscope.harness.targets.replay import replay_timeline
from stallscope.harness.targets.server.server import Server
from stallscope.harness.targets.server.session import start_passive_session
from stallscope.harness.targets.server.settings_reader import read_server_settings
from stallscope.harness.watchdog.monitor import monitor_session
from stallscope.scenarios.cases import expand_scenario
from stallscope.scenarios.loader import load_scenario

MODULES = {
    "vllm/__init__.py": "__version__ = '0.20.0'",
    "vllm/v1/engine/core.py": "from mock_vllm import *",
    "vllm/v1/worker/worker_base.py": "from mock_vllm import *",
    "torch.py": "class compiler:\n    is_dynamo_compiling = lambda: False",
}


@pytest.fixture
def command(tmp_path_factory, monkeypatch):
    """The server's `arguments`, their shell form `text`, and its `url`."""
    directory, port = tmp_path_factory.mktemp("modules"), find_free_port()
    for name, source in MODULES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(source)
    paths = [directory, ROOT / "tests/probe/mock_servers", ROOT / "tests"]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
    script = Path(__file__).with_name("mock_engine_server.py")
    arguments = [sys.executable, "-B", str(script), str(port)]
    return SimpleNamespace(
        arguments=arguments, text=shlex.join(arguments), url=f"http://127.0.0.1:{port}"
    )


@pytest.fixture
def process(command):
    """The server, started with the probe as a user would."""

    def is_ready():
        with suppress(httpx.HTTPError):
            return httpx.get(f"{command.url}/health", trust_env=False).is_success

    with subprocess.Popen(command.arguments, env=build_probe_environment(os.environ)) as server:
        try:
            wait_until(is_ready)
            yield server
        finally:
            server.kill()


def test_admission_stall_has_block_counts_and_the_environment(command, tmp_path):
    serve = f"{command.text} --api-key hunter2hunter2"
    run = api.run(url=command.url, serve=serve, tokens="1K,40K", modes="single", out=tmp_path)
    passed, hung = run.report.cases
    assert (passed.verdict, hung.label) == ("pass", "hang (admission_stall)")
    (pool,) = hung.evidence.pools
    assert (pool.asked, pool.free) == (5 * 160 + 320, 799)
    assert "29,185" in " ".join(hung.why)
    assert hung.evidence.series[-1].waiting == 1
    server = run.report.environment.server
    assert (server.model["model_type"], server.settings["block_size"]) == ("gemma4_text", 128)
    assert "mock_engine_server.py" in server.command
    assert "hunter2" not in (tmp_path / "report.json").read_text()
    assert replay_timeline(tmp_path / "cases" / hung.id / "timeline.jsonl").label == hung.label


def test_blocked_step_is_located_and_the_server_is_restarted(command, tmp_path):
    serve = f"{command.text} --block-layer"
    run = api.run(url=command.url, serve=serve, tokens="6K", modes="single,chunked", out=tmp_path)
    assert [case.label for case in run.report.cases] == ["hang (host_deadlock)"] * 2
    case = run.report.cases[0]
    assert (case.location.layer, case.by_timeout) == (2, False)
    assert [(rank.rank, rank.last_layer) for rank in case.evidence.ranks] == [(0, 1)]


def test_target_gives_the_limits_and_restarts_with_other_flags(command, tmp_path):
    context = CaseContext(tmp_path, collects_evidence=False)
    settings = load_scenario("default", {"tokens": ["40K"], "modes": ["single"]}).on_gpu
    (case,) = expand_scenario(settings)
    with open_target(TargetConfig(url=command.url, serve=command.text)) as target:
        limits = target.read_limits(settings)
        assert (limits.max_request_tokens, limits.block_tokens) == (73728, 128)
        assert target.run_case(case, context).cause == "admission_stall"
        assert target.predict_boundary() == 29_185
        target.reset_state(context)
        assert target.read_idle_kv_usage() == 0
        with pytest.raises(TargetError, match="unrecognized arguments: --unknown"):
            target.restart(context, "--unknown")
        target.restart(context)
        assert target.run_case(case, context).cause == "admission_stall"


def test_passive_session_finds_another_clients_stall_and_the_recovery(command, process, tmp_path):
    body = {"prompt": [200] * 31_000, "max_tokens": 1}

    def feed_sample():
        session.detector.process_sample(session.read_sample(1))
        return session.detector.status

    with (
        Server(TargetConfig(url=command.url)) as server,
        start_passive_session(server, CaseContext(tmp_path)) as session,
    ):
        assert server.tree.root.pid == process.pid
        assert feed_sample() == "idle"
        with pytest.raises(httpx.ReadTimeout), httpx.Client(trust_env=False) as client:
            results = []
            monitor = threading.Thread(
                target=lambda: results.extend(monitor_session(session, threading.Event())),
                daemon=True,
            )
            monitor.start()
            client.post(f"{command.url}/v1/completions", json=body, timeout=4)
        monitor.join(60)
        assert results[-1].cause == "admission_stall"
        assert [span.prompt_tokens for span in results[-1].evidence.requests] == [31_000]
        wait_until(lambda: feed_sample() == "idle")
        assert not session.sampler.has_seen_work
        session.send_check_request()
        wait_until(lambda: feed_sample() and session.sampler.has_seen_work)


@pytest.mark.parametrize("has_url", [True, False])
def test_settings_are_read_by_url_or_pid(command, process, has_url):
    settings = read_server_settings(*(command.url, None) if has_url else (None, process.pid))
    assert (settings.block_size, settings.step_tokens) == (128, 2048)
    assert settings.model_config["model_type"] == "gemma4_text"
    assert list(settings.command_line) == command.arguments
