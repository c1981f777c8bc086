"""Finds threads that wait for each other in a cycle, which no signal handler could release."""

from collections.abc import Mapping

from stallscope.harness.watchdog.deadlock.inspector import Wait


def has_wait_cycle(
    waits: Mapping[int, tuple[int, Wait]],
    parent_pids: Mapping[int, int],
    open_files: Mapping[int, set[str]],
) -> bool:
    """Whether some thread stays blocked even if every wait without an owner is released.

    `waits` maps a thread id to its pid and wait. `parent_pids` and `open_files` are by pid.
    """

    def find_owners(pid: int, wait: Wait) -> set[int]:
        if wait.owner_thread_id:
            return {wait.owner_thread_id}
        if wait.is_for_gil:
            owner_pids = {pid}
        elif wait.is_for_child:
            owner_pids = {child for child, parent in parent_pids.items() if parent == pid}
        elif wait.has_own_pipe:
            owner_pids = set()
        else:
            owner_pids = {other for other, files in open_files.items() if files & wait.pipes} - {
                pid
            }
        return {thread_id for thread_id, (other, _) in waits.items() if other in owner_pids}

    owners = {thread_id: find_owners(pid, wait) for thread_id, (pid, wait) in waits.items()}
    blocked = {thread_id for thread_id in waits if owners[thread_id]}
    while released := {thread_id for thread_id in blocked if not owners[thread_id] <= blocked}:
        blocked -= released
    return bool(blocked)
