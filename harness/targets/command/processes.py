"""The processes that can be watched: a launched command, or one that was already running."""

import contextlib
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path
from threading import Event
from typing import NamedTuple

import psutil

from stallscope.harness.process.tree import ProcessTree, has_ended, open_process_tree
from stallscope.harness.targets.command.launch import CommandLauncher
from stallscope.harness.targets.command.samples import ProcessExit
from stallscope.harness.watchdog.collectors.base import StackReader
from stallscope.scenarios.errors import InputError

_SERVER_COMMAND = re.compile(
    r"(?:^|[/\s])(?:(?:vllm|sglang|ollama) serve|vllm[./]entrypoints\S+api_server"
    r"|sglang[./]launch_server|llama-server|trtllm-serve|text-generation-launcher)\b"
)
# A server that a script starts is recognized by its own log lines.
_SERVER_LOG_LINE = re.compile(
    r"\((?:APIServer|EngineCore)\w* pid=\d|(?:Prefill|Decode) batch[.,]"
    r"|^\S* ?\w? ?(?:srv|slot) +\w+:"
    r"|^INFO [\d-]{5} [\d:]{8} \[\S+\.py:\d+\] (?:Received|Added|Generated) re",
    re.MULTILINE,
)


class ProcessReading(NamedTuple):
    progress_count: int = 0
    output_bytes: int = 0
    is_output_blocked: bool = False
    deadline: float | None = None
    """On the monotonic clock."""
    is_terminating: bool = False
    exit_status: ProcessExit | None = None


class MonitoredProcess(ABC):
    tree: ProcessTree
    is_owned = True
    """It may be paused or terminated after a final diagnosis."""
    may_await_shutdown = True
    """It may be a service, which idles until SIGTERM or Ctrl-C."""
    core_dump_directory: Path | None = None
    own_signals: Collection[int] = ()
    idle_pipes: Collection[str] = ()
    request_stack_dump: StackReader | None = None

    @abstractmethod
    def read_state(self, timeout_seconds: float) -> ProcessReading:
        """Returns after `timeout_seconds`, or earlier if the process exits."""

    def set_stalled(self, is_stalled: bool) -> None:  # noqa: B027
        """Called between samples, once any evidence that was due is saved."""

    def get_log_tail(self) -> str:
        return ""

    def read_io_bytes(self) -> tuple[int, int]:
        """The bytes that the tree has read and written, including those of memory-mapped files."""
        read_bytes = written_bytes = 0
        for member in self.tree.get_members():
            if member.pid != os.getpid() and (counters := _read_io_counters(member)):
                read_bytes, written_bytes = read_bytes + counters[0], written_bytes + counters[1]
        return read_bytes, written_bytes


class _SubreaperTree(ProcessTree):
    """Rooted at the subreaper, so that detached descendants stay in it."""

    def __init__(self, subreaper_pid: int, command_pid: int) -> None:
        super().__init__(psutil.Process(subreaper_pid))
        self._command_pid = command_pid

    def get_members(self, fresh: bool = False) -> list[psutil.Process]:
        descendants = super().get_members(fresh)[1:]
        return sorted(descendants, key=lambda member: member.pid != self._command_pid)


class LaunchedProcess(MonitoredProcess):
    def __init__(self, launcher: CommandLauncher, cancellation: Event) -> None:
        """Setting `cancellation` terminates the command."""
        self._launcher, self._cancellation = launcher, cancellation
        self._is_terminating = False
        self._is_server = is_server_command(launcher.command)
        self.tree = _SubreaperTree(launcher.child.subreaper.pid, launcher.child.pid)
        self.core_dump_directory = launcher.scratch

    def read_state(self, timeout_seconds: float) -> ProcessReading:
        launcher, exit_status = self._launcher, None
        returncode = launcher.child.wait(timeout_seconds)
        self._is_terminating = launcher.is_termination_requested or self._cancellation.is_set()
        if returncode is not None:
            exit_status = ProcessExit(returncode=returncode, interrupted=self._is_terminating)
        return ProcessReading(
            launcher.progress_count,
            launcher.output_bytes,
            launcher.is_output_blocked,
            is_terminating=self._is_terminating,
            exit_status=exit_status,
        )

    def set_stalled(self, is_stalled: bool) -> None:
        if is_stalled and not self._is_terminating:
            self._launcher.may_signal.clear()
            return
        self._launcher.may_signal.set()
        if self._is_terminating and self._cancellation.is_set():
            self._launcher.child.close()

    def get_log_tail(self) -> str:
        log = self._launcher.log.get_text()
        self._is_server = self._is_server or bool(_SERVER_LOG_LINE.search(log))
        if not (self._is_server or find_server_process(self.tree)):
            return log
        from stallscope.reports.redaction.server_log import filter_server_log

        self._is_server = True
        return filter_server_log(log)


class AttachedProcess(MonitoredProcess):
    """Its output cannot be read, so a write to any file counts as output."""

    is_owned = False

    def __init__(self, pid: int, cancellation: Event) -> None:
        self.tree = open_process_tree(pid)
        if pid == os.getpid() or has_ended(self.tree.root):
            raise InputError(f"--pid: process {pid} has ended")
        self._cancellation = cancellation
        self._is_terminating = self._is_detached = False

    @property
    def has_io_counters(self) -> bool:
        return _read_io_counters(self.tree.root) is not None

    def read_state(self, timeout_seconds: float) -> ProcessReading:
        if not self._cancellation.is_set():
            time.sleep(timeout_seconds)
        if self._is_detached or has_ended(self.tree.root):
            return ProcessReading(exit_status=ProcessExit(interrupted=self._is_detached))
        self._is_terminating = self._cancellation.is_set()
        _, written_bytes = self.read_io_bytes()
        return ProcessReading(output_bytes=written_bytes, is_terminating=self._is_terminating)

    def set_stalled(self, is_stalled: bool) -> None:
        self._is_detached = self._is_terminating


def is_server_command(arguments: Sequence[str]) -> bool:
    return bool(_SERVER_COMMAND.search(" ".join(arguments)))


def find_server_process(tree: ProcessTree) -> psutil.Process | None:
    """Returns the member whose command line is that of an LLM server."""
    for member in tree.get_members():
        with contextlib.suppress(psutil.Error):
            if is_server_command(member.cmdline()):
                return member
    return None


def _read_io_counters(process: psutil.Process) -> tuple[int, int] | None:
    # psutil has no counters, or raises, where the kernel keeps none.
    with contextlib.suppress(psutil.Error, AttributeError, ValueError, RuntimeError):
        counters = process.io_counters()
        return (
            max(counters.read_chars, counters.read_bytes),
            max(counters.write_chars, counters.write_bytes),
        )
    return None
