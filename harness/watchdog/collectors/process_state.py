"""Collects the thread waits and Python stacks of every process of a tree."""

import time
from functools import partial

from stallscope.harness.process.workers import (
    find_rank_processes,
    is_server_engine,
    sort_workers_first,
)
from stallscope.harness.watchdog.collectors.base import (
    GRACE_SECONDS,
    CollectionContext,
    EvidenceUnavailableError,
    StackReader,
    run_with_timeout,
)
from stallscope.harness.watchdog.collectors.stacks import read_py_spy_stacks
from stallscope.harness.watchdog.collectors.thread_waits import read_thread_waits
from stallscope.reports.schema.evidence import StackSample

_MAX_PROCESSES = 64
_STACK_SAMPLE_COUNT = 3
_WAITS_TIMEOUT_SECONDS = 0.2
_STACKS_TIMEOUT_SECONDS = 0.7
_RETRY_TIMEOUT_SECONDS = 5


def collect_process_state(context: CollectionContext) -> None:
    """Workers come first in the evidence, and launchers last."""
    if not context.access:
        return
    evidence = context.evidence
    members = context.access.tree.get_members(fresh=True)
    pids = sort_workers_first(members)[:_MAX_PROCESSES]
    wait_readers = {f"waits of process {pid}": partial(read_thread_waits, pid) for pid in pids}
    for waits in run_with_timeout(wait_readers, _WAITS_TIMEOUT_SECONDS, evidence):
        evidence.waits.extend(waits)

    # The stack of a running process is often torn unless the process is paused.
    paused = {wait.pid for wait in evidence.waits if context.may_pause and wait.state == "running"}
    samples: dict[int, list[StackSample]] = {pid: [] for pid in pids}
    stack_readers = {
        f"stacks of process {pid}": partial(
            _sample_stacks, partial(read_py_spy_stacks, pid, pause=pid in paused), samples[pid]
        )
        for pid in pids
    }
    run_with_timeout(stack_readers, _STACKS_TIMEOUT_SECONDS + GRACE_SECONDS, evidence)
    # On a loaded machine py-spy can time out, and these stacks decide the location.
    engine_pids = {member.pid for member in members if is_server_engine(member)}
    rank_pids = {rank[0] for rank in find_rank_processes(members).values() if rank}
    retries = {
        f"stacks of process {pid}": partial(read_py_spy_stacks, pid, _RETRY_TIMEOUT_SECONDS)
        for pid in pids
        if not samples[pid] and (pid in engine_pids | rank_pids or pid == pids[0])
    }
    for sample in run_with_timeout(retries, _RETRY_TIMEOUT_SECONDS + GRACE_SECONDS, evidence):
        samples[sample.pid].append(sample)
        evidence.missing.pop(f"stacks of process {sample.pid}", None)
    evidence.stacks.extend(sample for of_process in samples.values() for sample in of_process)
    if engine_pids:
        for sample in evidence.stacks:
            sample.role = "engine" if sample.pid in engine_pids else "frontend"


def collect_stack_dump(context: CollectionContext) -> None:
    """Asks the root process for its own stacks, where py-spy could not read them."""
    access, evidence = context.access, context.evidence
    if not (access and access.request_stack_dump):
        return
    if not any(sample.pid == access.tree.root.pid for sample in evidence.stacks):
        samples: list[StackSample] = []
        reader = {"stack dump": partial(_sample_stacks, access.request_stack_dump, samples)}
        run_with_timeout(reader, _STACKS_TIMEOUT_SECONDS + GRACE_SECONDS, evidence)
        evidence.stacks[:0] = samples


def _sample_stacks(read_stacks: StackReader, samples: list[StackSample]) -> None:
    """Appends each sample at once, so that a timeout in the third does not lose the first two."""
    errors: dict[str, None] = {}
    deadline = time.monotonic() + _STACKS_TIMEOUT_SECONDS
    for _ in range(_STACK_SAMPLE_COUNT):
        if (remaining_seconds := round(deadline - time.monotonic(), 2)) > 0:
            try:
                samples.append(read_stacks(remaining_seconds))
            except EvidenceUnavailableError as error:
                errors[str(error)] = None
    if not samples:
        raise EvidenceUnavailableError("; ".join(errors))
