import json
import shutil
import signal
import subprocess
import sys
import threading

import pytest
from support.cli import ROOT, read_report, run_stallscope, start_stallscope, wait_until

from stallscope.harness import api
from stallscope.harness.runner.listener import RunListener
from stallscope.harness.targets.engine.target import EngineTarget
from stallscope.scenarios.errors import InputError

pytestmark = pytest.mark.usefixtures("shared_cpu_target")

SMALL = {"model": "tiny", "tokens": "17,33", "modes": "single", "device": "cpu"}
LONG_RUN = ["--model", "tiny", "--tokens", "17,1M", "--modes", "chunked", "--device", "cpu"]


class StopAfterOne(RunListener):
    def on_case_end(self, case):
        raise KeyboardInterrupt


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("existing")
    with pytest.raises(KeyboardInterrupt):
        api.run(out=directory, listener=StopAfterOne(), **SMALL)
    return directory


@pytest.fixture
def interrupted_run(original_run, tmp_path):
    return shutil.copytree(original_run, tmp_path / "run")


def edit_report(directory, change):
    report = read_report(directory)
    change(report)
    (directory / "report.json").write_text(json.dumps(report))


@pytest.mark.exhaustive
def test_random_kills():
    command = [sys.executable, ROOT / "benchmarks/kill_and_resume.py", "--kills", "3"]
    # Where the system allows it, other programs' files are kept out of the check for leftovers.
    own_shm = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"]
    if shutil.which("unshare") and not subprocess.run([*own_shm, "true"]).returncode:
        command = [*own_shm, *command]
    process = subprocess.run(command, capture_output=True, text=True)
    assert "3 of 3 kills were survived" in process.stdout, process.stdout + process.stderr


def test_a_live_run_keeps_its_directory_and_sigterm_leaves_a_report(tmp_path):
    directory = tmp_path / "run"
    with start_stallscope("run", *LONG_RUN, "--out", directory) as process:
        wait_until(lambda: len(list(directory.glob("cases/*"))) == 2)
        second = run_stallscope("run", "--resume", directory)
        process.send_signal(signal.SIGTERM)
        out, _ = process.communicate()
    assert second.returncode == 2
    assert "in use by a run that is still going" in second.stderr
    report = read_report(directory)
    assert (process.returncode, report["state"], len(report["cases"])) == (3, "interrupted", 1)
    assert "stallscope run --resume" in out


def test_the_budget_ends_a_case_without_judging_it(tmp_path):
    process = run_stallscope("run", *LONG_RUN, "--budget", 5, "--out", tmp_path)
    report = read_report(tmp_path)
    assert (process.returncode, report["state"]) == (3, "interrupted")
    assert [case["verdict"] for case in report["cases"]] in ([], ["pass"])
    assert "Stopped early: the budget of 5 s ran out." in report["notes"]


def test_a_case_file_counts_although_the_report_missed_it(interrupted_run):
    def make_stale(report):
        report["cases"].clear()
        report["notes"].append("Stopped early: the budget of 5 s ran out.")
        report["environment"]["versions"]["torch"] = "1.0"

    (saved_case,) = read_report(interrupted_run)["cases"]
    edit_report(interrupted_run, make_stale)
    report = api.run(resume=interrupted_run, **SMALL).report
    assert (report.state, report.verdict_summary) == ("finished", "2 pass")
    assert read_report(interrupted_run)["cases"][0] == saved_case
    assert "(was 1.0)" in report.notes[-1]
    assert not any("budget" in note for note in report.notes)
    assert api.run(resume=interrupted_run).report.cases == report.cases


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (SMALL | {"tokens": "17,34"}, "planned with other cases"),
        ({"shard": "1/2"}, "does not hold that shard"),
        ({"out": "elsewhere"}, "stays in its own directory"),
    ],
)
def test_a_resume_with_other_options_is_refused(interrupted_run, options, message):
    before = read_report(interrupted_run)
    with pytest.raises(InputError, match=message):
        api.run(resume=interrupted_run, **options)
    assert read_report(interrupted_run) == before


def test_a_command_in_the_directory_is_never_run(interrupted_run):
    plan = json.loads((interrupted_run / "plan.json").read_text())
    plan["target"] |= {"url": "unix:nowhere", "serve": f"touch {interrupted_run}/ran"}
    (interrupted_run / "plan.json").write_text(json.dumps(plan))
    with pytest.raises(InputError, match="name the server again"):
        api.run(resume=interrupted_run)
    assert not (interrupted_run / "ran").exists()


def test_a_damaged_case_file_is_named(interrupted_run):
    edit_report(interrupted_run, lambda report: report["cases"].clear())
    next(interrupted_run.glob("cases/*/case.json")).write_text("{")
    with pytest.raises(InputError, match=r"case\.json is damaged"):
        api.run(resume=interrupted_run)


def test_nothing_is_overwritten(interrupted_run, tmp_path):
    with pytest.raises(InputError, match="already holds a run"):
        api.run(out=interrupted_run, **SMALL)
    (tmp_path / "plan.json").write_text("user data")
    with pytest.raises(InputError, match="not ours"):
        api.run(out=tmp_path, **SMALL)
    assert (tmp_path / "plan.json").read_text() == "user data"


def test_a_worker_exit_just_before_cancellation_is_no_crash(tmp_path, monkeypatch):
    cancellation, run_case = threading.Event(), EngineTarget.run_case

    def run_then_cancel(*arguments):
        result = run_case(*arguments)
        cancellation.set()
        return result

    monkeypatch.setattr(EngineTarget, "run_case", run_then_cancel)
    report = api.run("worker-killed", device="cpu", out=tmp_path, cancellation=cancellation).report
    assert (report.state, report.findings) == ("interrupted", [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (SMALL | {"tokens": "17,65"}, "planned with other cases"),
        ({"device": "cuda:1"}, "planned with --device cpu, not cuda"),
        ({"backend": "sdpa"}, "planned with --backend none, not sdpa"),
        ({"stall_after": "1m"}, "planned with --stall-after its default, not 60"),
        ({"url": "http://127.0.0.1:1"}, "not on a server"),
    ],
)
def test_a_finished_run_refuses_other_options(interrupted_run, options, message):
    plan = json.loads((interrupted_run / "plan.json").read_text())
    (interrupted_run / "plan.json").write_text(json.dumps(plan | {"cases": plan["cases"][:1]}))
    edit_report(interrupted_run, lambda report: report.update(planned=1, state="finished"))
    assert api.run(resume=interrupted_run).report.exit_code == 0
    with pytest.raises(InputError, match=message):
        api.run(resume=interrupted_run, **options)


def test_a_saved_back_end_is_imported_only_when_named_again(interrupted_run, tmp_path):
    (tmp_path / "saved_backend.py").write_text(
        "open('imported', 'w').close()\ndef attend(call):\n    raise KeyError('called')\n"
    )
    plan = json.loads((interrupted_run / "plan.json").read_text())
    plan["scenarios"]["default"]["settings"]["backend"] = "saved_backend:attend"
    (interrupted_run / "plan.json").write_text(json.dumps(plan))
    process = run_stallscope("run", "--resume", interrupted_run, cwd=tmp_path)
    assert (process.returncode, (tmp_path / "imported").exists()) == (2, False)
    assert "add --backend saved_backend:attend" in process.stderr
    arguments = ["--resume", interrupted_run, "--backend", "saved_backend:attend"]
    assert "KeyError: 'called'" in run_stallscope("run", *arguments, cwd=tmp_path).stdout
