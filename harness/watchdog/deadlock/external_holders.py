"""Checks that no process outside a tree holds what the tree waits on."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

import psutil

from stallscope.harness.process.procfs import read_open_files, read_status, read_unix_sockets
from stallscope.harness.watchdog.deadlock.inspector import (
    BOTH_PIPE_ENDS,
    DeadlockNotProvenError,
    Wait,
    read_mappings,
)


def require_no_external_holders(
    waits: Collection[Wait], pids: Collection[int], thread_ids: set[int]
) -> None:
    """Raises `DeadlockNotProvenError`. It reads every process of the machine."""
    open_files = {link: name for pid in pids for link, name in read_open_files(pid).items()}
    if "anon_inode:[io_uring]" in open_files.values():
        raise DeadlockNotProvenError("an io_uring may finish work and wake a thread")
    pipes = {name for wait in waits for name in wait.pipes}
    memory = {wait.memory for wait in waits if wait.memory}
    _require_both_ends(pipes, open_files)
    if not (pipes or memory or any(wait.is_for_child for wait in waits)):
        return

    if pipes or memory:
        _require_no_descriptor_passing(pids, set(open_files.values()))
    for pid in set(psutil.pids()).difference(pids):
        try:
            # A tracer waits for its tracee just as for a child.
            if int(read_status(Path(f"/proc/{pid}"))["TracerPid"]) in thread_ids:
                raise DeadlockNotProvenError(f"it is tracing process {pid}")
            if (pipes or memory) and _holds_resource(pid, pipes, memory):
                raise DeadlockNotProvenError(
                    f"process {pid}, outside it, holds a pipe or lock that it waits on"
                )
        except (PermissionError, FileNotFoundError, ProcessLookupError):
            continue


def _require_no_descriptor_passing(pids: Collection[int], open_files: set[str]) -> None:
    """Only a Unix socket could pass the tree's descriptors to an unreadable process."""
    sockets = open_files.difference(read_open_files(os.getpid()).values())
    if not any(name.startswith("socket:") for name in sockets):
        return
    for pid in pids:
        if any(each.connected and each.name in sockets for each in read_unix_sockets(pid)):
            raise DeadlockNotProvenError(
                "it may have sent a pipe or lock that it waits on over a Unix socket"
            )


def _require_both_ends(pipes: set[str], open_files: dict[Path, str]) -> None:
    ends = dict.fromkeys(pipes, 0)
    for link, name in open_files.items():
        # A pipe with another owner was created outside the tree.
        if name in pipes and link.stat().st_uid == link.lstat().st_uid:
            ends[name] |= link.lstat().st_mode & BOTH_PIPE_ENDS
    if any(found != BOTH_PIPE_ENDS for found in ends.values()):
        raise DeadlockNotProvenError("it waits on a pipe whose other end is outside it")


def _holds_resource(pid: int, pipes: set[str], memory: set[tuple[str, int]]) -> bool:
    files = read_open_files(pid)
    if not pipes.isdisjoint(files.values()):
        return True
    if not memory:
        return False
    reachable = {mapping.file for mapping in read_mappings(pid)}
    for link, name in files.items():
        with contextlib.suppress(FileNotFoundError):
            if name.startswith(("/memfd:", "/dev/shm/")):
                file = link.stat()
                device = f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}"
                reachable.add((device, file.st_ino))
    return not memory.isdisjoint(reachable)
