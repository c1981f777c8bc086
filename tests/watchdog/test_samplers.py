import contextlib
import os
import sys
import threading
import time

import psutil
import pytest
import torch
from support.cli import wait_until

from stallscope.harness.process.log_tail import MAX_TAIL_BYTES, LogTail
from stallscope.harness.process.managed_process import ManagedProcess, make_scratch_path
from stallscope.harness.process.procfs import Thread
from stallscope.harness.process.ring_buffer import SLOT_COUNT, SharedRingBuffer
from stallscope.harness.process.tree import ProcessTree
from stallscope.harness.watchdog.clock import RunnableClock
from stallscope.harness.watchdog.collectors import core_dump
from stallscope.harness.watchdog.collectors.base import EvidenceUnavailableError, run_with_timeout
from stallscope.harness.watchdog.samplers.beacon import BeaconReader
from stallscope.harness.watchdog.samplers.gpu import GpuSampler
from stallscope.kernels.beacon import beacon_file
from stallscope.kernels.beacon.writer import Beacon
from stallscope.reports.schema.evidence import Evidence

TREE = ProcessTree(psutil.Process())


def test_ring_buffer_keeps_the_latest_messages_and_drops_a_torn_one():
    ring = SharedRingBuffer.create()
    for number in range(100):
        ring.append_message(b"%d" % number)
    assert ring.read_messages(3) == [b"97", b"98", b"99"]
    os.pwrite(ring.descriptor, b"x", (1 + 99 % SLOT_COUNT) * 4096 + 8)
    assert ring.read_messages(3) == [b"97", b"98"]


def test_one_stuck_tile_is_found_behind_thousands_that_finished():
    descriptor = beacon_file.create_beacon_file()
    beacon, reader = Beacon(descriptor, torch.device("cpu")), BeaconReader(descriptor)
    assert reader.read_sample() is None
    beacon.layer = 5
    beacon.begin_launch("attention", 200_000, keys_per_tile=64)
    for program in range(20_000):
        beacon.mark_program(program, 0, 1, range(10, 20), range(128, 192))
        if program != 9000:
            beacon.finish_program(program)
    before = reader.read_sample()
    assert (before.done, before.open, before.layer) == (19_999, 1, 5)
    assert (before.first_open.program, before.first_open.kv_tiles) == (9000, (2, 2))
    assert reader.read_sample() == before
    assert reader.read_tile_map().cells.count("!") == 1
    beacon.mark_program(9000, 0, 1, range(10, 20), range(192, 256))
    assert reader.read_sample().digest != before.digest


@pytest.mark.parametrize(
    ("interval", "state", "cpu_seconds_per_tick", "expected_seconds"),
    [
        (0.05, "S", 0, 0.5),
        (0.05, "R", 0.05, 0.5),
        (0.05, "R", 0.001, 0.01),
        (0.05, "D", 0, 0.01),
        (0.05, "t", 0, 0),
        (60, "S", 0, 1.5),
    ],
)
def test_only_time_in_which_the_target_could_run_counts(
    monkeypatch, interval, state, cpu_seconds_per_tick, expected_seconds
):
    tick = 0
    monkeypatch.setattr(time, "monotonic", lambda: tick * interval)
    clock = RunnableClock(0.05)
    for tick in range(11):
        clock.advance([Thread(1, 1, "worker", state, tick * cpu_seconds_per_tick)])
    assert clock.runnable == pytest.approx(expected_seconds)


def test_alternately_starved_threads_are_not_runnable_time(monkeypatch):
    tick = 0
    monkeypatch.setattr(time, "monotonic", lambda: tick * 0.05)
    clock = RunnableClock(0.05)
    for tick in range(11):
        clock.advance([Thread(1, each, "worker", "RS"[(tick + each) % 2], 0) for each in (1, 2)])
    assert clock.runnable == 0


def test_blocked_or_failed_collector_is_listed_and_does_not_affect_others():
    def raise_unavailable():
        raise EvidenceUnavailableError("not here")

    release, evidence = threading.Event(), Evidence()
    collectors = {
        "blocks": release.wait,
        "fails": lambda: 1 / 0,
        "refuses": raise_unavailable,
        "works": list,
    }
    assert run_with_timeout(collectors, 1, evidence) == [[]]
    release.set()
    assert evidence.missing == {
        "blocks": "no answer within 1 s",
        "fails": "ZeroDivisionError('division by zero')",
        "refuses": "not here",
    }


def test_closing_a_child_ends_a_descendant_that_detached_and_ignores_sigterm():
    scratch = make_scratch_path()
    script = f"trap '' TERM; setsid sh -c 'echo $$ >{scratch}/pid; exec sleep 600' &"
    with ManagedProcess(["sh", "-c", script], scratch=scratch) as child:
        assert child.wait(60) == 0
        pid = int(wait_until(lambda: "".join(path.read_text() for path in scratch.iterdir())))
        assert psutil.pid_exists(pid)
    assert not psutil.pid_exists(pid)
    assert not scratch.exists()


def test_missing_command_raises():
    with pytest.raises(FileNotFoundError):
        ManagedProcess(["no-such-program"])


def test_log_tail_is_bounded_and_accepts_binary_output():
    log = LogTail()
    script = r"import sys; sys.stdout.buffer.write(b'line\n' * 10**7 + b'\xff end')"
    with ManagedProcess([sys.executable, "-c", script], stdout=(pipe := log.open_pipe())):
        os.close(pipe)
        wait_until(lambda: log.get_text().endswith("\ufffd end"))
    assert MAX_TAIL_BYTES / 2 < len(log.get_text()) <= MAX_TAIL_BYTES


def test_nvml_that_fails_or_blocks_gives_no_sample_and_a_reason(tmp_path, monkeypatch):
    sampler = GpuSampler("GPU-that-is-not-there")
    wait_until(lambda: sampler.problem.startswith("NVML: "))
    assert sampler.read_sample(TREE) is None
    sampler.close()

    (tmp_path / "pynvml.py").write_text("import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    sampler = GpuSampler()
    assert (sampler.read_sample(TREE), sampler.problem) == (None, "NVML did not answer")
    sampler.close()


def test_cuda_gdb_output_with_no_kernel_is_missing_evidence():
    with pytest.raises(EvidenceUnavailableError, match="no running kernel"):
        core_dump.parse_backtrace("No CUDA kernels.\n#0  0x00007f in poll () from libc.so.6\n")


MOCK_NVML = """
import os, pynvml, types
def get_utilisation(handle):
    if os.path.exists(os.environ["LOST_MARKER"]):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
    return types.SimpleNamespace(gpu=100, memory=0)
pynvml.nvmlInit = lambda: None
pynvml.nvmlSystemGetDriverVersion = lambda: "580"
pynvml.nvmlDeviceGetHandleByUUID = lambda uuid: 1
pynvml.nvmlDeviceGetUtilizationRates = get_utilisation
pynvml.nvmlDeviceGetComputeRunningProcesses = lambda handle: [types.SimpleNamespace(pid=7)]
"""


def test_a_gpu_lost_in_mid_run_gives_missing_readings_and_not_the_last_ones(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(MOCK_NVML)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("LOST_MARKER", str(tmp_path / "lost"))
    with contextlib.closing(GpuSampler("GPU-0")) as sampler:
        first = wait_until(lambda: sampler.read_sample(TREE))
        assert (first.utilisation, first.processes) == (100, 1)
        (tmp_path / "lost").touch()
        wait_until(lambda: (sample := sampler.read_sample(TREE)) and sample.utilisation is None)
