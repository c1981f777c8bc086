"""The drill's handle for its job: a process that executes every run on one engine target.

It is a separate process so that a control can suspend it, and a single one so that torch is
imported once.
"""

import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing import Pipe
from typing import Any, Self

from stallscope.harness.errors import TargetError
from stallscope.harness.process.log_tail import LogTail
from stallscope.harness.process.managed_process import (
    ManagedProcess,
    build_module_command,
    make_scratch_path,
)
from stallscope.harness.runner.listener import RunListener
from stallscope.harness.runner.options import RunOptions
from stallscope.reports.schema.report import Environment

CLOCK_JUMP_SIGNAL = signal.SIGUSR1
CLOCK_JUMP_MARKER = "clock-jumped"
_EXIT_TIMEOUT_SECONDS = 1


@dataclass(frozen=True)
class Activity:
    case_id: str
    text: str


class DrillJob:
    """Each request names a method of `JobServer`. The reply is its result or its exception."""

    def __init__(self, device: str, listener: RunListener) -> None:
        self._listener, self._log = listener, LogTail()
        self.scratch = make_scratch_path()
        self._connection, job_connection = Pipe()
        output = self._log.open_pipe()
        with job_connection:
            self._process = ManagedProcess(
                build_module_command(f"{__package__}.job_server", job_connection.fileno(), device),
                stdout=output,
                stderr=output,
                pass_fds=[job_connection.fileno()],
                scratch=self.scratch,
            )
        os.close(output)
        self.pid = self._process.pid

    def read_environment(self) -> Environment:
        """Waits until the device is open. Call it first."""
        environment: Environment = self._receive_reply()
        return environment

    def start_compiling(self, scenarios: Sequence[str]) -> None:
        self._call_method("start_compiling", scenarios)

    def replace_worker(self, environment: Mapping[str, str]) -> None:
        self._call_method("replace_worker", environment)

    def get_worker_pid(self) -> int:
        return int(self._call_method("get_worker_pid"))

    def start_run(self, options: RunOptions) -> None:
        self._connection.send(("execute_run", options))

    def wait_for_run(self, timeout_seconds: float | None = None) -> bool:
        """Returns whether the run has ended. With a timeout, it also returns at each activity."""
        while self._connection.poll(timeout_seconds):
            if not isinstance(message := self._receive_reply(), Activity):
                return True
            self._listener.on_activity(message.case_id, message.text)
            if timeout_seconds is not None:
                break
        return False

    def _call_method(self, name: str, *arguments: object) -> Any:
        self._connection.send((name, *arguments))
        return self._receive_reply()

    def _receive_reply(self) -> Any:
        try:
            message = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.wait(_EXIT_TIMEOUT_SECONDS)
            raise TargetError(f"the drill's job failed:\n{self._log.get_text()[-2000:]}") from None
        if isinstance(message, Exception):
            raise message
        return message

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.close()
        self._connection.close()
