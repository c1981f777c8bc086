"""Compares the verdicts of two runs, and decides whether there is a regression."""

from dataclasses import dataclass, field
from typing import NamedTuple

from stallscope.reports.comparison.environments import list_environment_changes
from stallscope.reports.comparison.slowdowns import TimingComparison, compare_times
from stallscope.reports.fingerprints import compute_fingerprint, is_same_failure
from stallscope.reports.renderers import views
from stallscope.reports.renderers.views import Problem
from stallscope.reports.schema.report import CaseReport, Report
from stallscope.reports.schema.verdicts import FINDINGS, ExitCode

_SeriesKey = tuple[str, str | None, str | None]


@dataclass(frozen=True)
class MovedBoundary:
    case: CaseReport
    old: int
    new: int
    """The first length that fails."""


class _Boundary(NamedTuple):
    tokens: int
    is_exact: bool
    case: CaseReport


@dataclass
class Comparison:
    environment: list[str]
    times: TimingComparison
    new_failures: list[Problem] = field(default_factory=list)
    moved: list[MovedBoundary] = field(default_factory=list)
    known: list[Problem] = field(default_factory=list)
    fixed: list[Problem] = field(default_factory=list)
    not_checked: list[Problem] = field(default_factory=list)
    """Old failures of which no case was decided in the new run."""
    undecided: list[CaseReport] = field(default_factory=list)
    """Cases that passed in the old run, and are skipped or undecided in the new one."""
    missing: list[CaseReport] = field(default_factory=list)
    """Cases that passed in the old run, and are absent from the new one."""
    gaps: list[str] = field(default_factory=list)
    """Other reasons why the new run may hide a regression."""

    @property
    def exit_code(self) -> ExitCode:
        has_lower_boundary = any(boundary.new < boundary.old for boundary in self.moved)
        if self.new_failures or self.times.slower or has_lower_boundary:
            return ExitCode.FOUND
        if self.undecided or self.missing or self.gaps:
            return ExitCode.UNDECIDED
        return ExitCode.NOTHING_FOUND


def compare_reports(old: Report, new: Report) -> Comparison:
    old_cases, new_cases = _index_planned_cases(old), _index_planned_cases(new)
    pairs = [(old_cases[key], case) for key, case in new_cases.items() if key in old_cases]
    comparison = Comparison(
        list_environment_changes(old.environment, new.environment), compare_times(old, new, pairs)
    )
    old_problems = views.group_problems(old.findings)
    comparison.moved = _find_moved_boundaries(old, new)
    remaining_fingerprints = _classify_failures(comparison, old_problems, old_cases, new)
    passing_ids = {case.id for case in new_cases.values() if case.verdict == "pass"}
    for problem in old_problems:
        if problem.fingerprint not in remaining_fingerprints:
            is_fixed = any(case.id in passing_ids for case in problem.cases)
            (comparison.fixed if is_fixed else comparison.not_checked).append(problem)
    comparison.undecided = [
        new_case
        for old_case, new_case in pairs
        if old_case.verdict == "pass" and not _is_decided(new_case)
    ]
    comparison.missing = [
        case for case in old_cases.values() if case.verdict == "pass" and case.id not in new_cases
    ]
    if not new.is_complete:
        comparison.gaps.append(f"The new run is not complete: {new.verdict_summary}.")
    if new.origin == "planned":
        if not any(_is_decided(new_case) for _, new_case in pairs):
            comparison.gaps.append("The new run decided no case that the old run has.")
    elif new.undecided:
        comparison.gaps.append(f"The new run has undecided cases: {new.verdict_summary}.")
    return comparison


def _is_decided(case: CaseReport) -> bool:
    return case.verdict == "pass" or case.verdict in FINDINGS


def _index_planned_cases(report: Report) -> dict[str, CaseReport]:
    """The id of a monitor incident or a fuzz finding means nothing in another run."""
    return {case.id: case for case in report.cases if case.origin == "planned"}


def _get_series_key(case: CaseReport) -> _SeriesKey:
    return case.scenario, case.model, case.mode


def _get_scope(case: CaseReport) -> str:
    """A fingerprint is known only within the scenario, or the kind of run, that had it."""
    return case.scenario if case.origin == "planned" else case.origin


def _classify_failures(
    comparison: Comparison,
    old_problems: list[Problem],
    old_cases: dict[str, CaseReport],
    new: Report,
) -> set[str]:
    """Fills `new_failures` and `known`. Returns the fingerprints that the new run still has."""
    known_keys = {
        (problem.fingerprint, _get_scope(case))
        for problem in old_problems
        for case in problem.cases
    }
    lowered_boundaries = {
        (_get_series_key(moved.case), compute_fingerprint(moved.case)): moved.old
        for moved in comparison.moved
        if moved.new < moved.old
    }
    fingerprints, new_failures, known_failures = set(), [], []
    for case in new.findings:
        fingerprint, old_case = compute_fingerprint(case), old_cases.get(case.id)
        fingerprints.add(fingerprint)
        if old_case and old_case.verdict == "pass":
            # Below a lowered boundary, the failure is reported as that boundary.
            if (case.tokens or 0) >= lowered_boundaries.get(
                (_get_series_key(case), fingerprint), 0
            ):
                new_failures.append(case)
        elif old_case and is_same_failure(old_case, case):
            fingerprints.add(compute_fingerprint(old_case))
            known_failures.append(case)
        elif (fingerprint, _get_scope(case)) in known_keys:
            known_failures.append(case)
        else:
            new_failures.append(case)
    comparison.new_failures = views.group_problems(new_failures)
    comparison.known = views.group_problems(known_failures)
    return fingerprints


def _find_moved_boundaries(old: Report, new: Report) -> list[MovedBoundary]:
    """A boundary has moved only if one length failed in one run and passed in the other."""
    old_boundaries = _find_boundaries(old)
    old_passes, new_passes = _find_passing_lengths(old), _find_passing_lengths(new)
    moved = []
    for key, boundary in _find_boundaries(new).items():
        old_boundary = old_boundaries.get(key, boundary)
        if boundary.tokens == old_boundary.tokens:
            continue
        lower, higher, higher_run_passes = (
            (boundary, old_boundary, old_passes)
            if boundary.tokens < old_boundary.tokens
            else (old_boundary, boundary, new_passes)
        )
        if higher.is_exact or (key[0], lower.tokens) in higher_run_passes:
            moved.append(MovedBoundary(boundary.case, old_boundary.tokens, boundary.tokens))
    return moved


def _find_passing_lengths(report: Report) -> set[tuple[_SeriesKey, int | None]]:
    return {(_get_series_key(case), case.tokens) for case in report.cases if case.verdict == "pass"}


def _find_boundaries(report: Report) -> dict[tuple[_SeriesKey, str], _Boundary]:
    """The shortest failing length of each series and fingerprint."""
    boundaries: dict[tuple[_SeriesKey, str], _Boundary] = {}
    for case in report.findings:
        minimal = case.minimal
        exact_tokens = minimal.tokens if minimal and minimal.outcome == "exact" else None
        if case.origin == "planned" and (tokens := exact_tokens or case.tokens):
            key = (_get_series_key(case), compute_fingerprint(case))
            if key not in boundaries or tokens < boundaries[key].tokens:
                boundaries[key] = _Boundary(tokens, bool(exact_tokens), case)
    return boundaries
