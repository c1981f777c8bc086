"""Starts a command with its streams, descriptors and signals passed through.

This module imports little, so that the command's start is not delayed.
"""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from stallscope.harness.heartbeat import ProgressCounter
from stallscope.harness.probe.installation import build_probe_environment
from stallscope.harness.process.log_tail import LogTail
from stallscope.harness.process.managed_process import ManagedProcess, make_scratch_path
from stallscope.harness.process.output import OutputForwarder
from stallscope.harness.process.signals import TERMINATION_SIGNALS, SignalForwarder
from stallscope.harness.process.standard_streams import fill_closed_streams
from stallscope.harness.watchdog.collectors.core_dump_setup import build_core_dump_environment
from stallscope.scenarios.errors import InputError

if TYPE_CHECKING:
    from stallscope.harness.targets.command.progress_matcher import ProgressMatcher

_FLUSH_TIMEOUT_SECONDS = 1.0
_SNAPSHOT_TIMEOUT_SECONDS = 3.0
# A program may survive SIGINT or SIGHUP, as a shell does, so those expire. SIGTERM does not.
_SHUTDOWN_SECONDS = 60.0


class CommandLauncher:
    def __init__(
        self,
        command: Sequence[str],
        progress: str | None,
        is_output_progress: bool,
        grace_seconds: float,
        forward_signals: bool,
    ) -> None:
        """With `forward_signals`, no other thread may have started yet."""
        self.command = command
        self.log = LogTail()
        self.scratch = make_scratch_path()
        self.matchers: list[ProgressMatcher] = []
        self.may_signal = threading.Event()
        """Cleared while the command is stalled: a termination signal then awaits a snapshot."""
        self.may_signal.set()
        self._shutdown_deadline = -math.inf
        fill_closed_streams()
        inherited_descriptors = _list_inheritable_descriptors()
        # Programs buffer what they write to a pipe, which would look like a stall.
        self._forwarders = [self._create_forwarder(1, progress, is_output_progress)]
        # One channel preserves the order of two streams that have the same destination.
        if not os.path.sameopenfile(1, 2):
            self._forwarders.append(self._create_forwarder(2, progress, False))
        self._counter = ProgressCounter.create()
        dump_variables = build_core_dump_environment(self.scratch)
        environment = build_probe_environment(os.environ) | dump_variables
        if is_output_progress:
            environment["PYTHONUNBUFFERED"] = "1"
        self._signals = SignalForwarder() if forward_signals else None
        for forwarder in self._forwarders:
            forwarder.start()
        try:
            self.child = ManagedProcess(
                command,
                env=environment | self._counter.environment,
                stdin=None,
                stdout=self._forwarders[0].write_end,
                stderr=self._forwarders[-1].write_end,
                pass_fds=inherited_descriptors,
                scratch=self.scratch if dump_variables else None,
                grace_seconds=grace_seconds,
            )
        except OSError as error:
            self._close_write_ends()
            self._close_channels(None)
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
        self.start_time = time.monotonic()
        self._close_write_ends()
        if self._signals:
            self._signals.start(self.child, self._handle_signal)

    @property
    def progress_count(self) -> int:
        return self._counter.call_count + sum(matcher.match_count for matcher in self.matchers)

    @property
    def output_bytes(self) -> int:
        return sum(forwarder.byte_count for forwarder in self._forwarders)

    @property
    def is_output_blocked(self) -> bool:
        return any(forwarder.is_blocked for forwarder in self._forwarders)

    @property
    def is_termination_requested(self) -> bool:
        return time.monotonic() < self._shutdown_deadline

    def close(self, terminate: bool) -> int | None:
        """Returns the return code, or None for a command that even SIGKILL has not ended.

        Without `terminate` it waits for the command, and leaves its descendants running unless a
        termination signal ended it.
        """
        self.may_signal.set()
        try:
            if not terminate:
                self.child.wait(None)
                if not self.is_termination_requested:
                    self.child.release()
        finally:
            self.child.close()
            self._close_channels(_FLUSH_TIMEOUT_SECONDS if terminate else None)
        return self.child.wait()

    def _create_forwarder(
        self, destination: int, progress: str | None, use_terminal: bool
    ) -> OutputForwarder:
        observers: list[Callable[[bytes], None]] = [self.log.add_output]
        if progress is not None:
            from stallscope.harness.targets.command import progress_matcher

            pattern = progress_matcher.compile_progress_pattern(progress)
            self.matchers.append(progress_matcher.ProgressMatcher(pattern))
            observers.append(self.matchers[-1].add_output)
        return OutputForwarder(destination, observers, use_terminal or os.isatty(destination))

    def _close_write_ends(self) -> None:
        for forwarder in self._forwarders:
            os.close(forwarder.write_end)

    def _close_channels(self, flush_timeout_seconds: float | None) -> None:
        # Signals first, so that they can end this process if its reader blocks the flush.
        if self._signals:
            self._signals.close()
        for forwarder in self._forwarders:
            forwarder.close(flush_timeout_seconds)
        self._counter.close()

    def _handle_signal(self, number: int) -> None:
        if number == signal.SIGWINCH:
            for forwarder in self._forwarders:
                forwarder.copy_window_size()
        elif number in TERMINATION_SIGNALS:
            seconds = math.inf if number == signal.SIGTERM else _SHUTDOWN_SECONDS
            self._shutdown_deadline = max(self._shutdown_deadline, time.monotonic() + seconds)
            self.may_signal.wait(_SNAPSHOT_TIMEOUT_SECONDS)


def _list_inheritable_descriptors() -> list[int]:
    """Such as those of a process substitution, or of make's job server."""
    descriptors = []
    for descriptor in (int(link.name) for link in Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):
                descriptors.append(descriptor)
    return descriptors
