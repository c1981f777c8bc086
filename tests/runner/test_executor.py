"""Real workers on the CPU. Only failures of GPUs and nodes are injected."""

import signal
from contextlib import ExitStack
from functools import cache

import pytest
from support.cli import read_report, start_stallscope, wait_until

from stallscope.harness import api
from stallscope.harness.runner import executor, health
from stallscope.harness.runner.pools import local
from stallscope.harness.runner.pools.base import TargetLostError
from stallscope.harness.targets.base import Target
from stallscope.harness.targets.engine.target import EngineTarget


class ProxyTarget(Target):
    """Applies `change` to each case before a real worker runs it."""

    capabilities = EngineTarget.capabilities
    gpu_count = 2

    def __init__(self, target, change):
        self.environment, self._target, self._change = target.environment, target, change

    def run_case(self, case, context):
        return self._target.run_case(self._change(self, case), context)

    def close(self):
        pass


@pytest.fixture(scope="module")
def get_real_target():
    """One target for each device name, shared by the tests so that torch is imported once."""
    with ExitStack() as targets:
        yield cache(lambda device: targets.enter_context(EngineTarget("cpu")))


@pytest.fixture
def install_proxy(get_real_target, monkeypatch):
    def install(change, device="cpu"):
        def open_proxy(config, *_):
            name = config.device.replace("auto", "cuda:0")
            target = ProxyTarget(get_real_target(name.replace("cuda:0", "cpu")), change)
            target.name = name
            target.environment.device = device
            return target

        monkeypatch.setattr(local, "open_target", open_proxy)

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return install


def test_a_gpu_that_fails_its_health_check_gets_no_more_cases(install_proxy, tmp_path):
    scenarios_by_device = {"cuda:0": [], "cuda:1": []}

    def break_first_gpu(target, case):
        scenarios_by_device[target.name].append(case.scenario)
        if target.name == "cuda:1":
            wait_until(lambda: health.SCENARIO_NAME in scenarios_by_device["cuda:0"])
            return case
        return case.model_copy(update={"fault": "kernel-barrier", "tokens": 4097})

    install_proxy(break_first_gpu, device="cuda")
    report = api.run(model="tiny", tokens="17,33,65", out=tmp_path).report
    assert list(scenarios_by_device.values()) == [
        ["default", health.SCENARIO_NAME],
        ["default"] * 11,
    ]
    assert sorted(case.verdict for case in report.cases) == ["hang"] + ["pass"] * 11
    assert [case.tokens for case in report.cases] == [17] * 4 + [33] * 4 + [65] * 4
    assert "cuda:0 gets no more cases" in report.notes[-1]
    compared_modes = [case.check.compared_with for case in report.cases[:4]]
    assert compared_modes == [None, "single", "single", "single"]


def test_the_only_device_fails_its_health_check(install_proxy, tmp_path):
    install_proxy(
        lambda _, case: case.model_copy(update={"fault": "kernel-barrier", "tokens": 4097})
    )
    report = api.run(model="tiny", tokens="17", device="cpu", out=tmp_path).report
    assert (report.state, report.verdict_summary) == ("interrupted", "1 hang, 3 not run")
    assert report.notes[-1] == "Stopped early: no working device is left."


def test_a_case_that_always_loses_its_node_is_inconclusive(install_proxy, tmp_path):
    attempts = []

    def lose_node(_, case):
        if case.tokens == 17:
            attempts.append(case.id)
            raise TargetLostError("its node was lost")
        return case

    install_proxy(lose_node)
    report = api.run(
        model="tiny", tokens="17,33", modes="single", device="cpu", out=tmp_path
    ).report
    assert [case.verdict for case in report.cases] == ["inconclusive", "pass"]
    assert len(attempts) == executor.MAX_ATTEMPTS


def test_ctrl_c_stops_every_worker(tmp_path):
    arguments = [
        "--model",
        "tiny",
        "--tokens",
        "1M,1M+1",
        "--modes",
        "chunked",
        "--device",
        "cpu,cpu",
    ]
    with start_stallscope(
        "run", *arguments, "--out", tmp_path, env={"OMP_NUM_THREADS": "1"}
    ) as process:
        wait_until(lambda: len(list(tmp_path.glob("cases/*"))) == 2)
        process.send_signal(signal.SIGINT)
        process.communicate()
    report = read_report(tmp_path)
    assert (process.returncode, report["state"], report["cases"]) == (3, "interrupted", [])
