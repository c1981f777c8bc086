"""Declared progress, snapshots, running processes and ranks."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from support.cli import ROOT, read_report, run_stallscope, start_stallscope, wait_until
from support.watch_programs import build_python_command

from stallscope.harness.probe.installation import PAYLOAD_DIRECTORY
from stallscope.harness.targets.command.progress_matcher import (
    ProgressMatcher,
    compile_progress_pattern,
)
from stallscope.harness.targets.replay import replay_timeline


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def build_arguments(options, *command):
    return ["watch", "--out", "run", *options.split(), *(["--", *command] if command else [])]


def read_case():
    return (
        next(iter(read_report("run")["cases"]), None)
        if os.path.lexists("run/report.json")
        else None
    )


@contextmanager
def start_program(source):
    with subprocess.Popen(build_python_command(source), stdin=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("options", "source"),
    [
        ("--stall-after 1", "print(1)\nwhile True: pass"),
        (
            r"--stall-after 1 --progress step.(?P<done>\d+)",
            "print('step 1')\nwhile True: print('step 2'); time.sleep(0.1)",
        ),
        (
            "--stall-after 1 --progress step",
            "print('step')\nwhile True: print('retrying' * 100)",
        ),
        (
            "--stall-after 1",
            "from stallscope.harness import progress\nprogress()\n"
            "while True: print('waiting'); time.sleep(0.1)",
        ),
    ],
    ids=["output", "repeated-step", "flood", "call"],
)
def test_a_declared_signal_that_stops_is_a_hang(tmp_path, options, source):
    completed = run_stallscope(
        *build_arguments(options, *build_python_command(source)), stdout=subprocess.DEVNULL
    )
    assert (completed.returncode, read_case()["verdict"]) == (1, "hang")
    assert read_case()["cause"] == "host_spin"
    assert read_case()["evidence"]["log_tail"]
    assert (
        replay_timeline(tmp_path / "run/cases/watch/timeline.jsonl").cause == read_case()["cause"]
    )


@pytest.mark.parametrize(
    ("options", "command"),
    [
        # Into a pipe, sed would hold its output back until the end.
        (
            "--progress step",
            ["sh", "-c", "for n in $(seq 15); do echo $n; sleep .2; done | sed s/^/step/"],
        ),
        ("--progress never", ["sleep", "3"]),
        (
            "",
            build_python_command(
                "work = 'from stallscope.harness import progress; import time\\n"
                "for _ in range(30): progress(); time.sleep(0.1)'\n"
                "subprocess.run([sys.executable, '-c', work])"
            ),
        ),
        ("", build_python_command("loaded = [(b'x' * 2**20, time.sleep(0.1)) for _ in range(30)]")),
    ],
    ids=["buffered", "never-matched", "call-in-a-child", "loading"],
)
def test_a_signal_that_has_not_stopped_kills_nothing(options, command):
    completed = run_stallscope(
        *build_arguments(f"--stall-after 2 {options}", "sh", "-c", 'echo step; "$@"', "-", *command)
    )
    assert (completed.returncode, read_case()["verdict"]) == (0, "pass"), completed.stderr


def test_a_slow_reader_is_not_the_commands_stall():
    with start_stallscope(
        *build_arguments("--stall-after 1", "head", "-c", "2000000", "/dev/zero")
    ) as process:
        time.sleep(3)
        assert len(process.communicate()[0]) == 2000000
    assert (process.returncode, read_case()["verdict"]) == (0, "pass")


def test_a_stopped_command_is_left_to_be_resumed():
    script = "echo $$; kill -STOP $$; echo resumed"
    with start_stallscope(
        *build_arguments("--stall-after 1 --snapshot-after 2", "sh", "-c", script)
    ) as process:
        pid = int(process.stdout.readline())
        assert "is stopped" in wait_until(read_case)["summary"]
        os.kill(pid, signal.SIGCONT)
        assert process.communicate()[0] == "resumed\n"


def test_a_suspended_job_has_not_stalled():
    source = "for _ in range(20): print(); time.sleep(0.1)"
    with start_stallscope(
        *build_arguments("--stall-after 2", *build_python_command(source)), process_group=0
    ) as process:
        wait_until(lambda: os.path.lexists("run/report.json"))
        os.killpg(process.pid, signal.SIGSTOP)
        time.sleep(2.5)
        os.killpg(process.pid, signal.SIGCONT)
        process.communicate()
    assert (process.returncode, read_case()["verdict"]) == (0, "pass")


def test_silence_gets_a_snapshot_and_the_command_runs_on():
    source = "def ask(): return input()\nprint(ask())"
    with start_stallscope(
        *build_arguments("--snapshot-after 1", *build_python_command(source)), stdin=-1
    ) as process:
        snapshot = wait_until(read_case)
        out, err = process.communicate("answer\n")
    assert snapshot["verdict"] == "inconclusive"
    assert any("pipe" in line and "no proof" in line for line in snapshot["why"])
    assert (process.returncode, out, "It is left running" in err) == (0, "answer\n", True)
    assert (read_case()["verdict"], bool(read_case()["evidence"]["waits"])) == ("pass", True)
    assert run_stallscope("report", "run").returncode == 0


def test_a_process_whose_waits_cannot_be_read_is_not_killed():
    source = "ctypes.CDLL(None).prctl(4, 0); held.acquire()"  # PR_SET_DUMPABLE
    drop_capabilities = ["setpriv", "--bounding-set=-all"] * (os.geteuid() == 0)
    command = [
        *drop_capabilities,
        sys.executable,
        "-P",
        "-c",
        "import stallscope.harness.cli as c; c.main()",
    ]
    with subprocess.Popen(
        [*command, *build_arguments("--snapshot-after 3", *build_python_command(source))]
    ) as process:
        try:
            snapshot = wait_until(read_case)
            assert "may not trace it" in " ".join(snapshot["why"])
            assert "not readable" not in str(snapshot.get("location"))
            assert process.poll() is None
        finally:
            process.terminate()
    assert process.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("options", "source"), [("", "held.acquire()"), ("--stall-after 1", "time.sleep(600)")]
)
def test_a_running_process_is_reported_and_never_killed(options, source):
    with start_program(source) as process:
        completed = run_stallscope(*build_arguments(f"--pid {process.pid} {options}"))
        assert process.poll() is None
    assert (completed.returncode, read_case()["cause"]) == (1, "host_deadlock")


def test_a_running_process_is_watched_to_its_end():
    with start_program("sys.stdin.read()") as process:
        with start_stallscope(
            *build_arguments(f"--pid {process.pid} --snapshot-after 0.5")
        ) as watching:
            wait_until(read_case)
            process.stdin.close()
            watching.communicate()
        assert (watching.returncode, read_case()["verdict"]) == (0, "pass")


def test_the_rank_that_skips_a_collective_is_named():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *local, ROOT / "examples/watch_ranks.py"]
    options = "--progress step --stall-after 4 --snapshot-after 600"
    completed = run_stallscope(
        *build_arguments(options, *command), env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert (completed.returncode, read_case()["cause"]) == (1, "rank_divergence"), completed.stderr
    assert read_case()["location"]["rank"] == 1
    assert "Rank 1 diverged from ranks 0, 2." in read_case()["summary"]
    assert "none differ" in run_stallscope("report", "run").stdout


def test_progress_does_nothing_unwatched(tmp_path):
    (tmp_path / "other").write_text("some other file")
    with (tmp_path / "other").open("r+") as other:
        stale = {"STALLSCOPE_PROGRESS": f"/proc/{os.getpid()}/fd/{other.fileno()}"}
        source = "from stallscope.harness import progress; progress(); progress()"
        subprocess.run(build_python_command(source), env=os.environ | stale, check=True)
        assert other.read() == "some other file"


@pytest.mark.parametrize("size", [1, 3, 100])
def test_matches_are_found_however_the_output_is_cut(size):
    output = b"\x1b[1mstep\x1b[0m 1.\r\xffstep 2.\nstep 2.\nnothing\nstep 3."
    matcher = ProgressMatcher(compile_progress_pattern(r"step (?P<done>\d)\."))
    for start in range(0, len(output), size):
        matcher.add_output(output[start : start + size])
    assert matcher.match_count == 3


def test_a_backtracking_pattern_is_abandoned_and_terminates_nothing():
    source = "for _ in range(15): print('a' * 60 + '!'); time.sleep(0.2)"
    options = "--progress ^(a|aa)+$ --stall-after 2"
    completed = run_stallscope(*build_arguments(options, *build_python_command(source)))
    assert (completed.returncode, completed.stdout.count("!")) == (0, 15)
    assert "took too long" in read_report("run")["notes"][0]


def test_reading_a_large_file_pauses_the_timer():
    source = """
print('step')
with open('/dev/zero', 'rb', 0) as file:
    for _ in range(25): file.read(2**19); time.sleep(0.1)
"""
    options = "--progress step --stall-after 1"
    assert run_stallscope(*build_arguments(options, *build_python_command(source))).returncode == 0


def test_the_pseudo_terminal_has_a_size_and_the_probe_is_on_the_path():
    source = "print(min(os.get_terminal_size()) > 20, os.environ['PYTHONPATH'])"
    completed = run_stallscope(*build_arguments("--stall-after 60", *build_python_command(source)))
    assert completed.stdout.startswith(f"True {PAYLOAD_DIRECTORY}")


@pytest.mark.parametrize(
    ("prefix", "arguments"), [("", ["vllm", "serve"]), ("(EngineCore pid=7) ", [])]
)
def test_a_servers_log_keeps_errors_and_no_requests(tmp_path, prefix, arguments):
    lines = [f"{prefix}INFO: user asked about quince4", f"{prefix}ERROR: worker timed out"]
    (tmp_path / "server.log").write_text("\n".join(lines) + "\n")
    run_stallscope(*build_arguments("", "sh", "-c", "cat server.log; exit 1", "sh", *arguments))
    assert "worker timed out" in read_case()["evidence"]["log_tail"]
    assert "quince4" not in (tmp_path / "run/report.json").read_text()


def test_ranks_in_one_function_are_located_there_and_not_in_the_launcher(tmp_path):
    (tmp_path / "rank.py").write_text("import time\ndef gather(): time.sleep(600)\ngather()")
    script = f"for n in 0 1; do RANK=$n LOCAL_RANK=$n {sys.executable} rank.py & done; wait"
    run_stallscope(*build_arguments("--stall-after 1", "sh", "-c", script))
    assert read_case()["location"]["summary"].startswith("gather (")


def test_the_probe_gives_a_hang_for_an_engine_inside_the_command(tmp_path):
    (tmp_path / "vllm/v1/engine").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").write_text("__version__ = '0.20.0'")
    (tmp_path / "vllm/v1/engine/core.py").write_text("from mock_vllm import *")
    source = """
from vllm.v1.engine.core import *
core = EngineCore()
core.scheduler.add_request(Request('a', [7] * 50_000))
while True: core.run_steps(5); time.sleep(0.02)
"""
    variables = {"PYTHONPATH": str(ROOT / "tests/probe/mock_servers")}
    completed = run_stallscope(*build_arguments("", *build_python_command(source)), env=variables)
    assert (completed.returncode, read_case()["cause"]) == (1, "admission_stall")
    assert "50,000 tokens" in read_case()["location"]["summary"]
    assert replay_timeline(tmp_path / "run/cases/watch/timeline.jsonl").cause == "admission_stall"
