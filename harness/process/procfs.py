"""What Linux says about each thread. psutil has neither a thread's state nor its wait."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_UNIX_SOCKET = re.compile(r"^(?:\S+ ){5}(\d\d) +(\d+) ?(.*)", re.M)


class Thread(NamedTuple):
    pid: int
    id: int
    name: str
    state: str
    """R runs or wants to, S sleeps, D waits for a device, T is stopped, t is in a debugger."""
    cpu_seconds: float

    @property
    def directory(self) -> Path:
        return Path(f"/proc/{self.pid}/task/{self.id}")

    def read(self, file: str) -> str:
        return (self.directory / file).read_text(errors="replace").strip()


def read_threads(pid: int) -> Iterator[Thread]:
    """Leaves out those that end while they are read."""
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError, IndexError):
                head, _, tail = (task / "stat").read_bytes().rpartition(b")")
                fields = tail.split()
                cpu_seconds = (int(fields[11]) + int(fields[12])) / _TICKS_PER_SECOND
                name = head.partition(b"(")[2].decode(errors="replace")
                yield Thread(pid, int(task.name), name, fields[0].decode(), cpu_seconds)


def read_status(directory: Path) -> dict[str, str]:
    """The `status` file of a process or thread."""
    lines = (directory / "status").read_text(errors="replace").split("\n")
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def read_open_files(pid: int) -> dict[Path, str]:
    """From each link in /proc to what it names. psutil lists only regular files."""
    files = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            files[link] = str(link.readlink())
    return files


class UnixSocket(NamedTuple):
    name: str
    """As `open_files` gives it."""
    connected: bool
    path: str


def read_unix_sockets(pid: int) -> list[UnixSocket]:
    """All those of its network namespace, whoever holds them."""
    table = Path(f"/proc/{pid}/net/unix").read_text(errors="replace")
    return [
        UnixSocket(f"socket:[{inode}]", state == "03", path)
        for state, inode, path in _UNIX_SOCKET.findall(table)
    ]


def read_cpu_wait_seconds(pid: int) -> float | None:
    """For how long its main thread has been ready to run and had no core."""
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9
    return None


def read_oom_kill_count() -> int | None:
    """How many processes the kernel has killed for memory since it booted."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return None
