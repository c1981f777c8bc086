"""The report of a pytest run, with a case for each test."""

import shlex
from typing import Any

from stallscope.harness.pytest_plugin.protocol import TestOutcome
from stallscope.reports.redaction.text import redact_id
from stallscope.reports.schema.report import CaseReport
from stallscope.reports.store.writer import ReportWriter

SCENARIO = "pytest"


class TestResultRecorder:
    def __init__(self, writer: ReportWriter) -> None:
        self._writer = writer
        self._cases: dict[str, CaseReport] = {}
        self._passed_case: CaseReport | None = None

    def set_planned_count(self, count: int) -> None:
        self._writer.report.planned = count

    def add_outcome(self, outcome: TestOutcome) -> None:
        case = None
        if outcome.was_interrupted:
            case = self._writer.directory.open_case(outcome.id).load_case()
        self.record_case(case or self._build_case(outcome))

    def record_case(self, case: CaseReport) -> None:
        if not (previous := self._cases.get(case.id)):
            self._writer.add_case(case)
        # A hang stays in the report, even if a rerun of the test passes.
        elif previous.verdict != "hang" or case.evidence:
            self._writer.replace_case(case)
        else:
            return
        self._cases[case.id] = case

    def close(self, interrupted: bool) -> None:
        """Adds the cases that the watchers of xdist's workers have saved or updated."""
        for case in self._writer.directory.load_saved_cases():
            previous = self._cases.get(case.id)
            if not previous or (previous.evidence and previous != case):
                self.record_case(case)
        self._writer.close(interrupted)

    def _build_case(self, outcome: TestOutcome) -> CaseReport:
        fields: dict[str, Any] = {
            "id": outcome.id,
            "rerun": f"pytest --stallscope {shlex.quote(outcome.id)}",
            "seconds": round(outcome.seconds, 4),
        }
        # Validation redacts every text. Passes differ only in their id, so it alone is checked.
        is_pass = outcome.verdict == "pass"
        if is_pass and self._passed_case and redact_id(outcome.id) == outcome.id:
            return self._passed_case.model_copy(update=fields)
        case = CaseReport(
            scenario=SCENARIO, verdict=outcome.verdict, summary=outcome.summary, **fields
        )
        self._passed_case = case if is_pass else self._passed_case
        return case
