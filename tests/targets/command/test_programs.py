"""Real uninstrumented programs. They mostly sleep, so several are watched at once."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cli import read_report, run_stallscope
from support.healthy_programs import HEALTHY
from support.stuck_programs import STUCK
from support.watch_programs import start_external_process

from stallscope.harness.targets.replay import replay_timeline


def watch_program(program, directory):
    command = [
        "watch",
        "--out",
        "run",
        "--kill-after",
        "0.2",
        "--",
        *program.build_command(directory),
    ]
    with start_external_process(program, directory) as external:
        try:
            completed = run_stallscope(
                *command, cwd=directory, stdin=external.stdout, process_group=0
            )
        finally:
            external.kill()
    (case,) = read_report(directory / "run")["cases"]
    return completed, case, replay_timeline(directory / "run/cases/watch/timeline.jsonl")


@pytest.fixture(scope="module")
def watched(request, tmp_path_factory):
    selected_names = [
        item.callspec.params["name"] for item in request.session.items if item.path == request.path
    ]
    with ThreadPoolExecutor(4) as pool:
        yield {
            name: pool.submit(
                watch_program, (STUCK | HEALTHY)[name], tmp_path_factory.mktemp("program")
            )
            for name in selected_names
        }


@pytest.mark.parametrize("name", STUCK)
def test_a_stuck_program_is_proven_deadlocked_and_terminated(watched, name):
    completed, case, replayed = watched[name].result()
    assert (completed.returncode, case["verdict"], case["cause"]) == (1, "hang", "host_deadlock")
    assert "Proven deadlock" in completed.stderr
    assert case["evidence"]["waits"]
    assert (replayed.label, replayed.summary) == ("hang (host_deadlock)", case["summary"])


@pytest.mark.parametrize("name", HEALTHY)
def test_a_quiet_program_runs_to_its_end(watched, name):
    completed, case, replayed = watched[name].result()
    assert (completed.returncode, case["verdict"], replayed.verdict) == (0, "pass", "pass"), (
        completed.stderr
    )
