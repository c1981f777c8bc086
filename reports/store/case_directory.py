"""The files of one case, or of one trial within a case."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from stallscope.reports.redaction.server_log import filter_server_log
from stallscope.reports.redaction.text import redact
from stallscope.reports.schema.report import CaseIdentity, CaseReport, CaseResult
from stallscope.reports.store import paths
from stallscope.reports.store.atomic import write_atomically, write_json
from stallscope.scenarios.errors import InputError


@dataclass(frozen=True)
class CaseDirectory:
    """Every `save_*` method creates the directory and writes atomically."""

    path: Path

    @property
    def timeline_path(self) -> Path:
        return self.path / paths.TIMELINE_FILE

    @property
    def trials_path(self) -> Path:
        return self.path / paths.TRIALS_DIRECTORY

    @property
    def scenario_path(self) -> Path:
        return self.path / paths.SCENARIO_FILE

    @property
    def health_check_path(self) -> Path:
        return self.path / paths.HEALTH_CHECK_DIRECTORY

    @property
    def message_path(self) -> Path:
        return self.path / paths.MESSAGE_FILE

    @property
    def has_case(self) -> bool:
        return (self.path / paths.CASE_FILE).exists()

    def save_result(self, identity: CaseIdentity, result: CaseResult) -> CaseReport:
        case = build_case_report(identity, result)
        case.coverage = frozenset()  # It is not saved, and a returned case equals a loaded one.
        self.save_case(case)
        return case

    def save_case(self, case: CaseReport) -> None:
        write_json(self._prepare_path(paths.CASE_FILE), case)

    def load_case(self) -> CaseReport | None:
        path = self.path / paths.CASE_FILE
        try:
            return CaseReport.from_saved(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise InputError(f"{path} is damaged; delete it, and its case will run again") from None

    def save_server_log(self, log: str, *, is_startup_failure: bool = False) -> None:
        """Filters `log`, unless the server never started and so received no request."""
        text = redact(log) if is_startup_failure else filter_server_log(log)
        write_atomically(self._prepare_path(paths.SERVER_LOG_FILE), text)

    def save_reproducer(self, script: str) -> None:
        write_atomically(self._prepare_path(paths.REPRODUCER_FILE), script)

    def save_message(self, message: str) -> None:
        write_atomically(self._prepare_path(paths.MESSAGE_FILE), redact(message))

    def get_trial_directory(self, name: str) -> Path:
        return self.trials_path / name

    def reset_trials(self) -> None:
        shutil.rmtree(self.trials_path, ignore_errors=True)

    def save_scenario(self, scenario: str) -> None:
        """For a case that is not in a plan, such as a fuzz finding."""
        write_atomically(self._prepare_path(paths.SCENARIO_FILE), scenario)

    def save_minimal_scenario(self, scenario: str) -> str:
        """Returns the file's path within the run directory, for `Minimal.scenario`."""
        write_atomically(self._prepare_path(paths.MINIMAL_SCENARIO_FILE), scenario)
        return f"{paths.CASES_DIRECTORY}/{self.path.name}/{paths.MINIMAL_SCENARIO_FILE}"

    def delete(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _prepare_path(self, name: str) -> Path:
        self.path.mkdir(parents=True, exist_ok=True)
        return self.path / name


def build_case_report(identity: CaseIdentity, result: CaseResult) -> CaseReport:
    return CaseReport(**dict(result) | dict(identity))
