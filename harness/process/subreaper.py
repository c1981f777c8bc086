"""Runs a command, and terminates all its descendants when the supervisor disconnects or dies.

Usage: subreaper.py CONTROL_FD SCRATCH GRACE_SECONDS COMMAND... It sends the command's pid (or a
negated errno), and later its return code. A byte from the supervisor leaves descendants running.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

# Not typing.TYPE_CHECKING: that import would delay the start of every command.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    import psutil

_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
# These remove their program's shared memory after it exits, and then exit.
_CLEANUP_HELPERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
_CLEANUP_GRACE_SECONDS = 1
_POLL_SECONDS = 0.02


def _send_integer(control: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.write(control, b"%d" % number)


def _reap_children(control: int, command_pid: int, exited_pids: set[int]) -> None:
    """Returns when no descendant is left."""
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            exited_pids.add(pid)
            if pid == command_pid:
                _send_integer(control, os.waitstatus_to_exitcode(status))


def terminate_gracefully(
    list_processes: "Callable[[], Iterable[psutil.Process]]", grace_seconds: float
) -> None:
    """Sends SIGTERM to `list_processes()`, and waits up to `grace_seconds` for it to be empty.

    Processes that start later, such as a handler's cleanup commands, are not signalled. The caller
    sends SIGKILL to those that remain.
    """
    import psutil

    deadline = time.monotonic() + grace_seconds
    for process in list_processes():
        with contextlib.suppress(psutil.Error):
            if not _is_cleanup_helper(process):
                process.terminate()
                process.resume()  # A stopped process cannot run its handler.
    while list(list_processes()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _is_cleanup_helper(process: "psutil.Process") -> bool:
    command_line = " ".join(process.cmdline())
    return any(name in command_line for name in _CLEANUP_HELPERS)


def _terminate_descendants(
    reaper: threading.Thread, exited_pids: set[int], grace_seconds: float
) -> None:
    if not reaper.is_alive():
        return
    import site

    site.main()  # Deferred by -S, since only this function needs an installed package.
    import psutil

    def list_descendants() -> list[psutil.Process]:
        descendants = psutil.Process().children(recursive=True)
        exited_pids.update(process.pid for process in descendants)
        return descendants

    if grace_seconds:
        terminate_gracefully(list_descendants, grace_seconds)
    cleanup_deadline = time.monotonic() + _CLEANUP_GRACE_SECONDS
    while reaper.is_alive():
        for process in list_descendants():
            with contextlib.suppress(psutil.Error):
                if time.monotonic() > cleanup_deadline or not _is_cleanup_helper(process):
                    process.kill()
        reaper.join(_POLL_SECONDS)


def _remove_shared_memory(exited_pids: set[int]) -> None:
    """LLVM's OpenMP names a file after its process, and removes it only at a normal exit."""
    for pid in exited_pids:
        with contextlib.suppress(OSError):
            os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")  # noqa: PTH108


def allow_ptracer(pid: int) -> None:
    """Under Yama only an ancestor may read our stacks, and a supervisor's py-spy is none."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)


def _spawn_command(command: list[str]) -> int:
    """Its pid, or a negated errno."""
    supervisor, (failure, report_failure) = os.getppid(), os.pipe()
    if not (pid := os.fork()):
        try:
            allow_ptracer(supervisor)
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            os.execvp(command[0], command)
        except OSError as error:
            _send_integer(report_failure, -(error.errno or 1))
        finally:
            os._exit(127)
    os.close(report_failure)
    if errno := os.read(failure, 32):
        os.waitpid(pid, 0)
    return int(errno or pid)


def _supervise_command(control: int, grace_seconds: float, command: list[str]) -> None:
    # Descendants that detach are reparented to this process, not to init.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if (pid := _spawn_command(command)) < 0:
        _send_integer(control, pid)
        return
    # The command stays in the supervisor's process group. This process must survive a killpg.
    os.setsid()
    os.closerange(0, control)
    os.closerange(control + 1, os.sysconf("SC_OPEN_MAX"))
    _send_integer(control, pid)
    exited_pids: set[int] = set()
    reaper = threading.Thread(target=_reap_children, args=(control, pid, exited_pids), daemon=True)
    reaper.start()
    with contextlib.suppress(ConnectionError):
        if os.read(control, 1):
            return
    _terminate_descendants(reaper, exited_pids, grace_seconds)
    _remove_shared_memory(exited_pids)


def main(control: int, scratch: str, grace_seconds: float, command: list[str]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    # Where it is ignored, as some job runners leave it, no child's exit is reported.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.set_inheritable(control, False)
    if not scratch:
        _supervise_command(control, grace_seconds, command)
        return
    os.mkdir(scratch, 0o700)  # noqa: PTH102
    try:
        _supervise_command(control, grace_seconds, command)
    finally:
        import shutil

        shutil.rmtree(scratch)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]), sys.argv[4:])
