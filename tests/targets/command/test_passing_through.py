"""A watched command behaves as it would alone."""

import os
import pty
import signal
import subprocess

import pytest
from support.cli import COMMAND, read_report, run_stallscope, start_stallscope, wait_until
from support.watch_programs import build_python_command


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_arguments(*command, options=()):
    return ["watch", "--out", "run", *options, "--", *command]


def read_verdict():
    return read_report("run")["cases"][0]["verdict"]


@pytest.mark.parametrize("options", [(), ("--stall-after", "600")], ids=["pipe", "terminal"])
def test_streams_and_exit_code(options):
    data = bytes(range(256)) * 4096
    script = "cat; printf 'wrong\\377\\033[2J' >&2; exit 7"
    with start_stallscope(
        *build_arguments("sh", "-c", script, options=options), stdin=-1, text=False
    ) as process:
        out, err = process.communicate(data)
    assert (process.returncode, out == data, err) == (7, True, b"wrong\xff\x1b[2J")
    assert read_verdict() == "crash"


def test_two_streams_to_one_destination_keep_their_order():
    script = "for n in $(seq 200); do echo $n; echo $n >&2; done"
    completed = run_stallscope(*build_arguments("sh", "-c", script), stderr=subprocess.STDOUT)
    assert completed.stdout.split() == [str(n // 2) for n in range(2, 402)]


def test_options_after_the_name_are_the_commands_own():
    assert run_stallscope("watch", "echo", "--pid", "1").stdout == "--pid 1\n"
    assert run_stallscope("watch", "--", "echo", "--pid", "1").stdout == "--pid 1\n"


def test_the_end_is_seen_under_a_parent_that_ignores_its_children():
    def ignore_children():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    with start_stallscope(
        *build_arguments("sh", "-c", "exit 7"), preexec_fn=ignore_children
    ) as process:
        assert process.wait(60) == 7


def test_other_descriptors_are_inherited():
    read_end, write_end = os.pipe()
    run_stallscope(
        *build_arguments(*build_python_command(f"os.write({write_end}, b'third')")),
        pass_fds=[write_end],
    )
    os.close(write_end)
    with os.fdopen(read_end) as written:
        assert written.read() == "third"


def test_death_by_signal_is_propagated():
    assert (
        run_stallscope(*build_arguments("sh", "-c", "kill -SEGV $$")).returncode == -signal.SIGSEGV
    )
    assert "SIGSEGV" in read_report("run")["cases"][0]["summary"]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(send):
    source = """
signals = {signal.SIGINT, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
print(flush=True)
print(signal.sigwait(signals).name, signal.sigtimedwait(signals, 1))
sys.exit(5)
"""
    with start_stallscope(
        *build_arguments(*build_python_command(source)), process_group=0
    ) as process:
        process.stdout.readline()
        wait_until(lambda: os.path.lexists("run/report.json"))
        send(process.pid, signal.SIGINT)
        assert process.communicate()[0] == "SIGINT None\n"
    assert (process.returncode, read_verdict()) == (5, "inconclusive")


def test_a_terminal_stays_a_terminal():
    master, terminal = pty.openpty()
    source = "print(os.isatty(0), os.isatty(1), os.isatty(2), input())"
    os.write(master, b"typed\n")
    run_stallscope(
        *build_arguments(*build_python_command(source)),
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
    )
    assert os.read(master, 1000).endswith(b"True True True typed\r\n")
    os.close(master)
    os.close(terminal)


def test_a_reader_that_leaves_breaks_the_commands_pipe():
    with start_stallscope(*build_arguments("yes")) as process:
        process.stdout.close()
        assert process.wait() == -signal.SIGPIPE


def test_closed_streams():
    command = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *COMMAND, *build_arguments("echo", "lost")]
    assert (subprocess.run(command).returncode, read_verdict()) == (0, "pass")


def test_what_it_leaves_running_runs_on_and_can_still_write(tmp_path):
    script = "(until [ -e go ]; do sleep 0.05; done; echo later) & echo now"
    with start_stallscope(*build_arguments("sh", "-c", script)) as process:
        assert process.wait() == 0
        (tmp_path / "go").touch()
        assert process.stdout.read() == "now\nlater\n"


def test_nothing_outlives_a_killed_watch():
    with start_stallscope(
        *build_arguments("sh", "-c", "setsid sleep 600 & echo; sleep 600")
    ) as process:
        process.stdout.readline()
        process.kill()


def test_a_report_that_cannot_be_written_leaves_the_command_running():
    limited = [
        "prlimit",
        "--fsize=64",
        *COMMAND,
        *build_arguments("sh", "-c", "sleep 2; echo done; exit 4"),
    ]
    completed = subprocess.run(limited, capture_output=True, text=True)
    assert (completed.returncode, completed.stdout) == (4, "done\n")
    assert "no longer watched" in completed.stderr


def test_neither_torch_nor_triton_is_imported():
    completed = run_stallscope(*build_arguments("true"), env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in completed.stderr.splitlines()}
    assert "psutil" in imported
    assert not imported & {"torch", "triton", "numpy"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "either -- COMMAND or --pid"),
        ("--pid 1 -- touch ran", "either -- COMMAND or --pid"),
        ("--pid 99999999999999999999", "no process"),
        ("--pid 1 --progress x", "cannot be read"),
        ("--progress ( -- touch ran", "not a regular expression"),
        ("--progress x* -- touch ran", "matches empty text"),
        ("--stall-after nan -- touch ran", "not a positive number"),
        ("--out used -- touch ran", "already holds a run"),
        ("--out used/report.json/below -- touch ran", "cannot write"),
        ("-- no-such-program", "cannot run no-such-program: No such file"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(tmp_path, arguments, message):
    (tmp_path / "used").mkdir()
    (tmp_path / "used/report.json").touch()
    completed = run_stallscope("watch", *arguments.split())
    assert (completed.returncode, message in completed.stderr) == (2, True), completed.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["used"]
