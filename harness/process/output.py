"""Forwards a command's output, and passes a copy to observers."""

import contextlib
import fcntl
import math
import os
import select
import termios
import threading
import time
import tty
from collections.abc import Callable, Sequence

_CHUNK_BYTES = 2**20
_BLOCKED_WRITE_SECONDS = 0.05
_TERMINAL_BUFFER_BYTES = 2**17
# Rows and columns. Progress bars print nothing at 0x0, and truncate their text to the width.
_DEFAULT_WINDOW_SIZE = (50, 200)


class OutputForwarder:
    """Copies from `write_end`, which is for the command, to the descriptor `destination`."""

    def __init__(
        self, destination: int, observers: Sequence[Callable[[bytes], None]], use_terminal: bool
    ) -> None:
        self.byte_count = 0
        self._destination, self._observers = destination, observers
        self._write_start_time = math.inf
        self._read_end, self.write_end = _open_terminal() if use_terminal else os.pipe()
        # With the default pipe size, a fast writer mostly waits for this thread to wake.
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._read_end, fcntl.F_SETPIPE_SZ, _CHUNK_BYTES)
        self._stop_event = os.eventfd(0)
        self._is_open = True
        self._thread = threading.Thread(target=self._forward_output, daemon=True)
        self.copy_window_size()

    @property
    def is_blocked(self) -> bool:
        """The reader of `destination` is not consuming the output."""
        return time.monotonic() - self._write_start_time > _BLOCKED_WRITE_SECONDS

    def start(self) -> None:
        self._thread.start()

    def copy_window_size(self) -> None:
        size = (0, 0)
        with contextlib.suppress(termios.error):
            size = termios.tcgetwinsize(self._destination)
        with contextlib.suppress(termios.error):
            if self._is_open:
                termios.tcsetwinsize(self._read_end, size if all(size) else _DEFAULT_WINDOW_SIZE)

    def close(self, timeout_seconds: float | None = None) -> None:
        """Forwards the buffered output. Any later output is forwarded by a `cat` process."""
        os.eventfd_write(self._stop_event, 1)
        self._thread.join(timeout_seconds)
        if self._thread.is_alive():
            return
        os.close(self._stop_event)
        if self._is_open:
            self._start_cat()
            self._close_read_end()

    def _start_cat(self) -> None:
        """A process that the command left running must not get SIGPIPE."""
        actions = [
            (os.POSIX_SPAWN_DUP2, self._read_end, 0),
            (os.POSIX_SPAWN_DUP2, self._destination, 1),
            (os.POSIX_SPAWN_CLOSE, 2),
        ]
        with contextlib.suppress(OSError):
            pid = os.posix_spawnp("cat", ["cat"], os.environ, file_actions=actions, setsigmask=())
            threading.Thread(target=_reap_process, args=(pid,), daemon=True).start()

    def _forward_output(self) -> None:
        # Not `select`, which fails in a caller that has over 1,024 files open.
        poller = select.poll()
        poller.register(self._read_end, select.POLLIN)
        poller.register(self._stop_event, select.POLLIN)
        while self._is_open and self._stop_event not in dict(poller.poll()):
            self._copy_chunk()
        # At most one buffer, since a remaining process may write indefinitely.
        byte_limit = self.byte_count + _TERMINAL_BUFFER_BYTES
        with contextlib.suppress(OSError):
            byte_limit += fcntl.fcntl(self._read_end, fcntl.F_GETPIPE_SZ) if self._is_open else 0
        while (
            self._is_open
            and self.byte_count < byte_limit
            and self._read_end in dict(poller.poll(0))
        ):
            self._copy_chunk()

    def _copy_chunk(self) -> None:
        # A terminal reports end of file as an error. After a failed write, closing the read end
        # passes the broken pipe on to the command.
        with contextlib.suppress(OSError):
            if data := os.read(self._read_end, _CHUNK_BYTES):
                self.byte_count += len(data)
                for observer in self._observers:
                    observer(data)
                self._write_start_time = time.monotonic()
                while data:
                    select.select([], [self._destination], [])
                    with contextlib.suppress(BlockingIOError):
                        data = data[os.write(self._destination, data) :]
                self._write_start_time = math.inf
                return
        self._close_read_end()

    def _close_read_end(self) -> None:
        self._is_open, self._write_start_time = False, math.inf
        os.close(self._read_end)


def _reap_process(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)


def _open_terminal() -> tuple[int, int]:
    try:
        read_end, write_end = os.openpty()
    except OSError:
        return os.pipe()
    tty.setraw(write_end)
    return read_end, write_end
