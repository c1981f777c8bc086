"""Samples a process tree."""

import contextlib
import re
import time

import psutil
from pydantic import Field

from stallscope.harness.process.procfs import Thread, read_open_files, read_threads
from stallscope.reports.redaction.text import register_command_secrets
from stallscope.reports.schema.record import Record, Seconds
from stallscope.scenarios.errors import InputError

_MIN_SCAN_INTERVAL_SECONDS = 0.5
_GPU_DEVICE = re.compile(r"/dev/(nvidia\d+|dxg)")


class ProcessSample(Record):
    cpu_seconds: Seconds
    resident_bytes: int
    processes: int
    stopped: list[int] = Field(default_factory=list)


class ProcessTree:
    scan_cpu_share = 0.005
    """Finding descendants reads every process of the machine, and may take this share of a core."""

    def __init__(self, root: psutil.Process) -> None:
        self.root = root
        self._members = [root]
        self._next_scan_time = 0.0

    def get_members(self, fresh: bool = False) -> list[psutil.Process]:
        """The root, then its descendants."""
        if fresh or time.monotonic() >= self._next_scan_time:
            started = time.thread_time()
            with contextlib.suppress(psutil.Error):
                self._members = [self.root, *self.root.children(recursive=True)]
            interval = max(
                (time.thread_time() - started) / self.scan_cpu_share, _MIN_SCAN_INTERVAL_SECONDS
            )
            self._next_scan_time = time.monotonic() + interval
        return self._members

    def read_threads(self) -> list[Thread]:
        return [thread for member in self.get_members() for thread in read_threads(member.pid)]

    def find_gpu_users(self, fresh: bool = False) -> list[int]:
        """The members that have a GPU of this machine open."""
        pids = []
        for member in self.get_members(fresh):
            with contextlib.suppress(OSError):
                if any(map(_GPU_DEVICE.fullmatch, read_open_files(member.pid).values())):
                    pids.append(member.pid)
        return pids

    def read_sample(self, may_have_grown: bool = True) -> ProcessSample | None:
        """None if no member could be read."""
        cpu_seconds, resident_bytes, stopped, process_count = 0.0, 0, [], 0
        for member in self.get_members() if may_have_grown else self._members:
            with contextlib.suppress(psutil.Error), member.oneshot():
                # With reaped children's time, so that a compiler's is not lost when it ends.
                cpu_seconds += sum(member.cpu_times()[:4])
                resident_bytes += member.memory_info().rss
                stopped += [member.pid] * (member.status() == psutil.STATUS_STOPPED)
                process_count += 1
        if not process_count:
            return None
        return ProcessSample(
            cpu_seconds=cpu_seconds,
            resident_bytes=resident_bytes,
            processes=process_count,
            stopped=stopped,
        )


def open_process_tree(pid: int) -> ProcessTree:
    """The tree that `--pid` names. The secrets that it was started with are hidden from now on."""
    try:
        tree = ProcessTree(psutil.Process(pid))
    except (psutil.Error, ValueError, OverflowError):
        raise InputError(f"--pid: there is no process {pid} that can be read") from None
    with contextlib.suppress(psutil.Error):
        register_command_secrets(tree.root.cmdline())
        register_command_secrets((), tree.root.environ())
    return tree


def has_ended(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        # A main thread that has left before the others shows as a zombie too.
        is_zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return is_zombie or not process.is_running()
    return True
