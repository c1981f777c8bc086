"""Runs the command of `--on-hang`, without delaying the monitor."""

import os
import threading
from collections.abc import Callable

from stallscope.harness.process.exit_status import describe_exit
from stallscope.harness.process.managed_process import ManagedProcess
from stallscope.reports.fingerprints import compute_fingerprint
from stallscope.reports.schema.report import CaseReport
from stallscope.reports.store.run_directory import RunDirectory

_GRACE_SECONDS = 2


class HookRunner:
    def __init__(self, command: str, timeout_seconds: float, notify: Callable[[str], None]) -> None:
        self._command, self._timeout_seconds, self._notify = command, timeout_seconds, notify
        self._threads: list[threading.Thread] = []

    def start_hook(self, case: CaseReport, directory: RunDirectory, server_pid: int | None) -> None:
        """The incident is passed in variables, and never as part of the shell command."""
        variables = {
            "INCIDENT": case.id,
            "CAUSE": case.cause,
            "SUMMARY": case.summary,
            "LOCATION": case.location and case.location.summary,
            "FINGERPRINT": compute_fingerprint(case),
            "RUN_DIRECTORY": directory.path.absolute(),
            "INCIDENT_DIRECTORY": directory.open_case(case.id).path.absolute(),
            "SERVER_PID": server_pid,
        }
        environment = os.environ | {
            f"STALLSCOPE_{name}": str(value or "") for name, value in variables.items()
        }
        thread = threading.Thread(target=self._run_hook, args=(case.id, environment), daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def close(self) -> None:
        """Waits for the hooks that are running."""
        for thread in self._threads:
            thread.join()

    def _run_hook(self, case_id: str, environment: dict[str, str]) -> None:
        command = ["/bin/sh", "-c", self._command]
        try:
            with ManagedProcess(command, env=environment, grace_seconds=_GRACE_SECONDS) as process:
                if (returncode := process.wait(self._timeout_seconds)) is None:
                    outcome = f"was terminated at its timeout of {self._timeout_seconds:g} s"
                else:
                    process.release()  # It may have started a new server in the background.
                    outcome = describe_exit(returncode)
        except OSError as error:
            outcome = f"could not be started: {error.strerror}"
        self._notify(f"{case_id}: the hook {outcome}")
