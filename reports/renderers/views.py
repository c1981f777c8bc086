"""Views of a report that more than one renderer uses."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from stallscope.reports.fingerprints import compute_fingerprint
from stallscope.reports.schema.evidence import Point
from stallscope.reports.schema.report import CaseReport, Report
from stallscope.reports.schema.requests import RequestSpan
from stallscope.scenarios.lengths import format_length

MAX_DETAILED_CASES = 50
_TIMELINE_COLUMNS = {
    "progress": "progress",
    "running": "running",
    "waiting": "waiting",
    "kv_percent": "KV %",
    "cpu_percent": "CPU %",
    "gpu_percent": "GPU %",
    "sm_percent": "SM %",
    "watts": "watts",
}


@dataclass
class Grid:
    """One scenario and model: a row for each length, a column for each mode."""

    title: str
    modes: list[str] = field(default_factory=list)
    rows: dict[str, dict[str, CaseReport]] = field(default_factory=dict)

    @property
    def case_count(self) -> int:
        return sum(map(len, self.rows.values()))

    def crop_around(self, case: CaseReport, max_rows: int) -> "Grid":
        lengths = list(self.rows)
        first = lengths.index(format_length(case.tokens or 0)) - max_rows // 2
        selected = lengths[max(min(first, len(lengths) - max_rows), 0) :][:max_rows]
        return Grid(self.title, self.modes, {length: self.rows[length] for length in selected})


def get_grid_title(case: CaseReport) -> str | None:
    """None for a command, a test or a discovered failure, which is not one of a series."""
    if not case.tokens or not case.mode or case.origin != "planned":
        return None
    return f"{case.scenario} on {case.model}" if case.model else case.scenario


def build_grids(cases: Iterable[CaseReport]) -> list[Grid]:
    grids: dict[str, Grid] = {}
    for case in sorted(cases, key=lambda case: case.tokens or 0):
        if case.tokens and case.mode and (title := get_grid_title(case)):
            grid = grids.setdefault(title, Grid(title))
            if case.mode not in grid.modes:
                grid.modes.append(case.mode)
            grid.rows.setdefault(format_length(case.tokens), {})[case.mode] = case
    return list(grids.values())


def format_cell(case: CaseReport) -> str:
    if case.verdict != "pass":
        return format_label(case)
    return f"pass {case.seconds:.1f} s" + ", slow" * bool(case.slowdown)


def format_label(case: CaseReport) -> str:
    """The verdict and cause, qualified where they do not rest on positive evidence."""
    if case.provisional:
        return "suspected stall" + (f" ({case.cause})" if case.cause else "")
    return case.label + ", by timeout" * case.by_timeout


def describe_certainty(case: CaseReport) -> str:
    if case.provisional:
        return "This is a suspicion, not a verdict: the work was still running at this snapshot."
    if case.by_timeout:
        return (
            "This verdict rests on a timeout alone: nothing showed that the work could not "
            "finish. --stall-after sets the timeout."
        )
    return ""


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def truncate_middle(text: str, max_length: int) -> str:
    """Keeps both ends, because the last line of a traceback or a log matters most."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]} [...] {text[-max_length // 2 :]}"


def describe_state(report: Report) -> str:
    if report.state == "finished" or report.origin == "monitor":
        return ""
    return f"The run is not complete: it was {report.state} when this was written."


@dataclass
class Problem:
    """The cases that failed, or were left undecided, in one way."""

    fingerprint: str
    cases: list[CaseReport]

    @property
    def representative(self) -> CaseReport:
        """The case to show: a shrunk one if there is any, and otherwise the shortest."""
        return min(self.cases, key=lambda case: (not case.minimal, case.tokens or 0))


def group_problems(cases: Iterable[CaseReport]) -> list[Problem]:
    problems: dict[str, Problem] = {}
    for case in cases:
        key = compute_fingerprint(case)
        problems.setdefault(key, Problem(key, [])).cases.append(case)
    return list(problems.values())


def find_problems(report: Report) -> list[Problem]:
    return group_problems(report.findings + report.undecided)


def select_detailed_cases(problems: list[Problem]) -> list[CaseReport]:
    """Selects the cases that get a section: one of each problem, and then the others."""
    selected = {
        id(case): case
        for case in (problem.representative for problem in problems[:MAX_DETAILED_CASES])
    }
    for problem in problems[:MAX_DETAILED_CASES]:
        selected |= {id(case): case for case in problem.cases[:MAX_DETAILED_CASES]}
    return list(selected.values())[:MAX_DETAILED_CASES]


@dataclass
class Overview:
    """The input of every renderer, computed once."""

    report: Report
    problems: list[Problem]
    detailed: list[CaseReport]
    grids: list[Grid]


def build_overview(report: Report) -> Overview:
    problems = find_problems(report)
    return Overview(report, problems, select_detailed_cases(problems), build_grids(report.cases))


def list_attention_kernels(report: Report) -> list[str]:
    return sorted({kernel for case in report.cases for kernel in case.attention_kernels})


def select_timeline_columns(points: list[Point]) -> dict[str, str]:
    """Returns the title of each field of `Point` that has a reading."""
    return {
        name: title
        for name, title in _TIMELINE_COLUMNS.items()
        if any(getattr(point, name) is not None for point in points)
    }


def format_trace(requests: Sequence[object]) -> str:
    """As a scenario's `requests` key."""
    return "\n".join(["requests:", *(f"  - {json.dumps(request)}" for request in requests)])


def select_requests(requests: list[RequestSpan], max_count: int) -> list[RequestSpan]:
    """Prefers stuck requests, then unfinished ones, then the latest. Returns them by start time."""
    by_priority = sorted(
        requests,
        key=lambda request: (
            not request.stuck,
            request.end_seconds is not None,
            request.start_seconds * (1 if request.end_seconds is None else -1),
        ),
    )
    return sorted(
        by_priority[:max_count], key=lambda request: (request.start_seconds, request.index)
    )


def describe_request(request: RequestSpan) -> str:
    parts = [f"request {request.index}: {format_count(request.prompt_tokens, 'prompt token')}"]
    if request.prefix_request is not None:
        parts.append(f"{request.prefix_tokens:,} shared with request {request.prefix_request}")
    if request.computed_tokens is not None and not request.output_tokens:
        parts.append(f"{request.computed_tokens:,} computed")
    if request.output_tokens:
        parts.append(f"{request.output_tokens:,} generated")
    return ", ".join([*parts, request.state])
