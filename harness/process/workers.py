"""Finds the processes of a tree that do the work: distributed ranks and server engines."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

import psutil

_MAX_LOCAL_RANKS = 1024
# vLLM and SGLang set no RANK, but give each worker a title.
_WORKER_TITLE = re.compile(r"\S*::(?:Worker|scheduler)(?:_[A-Z_]+\d+)+\b")
_ENGINE_TITLE = re.compile(r"\S*::(?:EngineCore|Worker|scheduler)")


def find_rank_processes(members: Sequence[psutil.Process]) -> dict[int, list[int]]:
    """The pids of each rank, eldest first. A local rank that has exited has none."""
    return _find_titled_ranks(members) or _find_torchrun_ranks(members)


def sort_workers_first(members: Sequence[psutil.Process]) -> list[int]:
    """Pids of ranks, then of server engines, then the rest. Waiting launchers come last."""
    rank_pids = {pids[0] for pids in find_rank_processes(members).values() if pids}

    def get_priority(member: psutil.Process) -> tuple[bool, bool, bool]:
        return (
            member.pid not in rank_pids,
            not is_server_engine(member),
            _is_waiting_for_child(member),
        )

    return [member.pid for member in sorted(members, key=get_priority)]


def is_server_engine(process: psutil.Process) -> bool:
    return bool(_ENGINE_TITLE.match(_read_title(process)))


def _find_titled_ranks(members: Sequence[psutil.Process]) -> dict[int, list[int]]:
    """A title ends in its coordinates, such as `_PP1_TP0`, whose order is the order of ranks."""
    by_coordinates: dict[tuple[int, ...], list[int]] = {}
    for member in members:
        if title := _WORKER_TITLE.match(_read_title(member)):
            coordinates = tuple(map(int, re.findall(r"\d+", title[0])))
            by_coordinates.setdefault(coordinates, []).append(member.pid)
    return {
        coordinates[0] if len(coordinates) == 1 else index: by_coordinates[coordinates]
        for index, coordinates in enumerate(sorted(by_coordinates))
    }


def _find_torchrun_ranks(members: Sequence[psutil.Process]) -> dict[int, list[int]]:
    pids_by_rank: dict[int, list[int]] = {}
    for member in members:
        with contextlib.suppress(psutil.Error, KeyError, ValueError):
            variables = member.environ()
            rank, local_rank = int(variables["RANK"]), int(variables["LOCAL_RANK"])
            # If the tree's root is itself a rank, its peers are outside the tree.
            if member is members[0]:
                return {}
            pids_by_rank.setdefault(rank, []).append(member.pid)
            for peer in range(min(int(variables["LOCAL_WORLD_SIZE"]), _MAX_LOCAL_RANKS)):
                pids_by_rank.setdefault(rank - local_rank + peer, [])
    return pids_by_rank


def _read_title(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        return next(iter(process.cmdline()), "")
    return ""


def _is_waiting_for_child(process: psutil.Process) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process.pid}/wchan").read_text() == "do_wait"
    return False
