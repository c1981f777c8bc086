"""The process of a `DrillJob`: job_server.py CONNECTION_FD DEVICE"""

import signal
import sys
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Event
from typing import cast, override

from stallscope.harness.drill.job import CLOCK_JUMP_MARKER, CLOCK_JUMP_SIGNAL, Activity
from stallscope.harness.errors import TargetError
from stallscope.harness.runner.cancellation import Cancellation
from stallscope.harness.runner.health import build_health_check_case
from stallscope.harness.runner.listener import RunListener
from stallscope.harness.runner.options import RunOptions
from stallscope.harness.runner.run import execute_run
from stallscope.harness.targets.base import TargetConfig
from stallscope.harness.targets.engine.target import EngineTarget
from stallscope.harness.targets.factory import open_target
from stallscope.scenarios.cases import expand_scenario
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.loader import load_scenario

_DAY_SECONDS = 86_400


class JobServer(RunListener):
    def __init__(self, target: EngineTarget, connection: Connection) -> None:
        self._target, self._connection = target, connection
        self._run_directory: Path | None = None
        self._clock_offset_seconds = 0

    def serve_requests(self) -> None:
        self._install_clock_jump_handler()
        self._connection.send(self._target.environment)
        while True:
            method_name, *arguments = self._connection.recv()
            self._connection.send(getattr(self, method_name)(*arguments))

    def start_compiling(self, scenarios: Sequence[str]) -> None:
        if self._target.environment.device == "cuda":
            cases = [expand_scenario(load_scenario(name, {}).on_gpu)[0] for name in scenarios]
            self._target.start_compiling([*cases, build_health_check_case()])

    def replace_worker(self, environment: Mapping[str, str]) -> None:
        self._target.replace_worker(environment)

    def get_worker_pid(self) -> int:
        return self._target.get_worker_pid()

    def execute_run(self, options: RunOptions) -> None:
        self._run_directory = options.out
        execute_run(options, self, Cancellation(Event()), self._target)
        self._run_directory, self._clock_offset_seconds = None, 0

    @override
    def on_activity(self, case_id: str, text: str) -> None:
        self._connection.send(Activity(case_id, text))

    def _install_clock_jump_handler(self) -> None:
        """Patches `time` in this process only; the system clock is not changed."""
        real_time_ns = time.time_ns
        time.time_ns = lambda: real_time_ns() + self._clock_offset_seconds * 10**9
        time.time = lambda: time.time_ns() / 10**9

        def jump_clock(*_: object) -> None:
            if self._run_directory:
                self._clock_offset_seconds = -self._clock_offset_seconds or _DAY_SECONDS
                (self._run_directory / CLOCK_JUMP_MARKER).touch()

        signal.signal(CLOCK_JUMP_SIGNAL, jump_clock)


def main(connection: Connection, device: str) -> None:
    try:
        with open_target(TargetConfig(device)) as target:
            JobServer(cast("EngineTarget", target), connection).serve_requests()
    except (InputError, TargetError, OSError) as error:
        connection.send(error)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), sys.argv[2])
