import json
import os
import shlex
import signal
import subprocess
import sys
from functools import partial

import jsonschema
import pytest
from support.cli import ROOT, read_report, run_stallscope, start_stallscope, wait_until


@pytest.fixture(scope="module")
def hang_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hung")
    names = ("swa-admission", "kernel-barrier", "lock-order")
    return directory, run_stallscope("run", *names, "--device", "cpu", "--out", directory)


def test_single_hangs_where_incremental_passes_and_the_run_continues(hang_run):
    directory, process = hang_run
    assert process.returncode == 1
    assert "\x1b" not in process.stdout
    assert [
        (case["mode"], case["verdict"], case["cause"]) for case in read_report(directory)["cases"]
    ] == [
        ("incremental", "pass", None),
        ("single", "hang", "admission_stall"),
        ("incremental", "pass", None),
        ("single", "hang", "kernel_spin"),
        ("chunked", "hang", "host_deadlock"),
    ]


def test_the_report_fits_the_published_schema(hang_run):
    schema = json.loads((ROOT / "docs" / "report.schema.json").read_bytes())
    jsonschema.validate(read_report(hang_run[0]), schema)


def test_the_first_lines_give_verdict_cause_and_location(hang_run):
    first_lines = "\n".join((hang_run[0] / "report.md").read_text().splitlines()[:8])
    assert "hang (admission_stall)" in first_lines
    assert "needs 257 blocks, and 193 are free" in first_lines
    assert "layer 5, kernel cpu_paged_attention, query row 4,096, KV tile 4" in first_lines


def test_a_deadlock_shows_each_thread_and_its_wait(hang_run):
    evidence = read_report(hang_run[0])["cases"][-1]["evidence"]
    innermost = {thread["frames"][0].split()[0] for thread in evidence["stacks"][0]["threads"]}
    assert {name.rpartition(".")[2] for name in innermost} == {
        "take_locks_in_both_orders",
        "log_statistics",
    }
    assert sum("futex" in wait["wait"] for wait in evidence["waits"]) >= 2
    assert evidence["steps"][-1]["chunks"] == [[0, 2049, 4097]]


def test_a_timeline_never_names_the_fault(hang_run):
    timelines = [path.read_text() for path in hang_run[0].glob("cases/*/timeline.jsonl")]
    assert len(timelines) == 5
    for word in ("fault", "swa-admission", "barrier", "lock-order"):
        assert not any(word in timeline for timeline in timelines)


def test_report_replays_the_timelines(hang_run):
    process = run_stallscope("report", hang_run[0])
    assert (process.returncode, "Replayed 5 timelines: none differ" in process.stdout) == (
        1,
        True,
    )


def test_report_notices_a_verdict_that_its_timeline_does_not_support(hang_run, tmp_path):
    subprocess.run(["cp", "-r", hang_run[0], tmp_path / "copy"], check=True)
    saved = tmp_path / "copy" / "report.json"
    saved.write_text(saved.read_text().replace('"admission_stall"', '"livelock"'))
    output = run_stallscope("report", saved).stdout
    assert "saved as hang (livelock), but replays as hang (admission_stall)" in output


def test_the_rerun_command_gives_the_same_case(hang_run, tmp_path):
    original_case = read_report(hang_run[0])["cases"][3]
    run_stallscope(*shlex.split(original_case["rerun"])[1:], "--out", tmp_path)
    (rerun_case,) = read_report(tmp_path)["cases"]
    assert (rerun_case["id"], rerun_case["location"]) == (
        original_case["id"],
        original_case["location"],
    )


def test_an_existing_run_is_never_overwritten(hang_run):
    before = read_report(hang_run[0])
    process = run_stallscope("run", "--out", hang_run[0])
    assert (process.returncode, "never overwritten" in process.stderr) == (2, True)
    assert read_report(hang_run[0]) == before


def test_stacks_come_from_faulthandler_where_py_spy_is_refused(tmp_path):
    fake_py_spy = tmp_path / "py-spy"
    fake_py_spy.write_text("#!/bin/sh\necho 'Permission Denied' >&2; exit 1")
    fake_py_spy.chmod(0o755)
    script = (
        "import sysconfig, sys; from stallscope.harness import run;"
        "real = sysconfig.get_path;"
        "sysconfig.get_path = lambda key, *a: sys.argv[1] if key == 'scripts' else real(key, *a);"
        "run('native-lock', device='cpu', out=sys.argv[1] + '/run')"
    )
    subprocess.run([sys.executable, "-P", "-c", script, tmp_path], check=True)
    (case,) = read_report(tmp_path / "run")["cases"]
    assert case["evidence"]["stacks"][0]["tool"] == "faulthandler"
    assert case["location"]["source"].startswith("lock_native_mutex_twice")
    assert "Permission Denied" in case["evidence"]["missing"]["native stack"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tokens", "4Q"], "tokens: '4Q' is not a length"),
        (["--modes", "singel"], "modes: unknown mode 'singel'; did you mean 'single'?"),
        (["--model", "gemma4-31b"], "did you mean 'gemma-4-31b'?"),
        (["--fault", "lockorder"], "fault: unknown fault"),
        (["--tensor-parallel", "7"], "tensor_parallel"),
        (["--device", "tpu"], "--device"),
        (["--pid", "1"], "need --url"),
        (["swa-admision"], "did you mean 'swa-admission'?"),
        (["absent.yaml"], "absent.yaml: No such file"),
        (["--out", "/dev/null/run"], "--out"),
    ],
)
def test_bad_input_is_refused_before_any_worker_starts(tmp_path, arguments, message):
    (tmp_path / "torch.py").write_text(f"open({str(tmp_path / 'started')!r}, 'w')")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    process = run_stallscope("run", *arguments, cwd=tmp_path, env={"PYTHONPATH": path})
    assert (process.returncode, message in process.stderr) == (2, True), process.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["torch.py"]


def test_an_absent_gpu_is_bad_input(tmp_path):
    process = run_stallscope("run", "--device", "cuda:99", "--out", tmp_path / "run")
    assert (process.returncode, "there is no cuda:99" in process.stderr) == (2, True)


def test_a_worker_that_cannot_start_is_explained(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudart is missing')")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    process = run_stallscope("run", cwd=tmp_path, env={"PYTHONPATH": path})
    assert (process.returncode, "libcudart is missing" in process.stderr) == (3, True)


def test_nothing_that_ran_is_exit_3_and_a_budget_is_never_a_hang(tmp_path):
    options = ["--device", "cpu", "--model", "embeddinggemma-2", "--tokens", "16K"]
    process = run_stallscope("run", *options, "--case-budget", "0.5", "--out", tmp_path)
    verdicts = [case["verdict"] for case in read_report(tmp_path)["cases"]]
    assert (process.returncode, verdicts) == (3, ["over_budget", "skipped", "skipped", "skipped"])


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_supervisor_that_is_signalled_leaves_a_valid_report_and_no_process(
    tmp_path, signal_number
):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    arguments = ["--device", "cpu", "--tokens", "256K", "--out", tmp_path / "run"]
    # A shell starts background jobs, as these tests may be, with Ctrl-C ignored.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with start_stallscope(
        "run", *arguments, env={"TMPDIR": str(scratch)}, preexec_fn=restore_sigint
    ) as process:
        wait_until(lambda: any(tmp_path.glob("run/cases/*/timeline.jsonl")))
        process.send_signal(signal_number)
        process.wait(60)
    wait_until(lambda: not any(scratch.glob("stallscope*")))
    killed = signal_number == signal.SIGKILL
    assert process.returncode == (-9 if killed else 3)
    assert read_report(tmp_path / "run")["state"] == ("running" if killed else "interrupted")


@pytest.mark.parametrize(
    ("options", "cases"),
    [
        (["--layers", "1"], 8),
        (["--modes", "decode"], 2),
        pytest.param([], 8, marks=pytest.mark.exhaustive),
    ],
)
def test_the_default_suite_passes_on_a_cpu_and_says_what_it_runs(tmp_path, options, cases):
    process = run_stallscope("run", "--device", "cpu", *options, "--out", tmp_path)
    assert process.returncode == 0
    assert "runs tiny at 4K+1, 64K+1" in process.stdout
    assert [case["verdict"] for case in read_report(tmp_path)["cases"]] == ["pass"] * cases


def test_list_shows_suites_reproductions_and_models():
    output = run_stallscope("list").stdout
    assert all(name in output for name in ("default", "swa-admission", "gemma-4-31b"))


def test_it_runs_with_its_standard_streams_closed(tmp_path):
    options = ["--device", "cpu", "--tokens", "300", "--modes", "single", "--out", tmp_path]
    process = run_stallscope("run", *options, preexec_fn=lambda: os.closerange(0, 3))
    assert (process.returncode, read_report(tmp_path)["cases"][0]["verdict"]) == (0, "pass")
