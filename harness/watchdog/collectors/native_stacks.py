"""Collects native frames, which pauses the process."""

import contextlib
from functools import partial

import psutil

from stallscope.harness.process.tree import ProcessTree
from stallscope.harness.watchdog.collectors.base import (
    GRACE_SECONDS,
    CollectionContext,
    run_with_timeout,
)
from stallscope.harness.watchdog.collectors.gdb import GDB_TIMEOUT_SECONDS, read_gdb_stacks
from stallscope.harness.watchdog.collectors.stacks import read_py_spy_stacks
from stallscope.reports.schema.verdicts import Cause

_PY_SPY_TIMEOUT_SECONDS = 0.9
_HOST_CAUSES: tuple[Cause, ...] = ("host_deadlock", "host_spin", "rank_divergence", "unknown")


def collect_native_stacks(context: CollectionContext) -> None:
    """From py-spy for a hang in a Python program's host code, and from gdb for other programs."""
    access, diagnosis, evidence = context.access, context.diagnosis, context.evidence
    if not (access and diagnosis and diagnosis.verdict == "hang"):
        return
    if evidence.stacks and diagnosis.cause in _HOST_CAUSES:
        pid, timeout = evidence.stacks[0].pid, _PY_SPY_TIMEOUT_SECONDS
        reader = partial(read_py_spy_stacks, pid, timeout, native=True)
    elif not evidence.stacks and (busiest_pid := _find_busiest_process(access.tree)):
        reader, timeout = partial(read_gdb_stacks, busiest_pid), GDB_TIMEOUT_SECONDS
    else:
        return
    evidence.stacks += run_with_timeout({"native stack": reader}, timeout + GRACE_SECONDS, evidence)


def _find_busiest_process(tree: ProcessTree) -> int | None:
    cpu_seconds = {}
    for member in tree.get_members():
        with contextlib.suppress(psutil.Error):
            cpu_seconds[member.pid] = member.cpu_times().user
    return max(cpu_seconds, key=cpu_seconds.__getitem__, default=None)
