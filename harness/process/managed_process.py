"""A child process whose descendants never outlive this process, even after a SIGKILL."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

_SUBREAPER_SCRIPT = Path(__file__).with_name("subreaper.py")
_EXIT_TIMEOUT_SECONDS = 10


def build_module_command(name: str, *arguments: object) -> list[str]:
    """-P, or a directory named stallscope in the working directory would shadow the package."""
    return [sys.executable, "-P", "-m", name, *map(str, arguments)]


def make_scratch_path() -> Path:
    """A name for `ManagedProcess(scratch=...)`."""
    return Path(tempfile.gettempdir(), f"stallscope-{os.urandom(8).hex()}")


def wait_readable(descriptor: int, seconds: float | None) -> bool:
    """Not with `select`, which fails in a caller that has over 1,024 files open."""
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(None if seconds is None else 1000 * max(seconds, 0)))


class ManagedProcess:
    """`scratch` is a directory that exists until `close` or `release`.

    With `grace_seconds`, descendants get SIGTERM and that long to exit before SIGKILL. Set it for
    any program of the user's.

    Raises `OSError` if the command cannot be started.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        stdin: int | None = subprocess.DEVNULL,
        stdout: int | None = None,
        stderr: int | None = None,
        pass_fds: Sequence[int] = (),
        scratch: Path | None = None,
        grace_seconds: float = 0,
    ) -> None:
        self._grace_seconds = grace_seconds
        self._control, subreaper_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._returncode: int | None = None
        with subreaper_end:
            self.subreaper = subprocess.Popen(
                [
                    sys.executable,
                    "-PS",
                    _SUBREAPER_SCRIPT,
                    str(subreaper_end.fileno()),
                    scratch or "",
                    str(grace_seconds),
                    *command,
                ],
                env=env,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=(subreaper_end.fileno(), *pass_fds),
            )
        self.pid = int(self._control.recv(32) or 0)
        if self.pid <= 0:
            self.close()
            reason = os.strerror(-self.pid) if self.pid else "its subreaper process failed"
            raise OSError(-self.pid, reason, command[0])

    def wait(self, seconds: float | None = 0) -> int | None:
        """The return code, negative for a signal, or None if it still runs after `seconds`."""
        is_pending = self._returncode is None and self._control.fileno() >= 0
        if is_pending and wait_readable(self._control.fileno(), seconds):
            self._returncode = int(self._control.recv(32) or self.subreaper.wait())
        return self._returncode

    def release(self) -> None:
        """Leaves running whatever is still running."""
        with contextlib.suppress(OSError):
            self._control.send(b"r")
        self.close()

    def close(self) -> None:
        """Terminates the command and all its descendants. `wait` then has the return code."""
        if self._control.fileno() < 0:
            return
        with self._control:
            self._control.shutdown(socket.SHUT_WR)
            # A process blocked in a driver cannot die yet. The subreaper stays until it has.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.subreaper.wait(self._grace_seconds + _EXIT_TIMEOUT_SECONDS)
            with contextlib.suppress(ConnectionError):
                self.wait(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
