"""Runs the command of `--serve`, with the probe, and keeps its output."""

import os
import re
import time
from collections.abc import Callable
from threading import Event

import httpx
import psutil

from stallscope.harness.errors import RunCancelledError, TargetError, raise_if_cancelled
from stallscope.harness.probe.installation import build_probe_environment
from stallscope.harness.process.exit_status import describe_exit
from stallscope.harness.process.log_tail import LogTail
from stallscope.harness.process.managed_process import ManagedProcess, make_scratch_path
from stallscope.harness.process.tree import ProcessTree
from stallscope.harness.targets.server.adapters.base import MODELS_PATH
from stallscope.harness.targets.server.connection import Connection
from stallscope.harness.targets.server.errors import ServerStartError
from stallscope.harness.watchdog.collectors.core_dump_setup import build_core_dump_environment
from stallscope.reports.redaction.text import redact, register_command_secrets
from stallscope.scenarios.errors import InputError

_START_TIMEOUT_SECONDS = 1800
_GRACE_SECONDS = 10
_POLL_SECONDS = 0.1
_STATUS_TIMEOUT_SECONDS = 2
_MAX_STARTUP_LOG_BYTES = 8 * 2**20
_QUOTED_LINE_COUNT = 12
_MAX_QUOTED_LINE_LENGTH = 500
_POLL_ACCESS_LINE = re.compile(
    rb"(?m)^.{0,200}GET /(?:metrics|health\w*|slots|is_paused|\w*server_info|v1/(?:models|loads))\b"
    rb".{0,90} 200\b.*\n"
)
# In order of preference: an exception, then any report of a failure.
_ERROR_PATTERNS = (
    re.compile(r"(?:^|[\s\]])[\w.]*(?:Error|Exception): \S"),
    re.compile(r"(?i)\b(?:error|fatal|failed|not found|no such file|denied)\b|^E "),
)
_WARNING = re.compile(r"\b(?:WARN|WARNING|INFO|DEBUG)\b|Warning: ")


class ServerLog(LogTail):
    """Omits the access lines of our own polling, which would displace all others."""

    def __init__(self, on_output: Callable[[bytes], None]) -> None:
        super().__init__()
        self._on_output = on_output
        self._unsaved = LogTail()
        self._startup_output: bytearray | None = bytearray()

    def add_output(self, data: bytes) -> None:
        data = _POLL_ACCESS_LINE.sub(b"", data)
        self._on_output(data)
        super().add_output(data)
        self._unsaved.add_output(data)
        if (output := self._startup_output) is not None and len(output) < _MAX_STARTUP_LOG_BYTES:
            output += data

    def pop_unsaved_text(self) -> str:
        """Returns the tail of the output since the previous call."""
        unsaved, self._unsaved = self._unsaved, LogTail()
        return unsaved.get_text()

    def pop_startup_text(self) -> str:
        """Returns all output so far, and stops keeping it. Past 8 MiB the middle is omitted."""
        output, self._startup_output = self._startup_output or b"", None
        text = output.decode(errors="replace")
        if len(output) < _MAX_STARTUP_LOG_BYTES:
            return text
        return f"{text.rpartition('\n')[0]}\n[output omitted]\n{self.get_text()}"


class ManagedServer:
    """Returns once the server answers. `on_wait` is called until then."""

    def __init__(
        self,
        command: str,
        connection: Connection,
        cancellation: Event,
        on_wait: Callable[[], None],
        on_output: Callable[[bytes], None],
    ) -> None:
        if _fetch_status(connection) is not None:
            raise InputError(f"--serve: something already answers at {connection.root}")
        register_command_secrets([command])
        self.log = ServerLog(on_output)
        scratch = make_scratch_path()
        dump_variables = build_core_dump_environment(scratch)
        self.core_dump_directory = scratch if dump_variables else None
        output = self.log.open_pipe()
        try:
            self.process = ManagedProcess(
                ["/bin/sh", "-c", command],
                env=build_probe_environment(
                    os.environ | dump_variables | {"PYTHONUNBUFFERED": "1"}
                ),
                stdout=output,
                stderr=output,
                scratch=self.core_dump_directory,
                grace_seconds=_GRACE_SECONDS,
            )
        finally:
            os.close(output)
        try:
            self._wait_until_ready(connection, cancellation, on_wait)
            self.tree = ProcessTree(psutil.Process(self.process.pid))
            self.log.pop_startup_text()
        except TargetError as failure:
            log = redact(self.log.pop_startup_text())
            self.close()
            raise ServerStartError(
                f"--serve: {failure}\n{_summarize_log(log)}".strip(), log
            ) from None
        except RunCancelledError as error:
            log = redact(self.log.pop_startup_text())
            self.close()
            error.add_note(_summarize_log(log))
            raise
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Sends SIGTERM, so that the server can remove its shared memory, and then SIGKILL."""
        self.process.close()

    def _wait_until_ready(
        self, connection: Connection, cancellation: Event, on_wait: Callable[[], None]
    ) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while _fetch_status(connection) in (None, 502, 503):
            on_wait()
            raise_if_cancelled(cancellation)
            if (returncode := self.process.wait(_POLL_SECONDS)) is not None:
                time.sleep(_POLL_SECONDS)  # The log's thread reads the remaining output.
                problem = f"{describe_exit(returncode)} before {connection.root} answered"
                problem += "; it must stay in the foreground" * (returncode == 0)
            elif time.monotonic() > deadline:
                problem = f"did not answer at {connection.root} within {_START_TIMEOUT_SECONDS} s"
            else:
                continue
            raise TargetError(f"the command {problem}")


def _summarize_log(log: str) -> str:
    lines = [line[:_MAX_QUOTED_LINE_LENGTH] for line in log.splitlines() if line.strip()]
    errors = (
        line
        for pattern in _ERROR_PATTERNS
        for line in lines
        if pattern.search(line) and not _WARNING.search(line)
    )
    parts = []
    if first_error := next(errors, None):
        parts.append(f"Its first error: {first_error.strip()}")
    if lines:
        parts += ["Its last lines:", *lines[-_QUOTED_LINE_COUNT:]]
    return "\n".join(parts)


def _fetch_status(connection: Connection) -> int | None:
    try:
        return connection.get(MODELS_PATH, _STATUS_TIMEOUT_SECONDS).status_code
    except httpx.HTTPError:
        return None
