"""Triton programs under `watch`. Each spin has a deadline, and touches only its own tensors.

Run them one at a time: another process on the GPU hides its activity.
"""

import json
import sys
from pathlib import Path

import pytest
from support.cli import read_report, run_stallscope, start_stallscope, wait_until

from stallscope.harness.watchdog.collectors.core_dump_setup import find_cuda_gdb

pytestmark = pytest.mark.gpu
needs_cuda_gdb = pytest.mark.skipif(not find_cuda_gdb(), reason="needs cuda-gdb")

SPIN = """
import threading
ready = threading.Event()
def print_periodically():  # So that the silence starts with the spin.
    while not ready.wait(0.2):
        print(flush=True)
threading.Thread(target=print_periodically, daemon=True).start()

import torch, triton, triton.language as tl
from triton.language.extra.cuda import globaltimer
from stallscope.harness import progress

@triton.jit
def wait_for_flag(flag):
    deadline = globaltimer() + 28_000_000_000
    while tl.load(flag, volatile=True) == 0:
        if globaltimer() > deadline:
            tl.store(flag, 1)

flag = torch.ones(1, dtype=torch.int32, device="cuda")
wait_for_flag[(1,)](flag)
flag.zero_()
torch.cuda.synchronize()
ready.set()
{declare}
wait_for_flag[(1,)](flag)
torch.cuda.synchronize()
"""
# The host sleeps on a lock while the GPU works, which looks just like a deadlock.
HEALTHY = """
import torch
a = torch.randn(8192, 8192, device="cuda")
begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
a @ a
begin.record(); a @ a; end.record(); end.synchronize()
for _ in range(min(int(3500 / begin.elapsed_time(end)), 900)):
    a @ a
completed = torch.cuda.Event(blocking=True)
completed.record()
completed.synchronize()
print("finished")
"""
DEADLOCK = """
import threading, torch
torch.ones(1, device="cuda").sum().item()
threading.Event().wait()
"""


def build_arguments(tmp_path, source, *options):
    (tmp_path / "program.py").write_text(source)
    command = [sys.executable, tmp_path / "program.py"]
    return ["watch", "--out", tmp_path / "run", *options, "--", *command]


def read_case(tmp_path):
    if not (tmp_path / "run/report.json").exists():
        return None
    return next(iter(read_report(tmp_path / "run")["cases"]), None)


def assert_names_the_kernel(case):
    assert case["evidence"]["gpu_kernel"], case["evidence"]["missing"]
    assert case["location"]["kernel"] == "wait_for_flag"
    assert "program.py:" in case["location"]["source"]


@needs_cuda_gdb
def test_a_spin_that_stops_declared_progress_is_named_from_a_core_dump(tmp_path):
    # The pattern never matches, so nothing counts before the call of progress().
    options = ["--progress", "^never$", "--stall-after", "2"]
    completed = run_stallscope(
        *build_arguments(tmp_path, SPIN.format(declare="progress()"), *options)
    )
    case = read_case(tmp_path)
    assert (completed.returncode, case["verdict"], case["cause"]) == (1, "hang", "kernel_spin"), (
        case
    )
    assert_names_the_kernel(case)


@needs_cuda_gdb
def test_an_undeclared_spin_is_named_and_left_running(tmp_path):
    with start_stallscope(
        *build_arguments(tmp_path, SPIN.format(declare=""), "--snapshot-after", "1")
    ) as watch:

        def get_attached_case():
            case = read_case(tmp_path)
            evidence = (case or {}).get("evidence") or {"gpu_kernel": None, "missing": {}}
            tried = evidence["gpu_kernel"] or "CUDA kernel" in evidence["missing"]
            return case if tried or watch.poll() is not None else None

        case = wait_until(get_attached_case, 90)
        assert_names_the_kernel(case)
        assert case["verdict"] == "inconclusive"
        assert watch.poll() is None
        watch.terminate()
        watch.communicate()


def test_a_host_that_sleeps_while_the_gpu_works_is_left_alone(tmp_path):
    completed = run_stallscope(*build_arguments(tmp_path, HEALTHY))
    assert (completed.returncode, completed.stdout) == (0, "finished\n"), completed.stderr
    assert read_case(tmp_path)["verdict"] == "pass"


@pytest.mark.skipif(not Path("/proc/self/syscall").exists(), reason="no waits in this /proc")
def test_the_idle_threads_of_cuda_do_not_hide_a_deadlock(tmp_path):
    timeline = tmp_path / "run/cases/watch/timeline.jsonl"
    with start_stallscope(*build_arguments(tmp_path, DEADLOCK)) as watch:
        try:
            wait_until(lambda: watch.poll() is not None, 25)
        except AssertionError:
            pytest.fail(f"no proof: {json.loads(timeline.read_text().splitlines()[-1])}")
    assert read_case(tmp_path)["cause"] == "host_deadlock"
