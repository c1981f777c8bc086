"""Runs mock servers with the probe, in processes that execute the statements a test sends."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from stallscope.harness.probe.installation import build_probe_environment
from stallscope.harness.watchdog.samplers.probe.reader import ProbeReader

MODULES = {
    "vllm/__init__.py": "__version__ = '0.20.0'",
    "vllm/v1/engine/core.py": "from mock_vllm import *",
    "vllm/v1/worker/worker_base.py": "from mock_vllm import *",
    "sglang/__init__.py": "__version__ = '0.5.17'",
    "sglang/srt/managers/scheduler.py": "from mock_sglang import *",
    "sglang/srt/managers/schedule_policy.py": "from mock_sglang import *",
    "torch.py": "class compiler:\n    is_dynamo_compiling = lambda: False",
    "triton/runtime/build.py": "def _build(on_call): on_call()",
    "triton/__init__.py": "",
}
# `block()` executes statements from within a server function, until `resume`.
INTERPRETER = """
import os, sys, time
def block(*_):
    print("ok", flush=True)
    for line in sys.stdin:
        if line == "resume\\n":
            return
        exec(eval(line), globals())
        print("ok", flush=True)
block()
"""
VLLM_IMPORTS = "import torch, vllm.v1.worker.worker_base; from vllm.v1.engine.core import *"
SGLANG_IMPORTS = (
    "import torch, sglang.srt.managers.schedule_policy; from sglang.srt.managers.scheduler import *"
)


class MockServer:
    def __init__(self, module_directory, arguments):
        paths = f"{module_directory}:{Path(__file__).parent / 'mock_servers'}"
        self.process = subprocess.Popen(
            [os.environ.get("PROBE_TEST_PYTHON", sys.executable), "-Bc", INTERPRETER, *arguments],
            env=build_probe_environment(os.environ | {"PYTHONPATH": paths}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.reader = ProbeReader.from_pid(self.process.pid)
        assert self.process.stdout.readline() == "ok\n"

    def execute(self, *statements):
        """Returns once each statement has ended or has called `block`."""
        for statement in statements:
            print(statement if statement == "resume" else repr(statement), file=self.process.stdin)
            self.process.stdin.flush()
            assert self.process.stdout.readline() == "ok\n", f"{statement} raised an exception"
        return self


@pytest.fixture
def start_server(tmp_path):
    for name, source in MODULES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    servers = []

    def start(kind, *statements, arguments=()):
        servers.append(MockServer(tmp_path, arguments))
        return servers[-1].execute(
            {"vllm": VLLM_IMPORTS, "sglang": SGLANG_IMPORTS}[kind], *statements
        )

    yield start
    for server in servers:
        server.reader.close()
        server.process.kill()
        server.process.__exit__(None, None, None)


@pytest.fixture
def vllm(start_server):
    return start_server("vllm", "core = EngineCore(); scheduler = core.scheduler")


@pytest.fixture
def sglang(start_server):
    return start_server("sglang", "scheduler = Scheduler()")
