"""How `watch` terminates a command, and what it keeps when it is terminated itself."""

import os
import pty
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.cli import read_report, run_stallscope, start_stallscope, wait_until
from support.watch_programs import build_python_command

from stallscope.harness.targets.command.watch import watch
from stallscope.scenarios.errors import InputError


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_arguments(source, *options):
    return ["watch", "--out", "run", *options, "--", *build_python_command(source)]


def read_case():
    cases = read_report("run")["cases"] if Path("run/report.json").exists() else []
    return next(iter(cases), None)


def wait_for_sample_count(count):
    timeline = Path("run/cases/watch/timeline.jsonl")
    wait_until(lambda: timeline.exists() and timeline.read_text().count("\n") > count)


def test_evidence_precedes_sigterm_which_precedes_sigkill():
    source = """
def save_state(*_):
    print('evidence:', 'hang' in open('run/report.json').read(), flush=True)
signal.signal(signal.SIGTERM, save_state)
while True: time.sleep(1)
"""
    completed = run_stallscope(*build_arguments(source, "--stall-after", "1", "--kill-after", "1"))
    assert (completed.returncode, completed.stdout) == (1, "evidence: True\n")
    assert read_case()["by_timeout"]


def test_a_descendant_does_not_outlive_a_terminated_watch():
    script = "(trap '' TERM; echo; exec sleep 600) & wait"
    with start_stallscope("watch", "--kill-after", "0.2", "sh", "-c", script) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait() == -signal.SIGTERM


def test_a_stalled_command_gets_a_snapshot_before_sigterm_is_forwarded():
    source = """
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print('shutting down')))
def poll_queue():
    while True: time.sleep(0.5)
poll_queue()
"""
    with start_stallscope(*build_arguments(source, "--snapshot-after", "600")) as process:
        wait_for_sample_count(18)
        process.terminate()
        assert process.communicate()[0] == "shutting down\n"
    assert (process.returncode, read_case()["verdict"]) == (0, "inconclusive")
    assert read_case()["location"]["summary"].startswith("poll_queue (")


def test_a_wait_without_an_owner_is_left_for_ctrl_c_at_a_terminal():
    master, terminal = pty.openpty()
    terminal_path = os.ttyname(terminal)

    def acquire_terminal():
        os.close(os.open(terminal_path, os.O_RDWR))

    source = "try: threading.Event().wait()\nexcept KeyboardInterrupt: print('stopped')"
    options = {"start_new_session": True, "preexec_fn": acquire_terminal}
    with start_stallscope(*build_arguments(source), **options) as process:
        assert "Ctrl-C" in wait_until(read_case)["summary"]
        os.write(master, b"\x03")
        assert (process.communicate()[0], process.returncode) == ("stopped\n", 0)
    os.close(master)
    os.close(terminal)


def test_an_interrupted_watch_of_an_idle_server_saves_stacks_and_recommends_monitor():
    source = "def serve(): print(flush=True); time.sleep(600)\nserve()"
    command = [*build_python_command(source), "vllm", "serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            arguments = ["watch", "--out", "run", "--pid", server.pid, "--stall-after", "60"]
            with start_stallscope(*arguments) as process:
                wait_for_sample_count(1)
                process.send_signal(signal.SIGINT)
                assert f"monitor --once --url URL --pid {server.pid}" in process.communicate()[1]
            result = watch(pid=server.pid, stall_after=0.1, cancellation=start_timer(1))
            assert server.poll() is None
        finally:
            server.kill()
    assert (process.returncode, result.exit_code) == (3, 3)
    assert read_case()["location"]["summary"].startswith("serve (")


def start_timer(seconds):
    cancellation = threading.Event()
    threading.Timer(seconds, cancellation.set).start()
    return cancellation


def test_the_function_leaves_the_calling_process_unchanged():
    def read_process_state():
        descriptors = sorted(os.listdir("/proc/self/fd"))  # noqa: PTH208
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        return descriptors, mask, signal.getsignal(signal.SIGTERM), dict(os.environ)

    expected, messages = read_process_state(), []
    crashed = watch([sys.executable, "-c", "raise SystemExit(7)"], forward_signals=True)
    stalled = watch(["sleep", "600"], stall_after=0.5, out="run", notify=messages.append)
    cancelled = watch(["sleep", "600"], cancellation=start_timer(0.1))
    with pytest.raises(InputError, match="cannot run"):
        watch(["no-such-program"], forward_signals=True)
    assert read_process_state() == expected
    assert (crashed.exit_code, crashed.report.cases[0].verdict) == (7, "crash")
    assert (stalled.exit_code, stalled.returncode, stalled.folder) == (1, -15, Path("run"))
    assert messages[0].startswith("hang (host_deadlock)")
    assert (cancelled.returncode, cancelled.report.cases[0].verdict) == (-15, "inconclusive")
