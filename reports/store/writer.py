"""Assembles a run's report, and keeps it current on disk."""

import time
from pathlib import Path
from types import TracebackType
from typing import Self

from stallscope.reports.redaction.text import redact
from stallscope.reports.schema.report import (
    CaseIdentity,
    CaseReport,
    CaseResult,
    Environment,
    Origin,
    Report,
)
from stallscope.reports.store.case_directory import build_case_report
from stallscope.reports.store.run_directory import RunDirectory

# A save rewrites every case, so its frequency is limited to 1/50 of the elapsed time.
_SAVE_INTERVAL_FACTOR = 50
_MAX_SAVE_INTERVAL_SECONDS = 60


class ReportWriter:
    """Not thread-safe. As a context manager, it closes the report on exit."""

    def __init__(self, directory: RunDirectory, report: Report) -> None:
        self.directory = directory
        self.report = report
        self._start_time = time.monotonic() - report.seconds
        self.save()

    @classmethod
    def create(
        cls,
        directory: RunDirectory | Path | None,
        command: str,
        environment: Environment,
        planned: int = 0,
        origin: Origin = "planned",
    ) -> Self:
        """Starts a run without a plan. A path or None creates the directory, as `--out` does."""
        if not isinstance(directory, RunDirectory):
            directory = RunDirectory.create(directory)
        return cls(
            directory,
            Report(command=command, environment=environment, planned=planned, origin=origin),
        )

    def save_result(self, identity: CaseIdentity, result: CaseResult) -> CaseReport:
        """Writes case.json and the report. A later result with the same id replaces this one."""
        case = build_case_report(identity, result)
        self.save_case(case)
        return case

    def save_case(self, case: CaseReport) -> None:
        """As `save_result`, for a case that changed, such as by shrinking."""
        case.origin = self.report.origin
        self.directory.open_case(case.id).save_case(case)
        self.replace_case(case)

    def add_case(self, case: CaseReport) -> None:
        """Appends a case with a new id. One without evidence may reach the disk only later."""
        self.report.cases.append(case)
        self.report.planned = max(self.report.planned, len(self.report.cases))
        if case.evidence or time.monotonic() >= self._next_save_time:
            self.save()

    def replace_case(self, case: CaseReport) -> None:
        """Replaces the case with the same id, or appends `case`. Does not write case.json."""
        cases = self.report.cases
        index = next((index for index, old in enumerate(cases) if old.id == case.id), len(cases))
        cases[index : index + 1] = [case]
        self.report.planned = max(self.report.planned, len(cases))
        self.save()

    def delete_cases(self, *case_ids: str) -> None:
        """Removes cases from the report, then their files."""
        remaining = [case for case in self.report.cases if case.id not in case_ids]
        self.report.planned -= len(self.report.cases) - len(remaining)
        self.report.cases[:] = remaining
        self.save()
        for case_id in case_ids:
            self.directory.open_case(case_id).delete()

    def add_note(self, text: str) -> str | None:
        """Returns the redacted note, or None if the report already has it."""
        if (note := redact(text)) in self.report.notes:
            return None
        self.report.notes.append(note)
        self.save()
        return note

    def save(self) -> None:
        cpu_start = time.thread_time()
        self.report.seconds = time.monotonic() - self._start_time
        self.directory.save_report(self.report)
        interval = _SAVE_INTERVAL_FACTOR * (time.thread_time() - cpu_start)
        self._next_save_time = time.monotonic() + min(interval, _MAX_SAVE_INTERVAL_SECONDS)

    def close(self, interrupted: bool = False) -> None:
        self.report.state = "interrupted" if interrupted else "finished"
        self.save()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        self.close(interrupted=error is not None)
