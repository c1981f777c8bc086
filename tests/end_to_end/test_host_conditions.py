"""Faults in the host environment end in a clear message or a valid report."""

import ctypes
import errno
import os
import platform
import shlex
import struct
import subprocess
import sys

import psutil
import pytest
from support.cli import COMMAND, read_report, run_stallscope, start_stallscope, wait_until

SHORT_RUN = ["run", "--device", "cpu", "--tokens", "100, 200", "--modes", "single"]
STALLSCOPE = shlex.join(COMMAND)


def run_in_mount_namespace(script, directory):
    """Runs a shell script whose mounts are private."""
    private = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    if subprocess.run(
        [*private, f"mount -t tmpfs none {directory}"], capture_output=True
    ).returncode:
        pytest.skip("needs mount namespaces")
    return subprocess.run([*private, script], cwd=directory, capture_output=True, text=True)


def read_verdicts(directory):
    return [case["verdict"] for case in read_report(directory)["cases"]]


def test_full_disk_keeps_finished_cases_and_resumes(tmp_path):
    run = "run --device cpu --tokens 100,8K --modes single"
    completed = run_in_mount_namespace(
        f"""mkdir disk; mount -t tmpfs -o size=1m none disk
        {STALLSCOPE} {run} --out disk/run & job=$!
        until [ -s disk/run/cases/*-8192/timeline.jsonl ]; do kill -0 $job; sleep 0.02; done
        cat /dev/zero > disk/filler 2>/dev/null || true
        wait $job || echo "exit $?"
        cp -r disk/run saved""",
        tmp_path,
    )
    assert completed.stdout.endswith("exit 3\n")
    assert "No space left on device" in completed.stderr
    assert "stallscope run --resume disk/run" in completed.stdout + completed.stderr
    assert "Traceback" not in completed.stderr
    resumed = run_stallscope("run", "--resume", tmp_path / "saved")
    assert (resumed.returncode, "Already finished: 1" in resumed.stdout) == (0, True)
    assert read_verdicts(tmp_path / "saved") == ["pass", "pass"]


def test_read_only_directory_is_refused(tmp_path):
    script = f"mkdir disk; mount -t tmpfs -o ro none disk; {STALLSCOPE} run --out disk/run"
    completed = run_in_mount_namespace(script, tmp_path)
    assert completed.returncode == 2
    assert completed.stderr == "error: --out: cannot write to disk/run: Read-only file system\n"


def test_no_shared_memory_mount_is_needed(tmp_path):
    script = f"""mount -t tmpfs -o ro,size=4k none /dev/shm
        {STALLSCOPE} run kernel-barrier --device cpu --modes single --out run"""
    assert run_in_mount_namespace(script, tmp_path).returncode == 1
    assert read_report(tmp_path / "run")["cases"][-1]["cause"] == "kernel_spin"


def test_closed_stdout_does_not_abort_the_run(tmp_path):
    with start_stallscope(*SHORT_RUN, "--out", tmp_path) as process:
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (0, "")
    assert read_verdicts(tmp_path) == ["pass", "pass"]


def test_stdout_on_a_full_disk_does_not_abort_the_run(tmp_path):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        assert run_stallscope(*SHORT_RUN, "--out", tmp_path, stdout=full).returncode == 0
    assert read_verdicts(tmp_path) == ["pass", "pass"]


def test_ascii_terminal_and_non_utf_8_directory(tmp_path):
    out = tmp_path / os.fsdecode(b"caf\xe9 \xe2\x82\xac")
    completed = run_stallscope(*SHORT_RUN, "--out", out, env={"PYTHONIOENCODING": "ascii"})
    assert (completed.returncode, completed.stderr) == (0, "")
    assert run_stallscope("bundle", out, env={"PYTHONIOENCODING": "ascii"}).returncode == 0


def test_concurrent_runs_get_separate_directories(tmp_path):
    with (
        start_stallscope(*SHORT_RUN, cwd=tmp_path) as first,
        start_stallscope(*SHORT_RUN, cwd=tmp_path) as second,
    ):
        assert (first.wait(), second.wait()) == (0, 0)
    assert [read_verdicts(run) for run in (tmp_path / "runs").iterdir()] == [["pass", "pass"]] * 2


def refuse_tracing():
    """As a strict container does: a seccomp filter fails ptrace and process_vm_readv."""
    load_number, jump_if_equal, return_value = 0x20, 0x15, 0x06
    instructions = [(load_number, 0, 0, 0), (jump_if_equal, 2, 0, 101), (jump_if_equal, 1, 0, 310)]
    instructions += [(return_value, 0, 0, 0x7FFF0000), (return_value, 0, 0, 0x50000 | errno.EPERM)]
    code = ctypes.create_string_buffer(
        b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
    )
    no_new_privileges, set_seccomp, prctl = 38, 22, ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert (
        prctl(set_seccomp, 2, struct.pack("HP", len(instructions), ctypes.addressof(code)), 0, 0)
        == 0
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="has x86-64's system call numbers")
def test_hang_is_located_where_ptrace_is_refused(tmp_path):
    run_stallscope(
        "run", "native-lock", "--device=cpu", "--out", tmp_path, preexec_fn=refuse_tracing
    )
    (case,) = read_report(tmp_path)["cases"]
    assert case["cause"] == "host_deadlock"
    assert case["location"]["source"].startswith("lock_native_mutex_twice")
    assert "py-spy" in case["evidence"]["missing"]["native stack"]


def test_gigabytes_of_binary_output(tmp_path):
    script = r"dd if=/dev/zero bs=1M count=2K; printf '\n\033]0;x\007last\377 words\n'"
    watch = ["watch", "--out", tmp_path, "sh", "-c", f"{script}; exit 1"]
    with start_stallscope(*watch, stdout=subprocess.DEVNULL) as process:
        supervisor, resident = psutil.Process(process.pid), []
        wait_until(lambda: resident.append(supervisor.memory_info().rss) or process.poll())
    assert process.returncode == 1
    assert max(resident) < 150e6
    assert "last\ufffd words" in read_report(tmp_path)["cases"][0]["evidence"]["log_tail"]
    saved = b"".join(path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file())
    assert len(saved) < 2**21
    assert not {"\x1b", "\x07"} & set(saved.decode())


def test_killed_program_leaves_no_shared_memory(tmp_path):
    program = """if True:
        import os, threading
        from multiprocessing.shared_memory import SharedMemory
        block = SharedMemory(create=True, size=1)
        own = f"__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}"
        open(f"/dev/shm/{own}", "w")
        print(block.name, own, flush=True)
        threading.Event().wait()"""
    completed = run_stallscope(
        "watch", "--stall-after", 2, "--out", tmp_path, sys.executable, "-c", program
    )
    names = set(completed.stdout.split())
    assert (completed.returncode, len(names)) == (1, 2)
    assert not names & set(os.listdir("/dev/shm"))  # noqa: PTH208
