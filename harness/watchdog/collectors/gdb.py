"""Runs gdb or cuda-gdb, and takes the stacks of programs that are not Python."""

import re
import shutil
import subprocess

from stallscope.harness.watchdog.collectors.base import EvidenceUnavailableError
from stallscope.reports.schema.evidence import StackSample, ThreadStack
from stallscope.reports.schema.frame import Frame

GDB_TIMEOUT_SECONDS = 5
_MAX_THREADS = 64
_GDB_THREAD = re.compile(r'^Thread \d+ .*?(?:LWP|process) (\d+)\)? "(.*)"\):\n((?:#.*\n)+)', re.M)
_GDB_FRAME = re.compile(r"^#\d+ +(?:0x\w+ in )?(.*)", re.M)


def run_gdb(
    name: str, program: str | None, arguments: list[str], timeout_seconds: float
) -> subprocess.CompletedProcess[str]:
    if not program:
        raise EvidenceUnavailableError(f"{name} is not installed")
    # Arguments are the user's data, and debuginfod would contact a server.
    settings = ["-iex", "set print frame-arguments none", "-iex", "set debuginfod enabled off"]
    command = [program, "-batch", "-nx", *settings, *arguments]
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout_seconds,
        )
    except subprocess.TimeoutExpired:
        raise EvidenceUnavailableError(
            f"{name} gave no answer within {timeout_seconds:g} s"
        ) from None


def read_gdb_stacks(pid: int) -> StackSample:
    completed = run_gdb(
        "gdb",
        shutil.which("gdb"),
        ["-p", str(pid), "-ex", "thread apply all bt 40"],
        GDB_TIMEOUT_SECONDS,
    )
    threads = [
        ThreadStack(
            name=name, thread_id=int(thread), frames=[*map(Frame, _GDB_FRAME.findall(frames))]
        )
        for thread, name, frames in _GDB_THREAD.findall(completed.stdout)
    ]
    if not threads:
        raise EvidenceUnavailableError("gdb: " + completed.stderr.strip()[-200:])
    return StackSample(pid=pid, tool="gdb", threads=threads[::-1][:_MAX_THREADS])
