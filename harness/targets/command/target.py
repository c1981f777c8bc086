"""Monitors a command, a process or a test. `watch` and the pytest plugin both call this."""

from collections.abc import Callable
from pathlib import Path
from threading import Event
from typing import NamedTuple

from stallscope.harness.targets.command.processes import MonitoredProcess
from stallscope.harness.targets.command.sampler import OptionalSamplers
from stallscope.harness.targets.command.samples import CommandDetectorConfig
from stallscope.harness.targets.command.session import CommandSession
from stallscope.harness.watchdog.monitor import monitor_session
from stallscope.reports.environment import describe_environment
from stallscope.reports.schema.report import CaseResult, Diagnosis


class CaseOutcome(NamedTuple):
    result: CaseResult
    has_ended: bool
    """The work ended by itself, or the watch was interrupted. Otherwise it is still running."""


class CommandTarget:
    def __init__(self, process: MonitoredProcess) -> None:
        self.environment = describe_environment("command")
        """Updated in place once the process uses a GPU."""
        self._process = process
        self._samplers = OptionalSamplers(process.tree)

    def run_case(
        self,
        config: CommandDetectorConfig,
        directory: Path,
        start_time: float,
        save_result: Callable[[CaseResult], None],
        confirm_termination: Callable[[CaseResult], bool] = lambda result: True,
    ) -> CaseOutcome:
        """`save_result` gets each result of work that is still running, before it is disturbed."""
        session = CommandSession(
            self._process, self._samplers, config, directory, start_time, confirm_termination
        )
        for result in monitor_session(session, Event()):
            if (gpu := self._samplers.gpu) and gpu.driver:
                self.environment.device = "cuda"
                self.environment.versions["driver"] = gpu.driver
            if not session.has_ended:
                save_result(result)
        return CaseOutcome(result, session.has_ended)

    def close(self) -> None:
        self._samplers.close()


def format_diagnosis(diagnosis: Diagnosis) -> str:
    """For a terminal or a test's failure message."""
    label = "snapshot" if diagnosis.provisional else diagnosis.label
    location = f"\n  location: {diagnosis.location.summary}" if diagnosis.location else ""
    return f"{label}: {diagnosis.summary}{location}"
