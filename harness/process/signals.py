"""Forwards signals to a command, so that it receives each exactly once."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from stallscope.harness.process.managed_process import ManagedProcess
from stallscope.harness.process.procfs import read_status

TERMINATION_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_FORWARDED_SIGNALS = TERMINATION_SIGNALS | {
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGWINCH,
}
_DELIVERY_SECONDS = 0.01


class SignalForwarder:
    """Create it before any thread starts, since every thread must block the signals."""

    def __init__(self) -> None:
        self._previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED_SIGNALS)
        self._sentinel: subprocess.Popen[bytes] | None = None
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def start(self, child: ManagedProcess, before_forwarding: Callable[[int], None]) -> None:
        """`before_forwarding` gets each signal's number, and may delay its delivery."""
        self._restart_sentinel()
        arguments = (child, before_forwarding)
        self._thread = threading.Thread(target=self._forward_signals, args=arguments, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Restores the signal mask of the calling thread."""
        self._is_closed = True
        if self._thread and self._thread.ident:
            with contextlib.suppress(ProcessLookupError):
                signal.pthread_kill(self._thread.ident, signal.SIGWINCH)
            self._thread.join()
        self._stop_sentinel()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._previous_mask)

    def _forward_signals(
        self, child: ManagedProcess, before_forwarding: Callable[[int], None]
    ) -> None:
        while (number := signal.sigwait(_FORWARDED_SIGNALS)) and not self._is_closed:
            before_forwarding(number)
            time.sleep(_DELIVERY_SECONDS)
            was_sent_to_group = self._is_pending_in_sentinel(number)
            with contextlib.suppress(OSError):
                was_delivered = was_sent_to_group and os.getpgid(child.pid) == os.getpgrp()
                # After the command has exited, its pid may belong to another process.
                parent_pid = int(read_status(Path(f"/proc/{child.pid}"))["PPid"])
                is_own_child = parent_pid == child.subreaper.pid
                if is_own_child and (number == signal.SIGWINCH or not was_delivered):
                    os.kill(child.pid, number)
            if was_sent_to_group:
                self._restart_sentinel()

    def _restart_sentinel(self) -> None:
        """It inherits the mask, so a signal to the process group, such as Ctrl-C, stays pending."""
        self._stop_sentinel()
        with contextlib.suppress(OSError):
            self._sentinel = subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )

    def _stop_sentinel(self) -> None:
        if sentinel := self._sentinel:
            with sentinel:
                sentinel.kill()

    def _is_pending_in_sentinel(self, number: int) -> bool:
        with contextlib.suppress(OSError, KeyError):
            if self._sentinel:
                pending = int(read_status(Path(f"/proc/{self._sentinel.pid}"))["ShdPnd"], 16)
                return bool(pending >> (number - 1) & 1)
        return False
