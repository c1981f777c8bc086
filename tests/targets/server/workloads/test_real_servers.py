"""Every API and the output check, on real llama.cpp and real Ollama."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from support import llama_servers, ollama_server

from stallscope.harness import api
from stallscope.harness.runner.listener import RunListener

IS_REQUIRED = bool(os.environ.get("STALLSCOPE_REQUIRE_ALL"))
pytestmark = pytest.mark.skipif(
    not (IS_REQUIRED or (llama_servers.PROGRAM and ollama_server.PROGRAM)),
    reason="run .ci/install-servers",
)
EMBEDDING_FLAGS = ["--embeddings", "--pooling", "last", "-c", "2048", "-b", "2048", "-ub", "2048"]

# Preloaded into llama-server: the logits are NaN once a sequence is longer than 4,096 tokens.
NAN_SHIM = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
float *llama_get_logits_ith(void *context, int index) {
    float *(*get_logits)(void *, int) = dlsym(RTLD_NEXT, "llama_get_logits_ith");
    void *(*get_memory)(void *) = dlsym(RTLD_NEXT, "llama_get_memory");
    int (*get_last_position)(void *, int) = dlsym(RTLD_NEXT, "llama_memory_seq_pos_max");
    float *logits = get_logits(context, index);
    if (logits && get_last_position(get_memory(context), 0) >= 4096)
        for (int token = 0; token < 320; token++) logits[token] = NAN;
    return logits;
}
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return llama_servers.write_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server.start_ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


class StopBeforeFirstCase(RunListener):
    """Stops the process that computes: Ollama's runner, or llama-server itself."""

    def __init__(self, pid):
        self._process = psutil.Process(pid)

    def on_run_start(self, report, directory):
        self.stopped = [self._process, *self._process.children()][-1]
        self.stopped.send_signal(signal.SIGSTOP)


def run_stopped(tmp_path, url, pid, api_name):
    listener = StopBeforeFirstCase(pid)
    try:
        options = {"tokens": 500, "modes": "single", "api": api_name, "listener": listener}
        return api.run(url=url, pid=pid, out=tmp_path / "stopped", **options).report.cases[0]
    finally:
        listener.stopped.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("api_name", ["completions", "chat", "embeddings"])
def test_llama_passes_with_checked_output_and_hangs_when_stopped(tmp_path, model, api_name):
    flags = EMBEDDING_FLAGS if api_name == "embeddings" else ["--metrics"]
    with llama_servers.start_server(model, *flags) as server:
        options = {"tokens": "700", "modes": "single,decode", "api": api_name}
        single, decode = api.run(url=server.url, out=tmp_path / "run", **options).report.cases
        assert (single.verdict, single.check.rows) == ("pass", 1), single.summary
        assert decode.verdict == ("skipped" if api_name == "embeddings" else "pass")
        assert ("counted as 700 tokens" in single.summary) == (api_name == "chat")
        assert run_stopped(tmp_path, server.url, server.pid, api_name).cause == "process_stopped"


@pytest.mark.parametrize("api_name", ["completions", "chat"])
def test_ollama_passes_up_to_its_context_and_hangs_when_stopped(tmp_path, ollama, api_name):
    url, pid = ollama
    report = api.run(
        url=url, tokens="300,4K", modes="single", api=api_name, out=tmp_path / "run"
    ).report
    verdicts = {case.tokens: case.verdict for case in report.cases}
    assert verdicts == {300: "pass", ollama_server.CONTEXT_TOKENS - 1: "pass", 4096: "skipped"}
    assert "counted as 300 tokens" in report.cases[0].summary
    assert report.environment.server.name == "Ollama"
    assert run_stopped(tmp_path, url, pid, api_name).cause == "process_stopped"


def test_nan_logits_are_a_mismatch_that_shrinks_to_the_boundary(tmp_path, model, monkeypatch):
    shim = tmp_path / "shim.so"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", shim], input=NAN_SHIM, text=True, check=True
    )
    monkeypatch.setenv("LD_PRELOAD", str(shim))
    with llama_servers.start_server(model, "--metrics") as server:
        monkeypatch.delenv("LD_PRELOAD")
        run = api.run(
            url=server.url, tokens="4200", modes="single", shrink=True, out=tmp_path / "run"
        )
        (case,) = run.report.cases
        assert (case.verdict, case.minimal.outcome, case.minimal.tokens) == (
            "mismatch",
            "exact",
            4097,
        )
        script = run.folder / "cases" / case.id / "reproduce.py"
        replay = subprocess.run(
            [sys.executable, "-I", "-S", script, server.url], capture_output=True
        )
        assert (replay.returncode, b"MISMATCH" in replay.stdout) == (1, True), replay


def test_a_model_that_prefers_invalid_utf8_passes_on_llama_cpp(tmp_path):
    model = llama_servers.write_model(tmp_path / "bytes.gguf", prefers_bytes=True)
    with llama_servers.start_server(model) as server:
        run = api.run(
            url=server.url, tokens="100, 300", modes="single,decode", out=tmp_path / "run"
        )
    assert [case.verdict for case in run.report.cases] == ["pass"] * 4
