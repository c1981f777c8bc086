"""Names a stuck CUDA kernel, ours or not, from a core dump. Taking one ends the process."""

import os
import re
import time
from pathlib import Path

import psutil

from stallscope.harness.process.tree import has_ended
from stallscope.harness.watchdog.classifier import has_gpu_stayed_busy
from stallscope.harness.watchdog.collectors.base import (
    GRACE_SECONDS,
    CollectionContext,
    EvidenceUnavailableError,
    run_with_timeout,
)
from stallscope.harness.watchdog.collectors.core_dump_setup import find_cuda_gdb
from stallscope.harness.watchdog.collectors.gdb import run_gdb
from stallscope.reports.schema.evidence import GpuKernel
from stallscope.reports.schema.report import Location

_DUMP_TIMEOUT_SECONDS = 1.8
_READ_TIMEOUT_SECONDS = 2.0
_FRAME = re.compile(r"^#\d+ +(?:0x\w+ in )?([^\s(<]+).*?(?: at (\S+:\d+).*)?$", re.M)


def collect_core_dump(context: CollectionContext) -> None:
    access, diagnosis = context.access, context.diagnosis
    is_on_gpu = (diagnosis and diagnosis.cause == "kernel_spin") or has_gpu_stayed_busy(
        context.window
    )
    if not (access and (directory := access.core_dump_directory) and is_on_gpu):
        return
    if pid := select_gpu_process(context):
        timeout = _DUMP_TIMEOUT_SECONDS + _READ_TIMEOUT_SECONDS + GRACE_SECONDS
        reader = {"CUDA core dump": lambda: _read_core_dump(_trigger_core_dump(directory, pid))}
        for kernel in run_with_timeout(reader, timeout, context.evidence):
            context.evidence.gpu_kernel = kernel


def select_gpu_process(context: CollectionContext) -> int | None:
    """The rank that was diagnosed, or else a running process, since CUDA spins while it waits."""
    gpu_pids = context.access.tree.find_gpu_users() if context.access else []
    location = context.diagnosis.location if context.diagnosis else None
    for rank in context.ranks:
        if location and rank.number == location.rank and rank.pid in gpu_pids:
            return rank.pid
    # Thread waits are ordered with the workers first.
    candidates = [wait for wait in context.evidence.waits if wait.pid in gpu_pids]
    running = [wait for wait in candidates if wait.state == "running"]
    return next((wait.pid for wait in running + candidates), gpu_pids[0] if gpu_pids else None)


def _trigger_core_dump(directory: Path, pid: int) -> Path:
    if not find_cuda_gdb():
        raise EvidenceUnavailableError("cuda-gdb is not installed")
    process = psutil.Process(pid)
    try:
        pipe = os.open(directory / f"pipe.{pid}", os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        raise EvidenceUnavailableError(
            "the CUDA driver is not listening for a request to dump"
        ) from None
    try:
        os.write(pipe, bytes(2**20))
        deadline = time.monotonic() + _DUMP_TIMEOUT_SECONDS
        while not has_ended(process) and time.monotonic() < deadline:
            time.sleep(0.01)
    finally:
        os.close(pipe)
    if not (core := directory / f"core.{pid}").exists():
        raise EvidenceUnavailableError(
            f"the CUDA driver wrote no dump within {_DUMP_TIMEOUT_SECONDS:g} s"
        )
    return core


def _read_core_dump(core: Path) -> GpuKernel:
    try:
        return query_cuda_gdb(["-ex", f"target cudacore {core}"], _READ_TIMEOUT_SECONDS)
    finally:
        core.unlink()


def query_cuda_gdb(target: list[str], timeout_seconds: float) -> GpuKernel:
    commands = ["-ex", "info cuda kernels", "-ex", "bt"]
    return parse_backtrace(
        run_gdb("cuda-gdb", find_cuda_gdb(), [*target, *commands], timeout_seconds).stdout
    )


def parse_backtrace(output: str) -> GpuKernel:
    """The kernel is the outermost frame, and the line at which it waits is the innermost."""
    _, listed, backtrace = output.partition("Kernel Parent Dev")
    frames = _FRAME.findall(backtrace)
    if not frames:
        raise EvidenceUnavailableError(f"cuda-gdb found no running kernel: {output[-300:]}")
    source = next((source for _, source in frames if source), None)
    return GpuKernel(name=frames[-1][0], source=source, output=(listed + backtrace)[:4000])


def add_kernel_to_location(location: Location | None, kernel: GpuKernel) -> Location:
    """Adds the kernel's name and source line to what the timeline showed."""
    location = location or Location(summary="the GPU")
    parts = [location.summary, *[f"kernel {kernel.name}"] * (kernel.name != location.kernel)]
    summary = ", ".join(parts + [f"at {kernel.source}"] * bool(kernel.source))
    known = {"summary": summary, "kernel": kernel.name, "source": kernel.source}
    return Location(**dict(location) | known)
