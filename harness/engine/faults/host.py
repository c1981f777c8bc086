"""Faults that block, stop or terminate the worker process."""

import ctypes
import os
import resource
import signal
import threading
from collections.abc import Callable

import psutil

_LEAK_HEADROOM_BYTES = 256 * 2**20


def trigger_past_4k(action: Callable[[], None]) -> Callable[[int], None]:
    return lambda context_length: action() if context_length > 4096 else None


def take_locks_in_both_orders() -> None:
    pool_lock, statistics_lock = threading.Lock(), threading.Lock()
    # Forces the interleaving that deadlocks.
    first_locks_held = threading.Barrier(2)

    def log_statistics() -> None:
        with statistics_lock:
            first_locks_held.wait()
            pool_lock.acquire()

    threading.Thread(target=log_statistics, name="statistics", daemon=True).start()
    with pool_lock:
        first_locks_held.wait()
        statistics_lock.acquire()


def lock_native_mutex_twice() -> None:
    # Unlike CDLL, PyDLL keeps the GIL during the call.
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def stop_process() -> None:
    os.kill(os.getpid(), signal.SIGSTOP)


def kill_process() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def leak_memory() -> None:
    """Lowers its own address-space limit first, so that other processes are unaffected."""
    limit = psutil.Process().memory_info().vms + _LEAK_HEADROOM_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    leaked = []
    while True:
        # The pages are never written, because slow page faults would be a stall of their own.
        leaked.append(bytes(_LEAK_HEADROOM_BYTES // 4))
