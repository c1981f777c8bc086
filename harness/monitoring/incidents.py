"""Saves incidents as the cases of a run directory, within a disk limit."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from stallscope.harness.monitoring.options import MonitorOptions
from stallscope.reports.environment import describe_environment
from stallscope.reports.fingerprints import compute_fingerprint
from stallscope.reports.renderers.registry import render_all
from stallscope.reports.schema.evidence import Evidence
from stallscope.reports.schema.report import CaseIdentity, CaseReport, CaseResult, Report
from stallscope.reports.store.case_directory import CaseDirectory
from stallscope.reports.store.lock import lock_run
from stallscope.reports.store.run_directory import RunDirectory
from stallscope.reports.store.writer import ReportWriter
from stallscope.scenarios.errors import InputError

MAX_INCIDENTS = 100
_MAX_REPORTED_REQUESTS = 64
_MAX_REPORTED_EVIDENCE = 12
_RESERVED_BYTES = 16 * 10**6
"""For the rendered reports and the timeline that is being recorded."""
_DELETION_NOTE = "Incidents deleted to stay within the limits on disk space and count"


class IncidentStore:
    def __init__(self, writer: ReportWriter, max_bytes: int) -> None:
        self.writer, self.directory, self._max_bytes = writer, writer.directory, max_bytes
        numbers = (re.fullmatch(r"incident-(\d+)", case.id) for case in writer.report.cases)
        self._number = 1 + max((int(match[1]) for match in numbers if match), default=0)

    @property
    def open_id(self) -> str:
        """Of the incident in progress, or else of the next one."""
        return f"incident-{self._number:04}"

    @property
    def open_directory(self) -> CaseDirectory:
        """The timeline is recorded here, so an incident starts with the minutes before it."""
        return self.directory.open_case(self.open_id)

    def save_result(self, result: CaseResult) -> CaseReport:
        """Replaces any earlier result of the open incident."""
        requests = result.evidence.requests if result.evidence else []
        identity = CaseIdentity(
            id=self.open_id,
            scenario="monitor",
            origin="monitor",
            tokens=max((each.prompt_tokens for each in requests if each.stuck), default=None),
            rerun=self.writer.report.command,
        )
        case = self.open_directory.save_result(identity, result)
        cases = [old for old in self.writer.report.cases if old.id != case.id] + [case]
        expired_ids = self._select_expired_ids(cases)
        # The report stays in memory and is rewritten at each save. case.json has all the evidence.
        detailed_ids = _select_protected_ids(cases)[-_MAX_REPORTED_EVIDENCE:]
        self.writer.report.cases[:] = [
            _trim_evidence(each, each.id in detailed_ids) for each in cases
        ]
        self.writer.report.planned = len(cases)
        self._count_deletions(len(expired_ids))
        self.writer.delete_cases(*expired_ids)
        return case

    def close_incident(self) -> None:
        """Advances to the next id, or deletes a timeline that led to no incident."""
        if any(case.id == self.open_id for case in self.writer.report.cases):
            self._number += 1
        else:
            self.open_directory.delete()

    def _select_expired_ids(self, cases: list[CaseReport]) -> list[str]:
        """Oldest first, and the first and latest of each fingerprint only if nothing else helps."""
        sizes = {case.id: _measure_size(self.directory.open_case(case.id).path) for case in cases}
        protected_ids = _select_protected_ids(cases)
        unprotected_ids = [case.id for case in cases if case.id not in protected_ids]
        expired_ids = []
        for case_id in unprotected_ids + protected_ids[:-1]:
            has_space = sum(sizes.values()) <= self._max_bytes - _RESERVED_BYTES
            if has_space and len(sizes) <= MAX_INCIDENTS:
                break
            expired_ids.append(case_id)
            del sizes[case_id]
        return expired_ids

    def _count_deletions(self, count: int) -> None:
        if not count:
            return
        notes = self.writer.report.notes
        for note in [note for note in notes if note.startswith(_DELETION_NOTE)]:
            count += int(re.sub(r"\D", "", note) or 0)
            notes.remove(note)
        notes.append(f"{_DELETION_NOTE}: {count}.")


@contextlib.contextmanager
def open_incident_store(options: MonitorOptions) -> Iterator[IncidentStore]:
    """A restarted monitor continues the run in `output_directory`."""
    directory = None if options.once else _find_monitor_run(options.output_directory)
    is_continued = directory is not None
    directory = directory or RunDirectory.create(options.output_directory)
    with lock_run(directory):
        if is_continued:
            report = directory.read_report()
            report.state, report.command = "running", options.format_command()
            writer = ReportWriter(directory, report)
        else:
            environment = describe_environment("server")
            writer = ReportWriter.create(
                directory, options.format_command(), environment, origin="monitor"
            )
        with writer:
            store = IncidentStore(writer, options.max_disk_mb * 10**6)
            if not options.once:
                _compile_templates(writer.report)
            try:
                yield store
            finally:
                store.close_incident()


def _compile_templates(report: Report) -> None:
    """Renders a placeholder and discards it, so that compilation does not delay an incident."""
    case = CaseReport(id="", scenario="", rerun="", verdict="hang", summary="", evidence=Evidence())
    render_all(report.model_copy(update={"cases": [case]}))


def _find_monitor_run(path: Path | None) -> RunDirectory | None:
    with contextlib.suppress(InputError):
        if path and (directory := RunDirectory.open(path)).read_report().origin == "monitor":
            return directory
    return None


def _select_protected_ids(cases: list[CaseReport]) -> list[str]:
    """The first and the latest case of each fingerprint, in order."""
    by_fingerprint: dict[str, list[str]] = {}
    for case in cases:
        by_fingerprint.setdefault(compute_fingerprint(case), []).append(case.id)
    protected_ids = {ids[index] for ids in by_fingerprint.values() for index in (0, -1)}
    return [case.id for case in cases if case.id in protected_ids]


def _trim_evidence(case: CaseReport, is_detailed: bool) -> CaseReport:
    evidence = case.evidence if is_detailed else None
    if evidence:
        first_index = len(evidence.requests) - _MAX_REPORTED_REQUESTS
        requests = [
            request
            for index, request in enumerate(evidence.requests)
            if request.stuck or index >= first_index
        ]
        evidence = evidence.model_copy(update={"requests": requests})
    return case.model_copy(update={"evidence": evidence})


def _measure_size(path: Path) -> int:
    return sum(file.lstat().st_size for file in path.rglob("*"))
