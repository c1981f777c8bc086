"""Starts the watcher of a pytest process, and sends it events."""

import contextlib
import faulthandler
import io
import json
import os
import signal
import stat
import subprocess
from pathlib import Path

from stallscope.harness import heartbeat
from stallscope.harness.process.managed_process import (
    build_module_command,
    make_scratch_path,
    wait_readable,
)
from stallscope.harness.process.procfs import read_open_files
from stallscope.harness.process.subreaper import allow_ptracer
from stallscope.harness.pytest_plugin.protocol import (
    INTERRUPT_SIGNAL,
    EventKind,
    JunitConfig,
    WatcherConfig,
)
from stallscope.harness.watchdog.collectors.core_dump_setup import build_core_dump_environment
from stallscope.harness.watchdog.collectors.stacks import DUMP_SIGNAL
from stallscope.kernels.anonymous_file import create_anonymous_file

_FINISH_TIMEOUT_SECONDS = 60


class WatcherConnection:
    def __init__(
        self, run_directory: Path, command: str, is_worker: bool, junit: JunitConfig | None
    ) -> None:
        self.counter = heartbeat.ProgressCounter.create()
        events, stacks, termination = (
            create_anonymous_file(f"stallscope-{name}") for name in ("events", "stacks", "sigterm")
        )
        self._descriptors = (events, self.counter.descriptor, stacks, termination)
        # Bound here, since a test may patch `os` or `json.dumps`.
        self._write = io.FileIO(events, "w", closefd=False).write
        self._encode = json.JSONEncoder(default=str).encode
        scratch = make_scratch_path()
        dump_variables = build_core_dump_environment(scratch)
        config = WatcherConfig(
            os.getpid(),
            str(run_directory),
            str(scratch) if dump_variables else None,
            command,
            not is_worker,
            junit,
            callable(signal.getsignal(INTERRUPT_SIGNAL)),
            _list_controller_pipes() if is_worker else [],
            *self._descriptors,
        )
        launcher = subprocess.Popen(
            build_module_command("stallscope.harness.pytest_plugin.watcher", json.dumps(config)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            pass_fds=self._descriptors,
            start_new_session=True,
        )
        assert launcher.stdout
        # The watcher writes its pid, and keeps the pipe open until the report is written.
        self._status_pipe = launcher.stdout
        allow_ptracer(int(self._status_pipe.readline() or 0))
        launcher.wait()
        faulthandler.register(DUMP_SIGNAL, stacks)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            faulthandler.register(signal.SIGTERM, termination, chain=True)
            os.register_at_fork(after_in_child=_unregister_sigterm_dump)
        variables = dump_variables | self.counter.environment
        self._previous_variables = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        heartbeat.reset_counter()

    @property
    def is_alive(self) -> bool:
        return not wait_readable(self._status_pipe.fileno(), 0)

    def send_event(self, kind: EventKind, value: object = None) -> None:
        self._write(self._encode([kind, value]).encode() + b"\n")

    def close(self, interrupted: bool) -> None:
        """Returns once the report is written."""
        self.send_event("finish", interrupted)
        wait_readable(self._status_pipe.fileno(), _FINISH_TIMEOUT_SECONDS)
        self._status_pipe.close()
        faulthandler.unregister(DUMP_SIGNAL)
        _unregister_sigterm_dump()
        for descriptor in self._descriptors:
            os.close(descriptor)
        for name, value in self._previous_variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        heartbeat.reset_counter()


def _unregister_sigterm_dump() -> None:
    # Unregistering restores the default action, which would remove a handler that a test installed.
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        faulthandler.unregister(signal.SIGTERM)


def _list_controller_pipes() -> list[str]:
    """A thread of an xdist worker always reads from the controller, which never wakes a test."""
    with contextlib.suppress(OSError):
        controller_files = set(read_open_files(os.getppid()).values())
        return [
            name
            for link, name in read_open_files(os.getpid()).items()
            if name.startswith("pipe:") and name in controller_files
            if link.lstat().st_mode & stat.S_IRUSR
        ]
    return []
