"""Callbacks for the events of a run. The base class ignores them."""

from pathlib import Path

from stallscope.reports.schema.report import CaseReport, Report


class RunListener:
    def on_run_start(self, report: Report, directory: Path) -> None:
        pass

    def on_activity(self, case_id: str, text: str) -> None:
        pass

    def on_note(self, text: str) -> None:
        """Receives a message for the user that is not in the notes given to `on_run_start`."""

    def on_suspicion(self, case: CaseReport) -> None:
        """Receives the saved snapshot of a case that missed its prediction and keeps running."""

    def on_case_end(self, case: CaseReport) -> None:
        pass
