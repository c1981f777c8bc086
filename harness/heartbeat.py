"""`progress()`, by which a watched program reports a finished unit of work."""

import contextlib
import mmap
import os

PROGRESS_VARIABLE = "STALLSCOPE_PROGRESS"
_FILE_NAME = "stallscope-progress"
_COUNTER_BYTES = 8

_count: memoryview | None = None


def progress() -> None:
    """Reports a finished unit of work. It has no effect unless the program is watched."""
    global _count
    if _count is None:
        _count = _open_counter()
    # Concurrent callers may lose an increment. The watcher only tests for a change.
    _count[0] += 1


def _open_counter() -> memoryview:
    with contextlib.suppress(KeyError, OSError, ValueError):
        path = os.environ[PROGRESS_VARIABLE]
        # The watcher may have exited, and its pid been reused by a process with other files.
        if f"memfd:{_FILE_NAME}" in os.readlink(path):  # noqa: PTH115
            with open(path, "r+b", buffering=0) as file:  # noqa: PTH123
                return _map_counter(file.fileno())
    return memoryview(bytearray(_COUNTER_BYTES)).cast("Q")


def _map_counter(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, _COUNTER_BYTES)).cast("Q")


class ProgressCounter:
    """The watcher's side. It is opened by path, since many launchers close what they inherit."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.environment = {PROGRESS_VARIABLE: f"/proc/{os.getpid()}/fd/{descriptor}"}
        self._count = _map_counter(descriptor)

    @classmethod
    def create(cls) -> "ProgressCounter":
        # Deferred, so that a program that only calls progress() does not load ctypes.
        from stallscope.kernels import anonymous_file

        return cls(anonymous_file.create_anonymous_file(_FILE_NAME, _COUNTER_BYTES))

    @property
    def call_count(self) -> int:
        return self._count[0]

    def close(self) -> None:
        self._count.release()
        os.close(self.descriptor)


def reset_counter() -> None:
    """Makes the next `progress()` read `PROGRESS_VARIABLE` again."""
    global _count
    _count = None
