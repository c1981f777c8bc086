"""Collects the main thread's stack of each rank of a distributed job."""

from stallscope.harness.process.workers import find_rank_processes
from stallscope.harness.watchdog.collectors.base import (
    CollectionContext,
)
from stallscope.harness.watchdog.samples import Rank


def collect_ranks(context: CollectionContext) -> None:
    """Omits a rank whose stack cannot be read."""
    if not context.access:
        return
    evidence = context.evidence
    pids_by_rank = find_rank_processes(context.access.tree.get_members())
    frames = {sample.pid: sample.threads[0].frames for sample in evidence.stacks if sample.threads}
    for number, pids in sorted(pids_by_rank.items()):
        pid = next((pid for pid in pids if frames.get(pid)), None)
        if pid or not pids:
            context.ranks.append(Rank(number=number, pid=pid, frames=frames[pid] if pid else []))
