"""A sequence of runs: when each failure began, and how the time of the same work changed."""

from collections import Counter
from dataclasses import dataclass

from stallscope.reports.comparison.differences import Comparison
from stallscope.reports.comparison.slowdowns import get_step_seconds
from stallscope.reports.renderers import views
from stallscope.reports.schema.report import Report
from stallscope.reports.schema.verdicts import FINDINGS

_FAILED, _PASSED, _NOT_RUN = "X", ".", " "
_BARS = "▁▂▃▄▅▆▇█"


@dataclass
class _RunDigest:
    """Small enough that a year of runs fits in memory. Cases are interned as integers."""

    name: str
    decided_cases: set[int]
    fingerprints: set[str]
    step_seconds: dict[int, float]
    environment_changes: list[str]
    is_slower: bool

    def describe_event(self, event: str) -> str:
        changes = ", ".join(self.environment_changes[:5])
        return f"{event} {self.name}" + (f", which changed {changes}" if changes else "")


class Trend:
    def __init__(self) -> None:
        self._runs: list[_RunDigest] = []
        self._interned_keys: dict[object, int] = {}
        self._titles: dict[str, str] = {}
        self._cases_by_fingerprint: dict[str, set[int]] = {}

    def add_run(self, name: str, report: Report, comparison: Comparison | None) -> None:
        """`comparison` is that of `report` against the previous run."""
        problems = views.group_problems(report.findings)
        for problem in problems:
            case, fingerprint = problem.representative, problem.fingerprint
            self._titles[fingerprint] = f"[{fingerprint}] {case.label} in {case.id}"
            self._cases_by_fingerprint.setdefault(fingerprint, set()).update(
                self._intern_key(case.id) for case in problem.cases
            )
        decided_cases = [case for case in report.cases if case.verdict in {"pass", *FINDINGS}]
        server = report.environment.server
        step_seconds = {
            self._intern_key((case.id, device)): seconds
            for case in decided_cases
            if (device := case.device or (server and server.name))
            and (seconds := get_step_seconds(case))
        }
        self._runs.append(
            _RunDigest(
                name=f"{name} ({report.started:%Y-%m-%d})",
                decided_cases={self._intern_key(case.id) for case in decided_cases},
                fingerprints={problem.fingerprint for problem in problems},
                step_seconds=step_seconds,
                environment_changes=comparison.environment if comparison else [],
                is_slower=bool(comparison and comparison.times.slower),
            )
        )

    def format_rows(self) -> list[str]:
        """Each row has a character for each run, then a description."""
        rows = [self._build_failure_row(fingerprint) for fingerprint in self._titles]
        rows.sort(key=lambda row: row[0][-1] != _FAILED)
        return [f"|{marks}| {description}" for marks, description in self._build_time_rows() + rows]

    def _intern_key(self, key: object) -> int:
        return self._interned_keys.setdefault(key, len(self._interned_keys))

    def _get_mark(self, fingerprint: str, run: _RunDigest) -> str:
        if fingerprint in run.fingerprints:
            return _FAILED
        return _PASSED if self._cases_by_fingerprint[fingerprint] & run.decided_cases else _NOT_RUN

    def _build_failure_row(self, fingerprint: str) -> tuple[str, str]:
        marks = "".join(self._get_mark(fingerprint, run) for run in self._runs)
        first_index, last_index = marks.index(_FAILED), marks.rindex(_FAILED)
        events = [self._runs[first_index].describe_event("first bad run")]
        if first_index == 0:
            events = [f"failing from the first run given, {self._runs[0].name}"]
        if _PASSED in marks[first_index:last_index]:
            index = marks.index(_FAILED, marks.rindex(_PASSED, first_index, last_index))
            events.append(self._runs[index].describe_event("intermittent, last recurred in"))
        if _PASSED in marks[last_index:]:
            events.append(f"fixed in {self._runs[marks.index(_PASSED, last_index)].name}")
        return marks, f"{self._titles[fingerprint]}: {'; '.join(events)}"

    def _build_time_rows(self) -> list[tuple[str, str]]:
        """Sums the cases that passed, on the last run's device, in every run that has any."""
        last_cases = self._runs[-1].step_seconds.keys()
        timed_runs = [run for run in self._runs if not last_cases.isdisjoint(run.step_seconds)]
        run_counts = Counter(key for run in timed_runs for key in run.step_seconds)
        common_cases = [key for key in last_cases if run_counts[key] == len(timed_runs)]
        if len(timed_runs) < 2 or not common_cases:
            return []
        totals = {id(run): sum(run.step_seconds[key] for key in common_cases) for run in timed_runs}
        max_total = max(totals.values())
        marks = "".join(
            _BARS[round(totals[id(run)] / max_total * 7)] if id(run) in totals else _NOT_RUN
            for run in self._runs
        )
        description = (
            f"step time of {views.format_count(len(common_cases), 'case')}: "
            f"{totals[id(timed_runs[0])]:.3g} s to {totals[id(timed_runs[-1])]:.3g} s"
        )
        if slower_run := next((run for run in self._runs if run.is_slower), None):
            description += f"; {slower_run.describe_event('first slower run')}"
        return [(marks, description)]
