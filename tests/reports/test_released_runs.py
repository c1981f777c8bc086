"""Run directories of commit b4af57e open, replay, resume and compare."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import read_report, run_stallscope
from support.scripted_server import start_scripted_server

from stallscope.harness import open_run, run
from stallscope.harness.runner.replay import replay_run
from stallscope.reports.comparison.differences import compare_reports
from stallscope.reports.store.run_directory import RunDirectory

RELEASED_RUNS = Path(__file__).parent / "released_runs"
PROGRAMS = RELEASED_RUNS / "programs"
TIMELINE_COUNTS = {"engine-hang": 2, "crash": 4, "server-hang": 2, "command": 1, "pytest": 1}


def contains(actual, expected):
    if isinstance(expected, dict):
        return all(key in actual and contains(actual[key], expected[key]) for key in expected)
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(contains, actual, expected))
    return actual == expected


def copy_without_findings(name, tmp_path):
    """The run as it would be, had it been interrupted before its failing cases."""
    path = shutil.copytree(RELEASED_RUNS / name, tmp_path / name)
    report = read_report(path)
    for case in report["cases"]:
        if case["verdict"] != "pass":
            shutil.rmtree(path / "cases" / case["id"])
    report["cases"] = [case for case in report["cases"] if case["verdict"] == "pass"]
    (path / "report.json").write_text(json.dumps(report | {"state": "interrupted"}))
    return path


def assert_all_failures_are_known(name, new_path):
    old, new = open_run(RELEASED_RUNS / name).report, open_run(new_path).report
    comparison = compare_reports(old, new)
    known_ids = {case.id for problem in comparison.known for case in problem.cases}
    assert known_ids == {case.id for case in old.findings}
    assert (comparison.new_failures, comparison.not_checked, comparison.exit_code) == ([], [], 0)


@pytest.mark.parametrize("name", TIMELINE_COUNTS)
def test_opens_whole_and_replays_to_the_same_verdicts(name, tmp_path):
    directory = RunDirectory.open(shutil.copytree(RELEASED_RUNS / name, tmp_path / name))
    report = directory.read_report()
    assert contains(report.model_dump(mode="json"), read_report(directory.path))
    replayed = {key: value.label for key, value in replay_run(directory, report).items()}
    assert len(replayed) == TIMELINE_COUNTS[name]
    assert replayed.items() <= {case.id: case.label for case in report.cases}.items()
    directory.render_report(report)
    assert report.findings[-1].label in (directory.path / "report.md").read_text()


@pytest.mark.parametrize("name", ["engine-hang", "crash"])
def test_engine_run_resumes_and_compares_as_known(name, tmp_path):
    path = copy_without_findings(name, tmp_path)
    assert run(resume=path).report.state == "finished"
    assert_all_failures_are_known(name, path)


def test_server_run_resumes_and_compares_as_known(tmp_path):
    gauges = {"num_requests_running": 0, "num_requests_waiting": 0, "kv_cache_usage_perc": 0}

    def never_admit(handler):
        gauges["num_requests_waiting"] = 1
        try:
            handler.hold()
        finally:
            gauges["num_requests_waiting"] = 0

    def serve_metrics(handler):
        handler.answer(200, "".join(f"vllm:{name} {value}\n" for name, value in gauges.items()))

    def handle_prompt(handler):
        (never_admit if len(handler.body["prompt"]) > 8000 else type(handler).complete)(handler)

    path = copy_without_findings("server-hang", tmp_path)
    pages = {"/metrics": serve_metrics, "/health": "ok"}
    card = {"id": "tiny", "owned_by": "vllm", "max_model_len": 131072}
    with start_scripted_server(handle_prompt, pages, **card) as server:
        assert run(resume=path, url=server.url).report.state == "finished"
    assert_all_failures_are_known("server-hang", path)


def test_watched_command_compares_as_known(tmp_path):
    run_stallscope("watch", "--out", tmp_path, "--", sys.executable, "deadlock.py", cwd=PROGRAMS)
    assert_all_failures_are_known("command", tmp_path)


def test_pytest_run_compares_as_known(tmp_path):
    shutil.copy(PROGRAMS / "suite.py", tmp_path)
    command = [sys.executable, "-m", "pytest", "--stallscope", "--stallscope-out=run", "suite.py"]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert_all_failures_are_known("pytest", tmp_path / "run")
