"""Reads the system call in which a thread sleeps, and determines what could end the wait."""

import os
import platform
import re
import signal
import stat
import struct
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from stallscope.harness.process.procfs import (
    Thread,
    read_open_files,
    read_status,
    read_unix_sockets,
)

_SYSTEM_CALLS = {
    "x86_64": {
        "transfer": (0, 1, 19, 20),
        "futex": (202,),
        "wait": (61, 247),
        "sigsuspend": (130,),
        "poll": (7,),
        "ppoll": (271,),
        "select": (23, 270),
        "epoll": (232, 281),
    },
    "aarch64": {
        "transfer": (63, 64, 65, 66),
        "futex": (98,),
        "wait": (260, 95),
        "sigsuspend": (133,),
        "ppoll": (73,),
        "select": (72,),
        "epoll": (22,),
    },
}.get(platform.machine(), {})
_CALL_KINDS = {number: kind for kind, numbers in _SYSTEM_CALLS.items() for number in numbers}
_FUTEX_PRIVATE = 128
# The start of glibc's `pthread_mutex_t`: the lock word, the recursion count and the owner.
_MUTEX = struct.Struct("iIi")
_MUTEX_CONTENDED = 2
BOTH_PIPE_ENDS = stat.S_IRUSR | stat.S_IWUSR
"""The permissions of a link in /proc/PID/fd are the mode in which the file is open."""
# The cond in CPython's `_gil_runtime_state` follows these: the switch interval, the last holder,
# whether it is locked, and the number of switches. The futex's offset in it varies with glibc.
_GIL = struct.Struct("QQiQ")
_GIL_OFFSETS = (72, 64)
_MAX_SWITCH_MICROSECONDS = 10**8
_INNERMOST_FRAME_BYTES = 512
_FORK_SERVER = re.compile(rb"from multiprocessing\.forkserver import main; main\((\d+),")
_MULTIPROCESSING_SOCKET = re.compile(r"/(?:.*/)?pymp-\w+/")
# multiprocessing gives these random names to none but the children that it is starting.
_PRIVATE_SEMAPHORE = r"sem\.mp-\w{8}"


class DeadlockNotProvenError(Exception):
    """There is no proof: something outside the tree may end a wait, or it is unreadable."""


class SystemCall(NamedTuple):
    kind: str | None
    arguments: list[int]
    stack: int

    @property
    def has_timeout(self) -> bool:
        if self.kind in ("poll", "epoll"):
            # A negative C int means none.
            return not self.arguments[2 if self.kind == "poll" else 3] & 2**31
        pointer = {"futex": 3, "ppoll": 2, "select": 4}.get(self.kind or "")
        return pointer is not None and self.arguments[pointer] != 0


def read_system_call(thread: Thread) -> SystemCall | None:
    """None if it is running. Raises `OSError` without the right to trace, or on some kernels."""
    number, *rest = thread.read("syscall").split()
    if number in ("running", "-1"):
        return None
    *arguments, stack, _ = (int(word, 16) for word in rest)
    # A 32-bit program numbers its calls differently.
    return SystemCall(_CALL_KINDS.get(int(number)) if stack >= 2**32 else None, arguments, stack)


class MemoryMapping(NamedTuple):
    addresses: range
    permissions: str
    file: tuple[str, int]
    """Its device and inode."""
    path: str


def read_mappings(pid: int) -> list[MemoryMapping]:
    mappings = []
    for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").split("\n")[:-1]:
        span, permissions, _, device, inode, *path = line.split(maxsplit=5)
        addresses = range(*(int(end, 16) for end in span.split("-")))
        mappings.append(MemoryMapping(addresses, permissions, (device, int(inode)), "".join(path)))
    return mappings


class Wait(NamedTuple):
    """Only the process itself, a child, or a holder of these pipes or this memory can end it."""

    is_for_child: bool = False
    is_for_gil: bool = False
    owner_thread_id: int | None = None
    """The thread that holds the awaited mutex, or that is being joined."""
    has_own_pipe: bool = False
    """The process holds both ends of one of `pipes`, so its signal handler could end the wait."""
    pipes: frozenset[str] = frozenset()
    memory: tuple[str, int] | None = None


class ProcessInspector:
    """One process's memory and files, cached for the duration of one scan."""

    def __init__(self, pid: int) -> None:
        self._pid = pid

    def classify_wait(self, call: SystemCall) -> Wait:
        """Raises `DeadlockNotProvenError` unless only the tree could end the wait."""
        first, second, *_ = call.arguments
        if call.has_timeout:
            raise DeadlockNotProvenError("waits with a timeout")
        match call.kind:
            case "futex":
                return self._classify_futex(call)
            case "wait" | "sigsuspend":
                return Wait(is_for_child=True)
            case "transfer":
                return self._classify_pipes([first])
            case "poll" | "ppoll":
                polled = struct.iter_unpack("ihh", self._read_memory(first, 8 * second))
                return self._classify_pipes(number for number, _, _ in polled if number >= 0)
            case "select":
                sets = [self._read_memory(at, (first + 7) // 8) for at in call.arguments[1:4] if at]
                bits = [int.from_bytes(each, "little") for each in sets]
                return self._classify_pipes(
                    n for n in range(first) if any(b >> n & 1 for b in bits)
                )
            case "epoll":
                watched = Path(f"/proc/{self._pid}/fdinfo/{first}").read_text()
                descriptors = set(map(int, re.findall(r"^tfd: *(\d+)", watched, re.M)))
                return self._classify_pipes(descriptors - self._find_fork_server_listener())
        raise DeadlockNotProvenError(
            "sleeps, or waits for something other than a lock, a pipe or a child"
        )

    def read_handled_signals(self) -> set[int]:
        """Raises `DeadlockNotProvenError` if a timer could send one."""
        if Path(f"/proc/{self._pid}/timers").read_text():
            raise DeadlockNotProvenError(f"process {self._pid} has a POSIX timer")
        mask = int(read_status(Path(f"/proc/{self._pid}"))["SigCgt"], 16)
        return {number for number in range(1, signal.NSIG) if mask >> (number - 1) & 1}

    def is_in_terminal_foreground(self) -> bool:
        fields = Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b")")[2].split()
        process_group, foreground_group = int(fields[2]), int(fields[5])
        return process_group == foreground_group > 0

    def read_gil_switch_count(self, futex: int) -> int | None:
        """None unless `futex` belongs to a GIL that is held."""
        if "python" not in Path(self._find_mapping(futex).path).name:
            return None
        for offset in _GIL_OFFSETS:
            state = self._read_memory((futex & ~7) - offset, _GIL.size)
            interval, holder, locked, switches = _GIL.unpack(state)
            if 0 < interval < _MAX_SWITCH_MICROSECONDS and holder and locked == 1:
                return int(switches)
        return None

    def _classify_futex(self, call: SystemCall) -> Wait:
        if self._is_called_by_cuda(call):
            raise DeadlockNotProvenError("waits in the CUDA driver")
        address, operation, expected_value, *_ = call.arguments
        if operation & _FUTEX_PRIVATE:
            return Wait(owner_thread_id=self._find_mutex_owner(address, expected_value))
        mapping = self._find_mapping(address)
        if mapping.permissions.endswith("p") and "w" in mapping.permissions:
            # pthread_join waits on a word that holds the id of the joined thread.
            return Wait(owner_thread_id=self._validate_thread_id(expected_value))
        # A semaphore is mapped under a name that is deleted, and then linked under its real one.
        names = [
            entry.name
            for entry in os.scandir(f"/proc/{self._pid}/root/dev/shm")
            if entry.inode() == mapping.file[1]
        ]
        unnamed = rf"/(dev/zero|dev/shm/[^/]*|memfd:.*) \(deleted\)|/dev/shm/{_PRIVATE_SEMAPHORE}"
        if not re.fullmatch(unnamed, mapping.path) or not all(
            re.fullmatch(_PRIVATE_SEMAPHORE, name) for name in names
        ):
            raise DeadlockNotProvenError("waits on shared memory that another process can open")
        return Wait(memory=mapping.file)

    def _find_mutex_owner(self, address: int, expected_value: int) -> int | None:
        if expected_value != _MUTEX_CONTENDED:
            return None
        return self._validate_thread_id(_MUTEX.unpack(self._read_memory(address, _MUTEX.size))[2])

    def _validate_thread_id(self, value: int) -> int | None:
        return value if Path(f"/proc/{self._pid}/task/{value}").exists() else None

    def _is_called_by_cuda(self, call: SystemCall) -> bool:
        """A blocking synchronisation is a plain futex wait, but the GPU ends it."""
        code = [m for m in self._mappings if "libcuda.so" in m.path and "x" in m.permissions]
        words = memoryview(self._read_memory(call.stack, _INNERMOST_FRAME_BYTES) if code else b"")
        return any(word in each.addresses for word in words.cast("Q") for each in code)

    def _find_fork_server_listener(self) -> set[int]:
        """Only the program that owns a fork server has its key, so nobody else can wake it."""
        process = Path(f"/proc/{self._pid}")
        command_line = (process / "cmdline").read_bytes()
        if not (server := _FORK_SERVER.search(command_line)):
            return set()
        # Its children keep its command line, but may have another socket under that number.
        if command_line == Path(f"/proc/{read_status(process)['PPid']}/cmdline").read_bytes():
            return set()
        listeners = {
            s.name for s in read_unix_sockets(self._pid) if _MULTIPROCESSING_SOCKET.match(s.path)
        }
        number = int(server[1])
        return (
            {number}
            if read_open_files(self._pid).get(process / f"fd/{number}") in listeners
            else set()
        )

    def _classify_pipes(self, descriptors: Iterable[int]) -> Wait:
        names = {str(Path(f"/proc/{self._pid}/fd/{number}").readlink()) for number in descriptors}
        if not names:
            raise DeadlockNotProvenError("waits for a signal")
        if other := next((name for name in names if not name.startswith("pipe:[")), None):
            raise DeadlockNotProvenError(f"waits on {other}")
        modes = dict.fromkeys(names, 0)
        for link, name in read_open_files(self._pid).items():
            if name in names:
                modes[name] |= link.lstat().st_mode & BOTH_PIPE_ENDS
        return Wait(pipes=frozenset(names), has_own_pipe=BOTH_PIPE_ENDS in modes.values())

    @cached_property
    def _mappings(self) -> list[MemoryMapping]:
        return read_mappings(self._pid)

    def _find_mapping(self, address: int) -> MemoryMapping:
        for mapping in self._mappings:
            if address in mapping.addresses:
                return mapping
        raise DeadlockNotProvenError("waits on memory that cannot be found")

    def _read_memory(self, address: int, size: int) -> bytes:
        with Path(f"/proc/{self._pid}/mem").open("rb", buffering=0) as memory:
            data = os.pread(memory.fileno(), size, address)
        if len(data) < size:
            raise DeadlockNotProvenError("has memory that cannot be read")
        return data
