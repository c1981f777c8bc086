"""Compares saved runs, and formats the result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from stallscope.reports.comparison.differences import Comparison, MovedBoundary, compare_reports
from stallscope.reports.comparison.trend import Trend
from stallscope.reports.fingerprints import compute_fingerprint
from stallscope.reports.redaction.text import redact
from stallscope.reports.renderers import markdown, views
from stallscope.reports.schema.verdicts import ExitCode
from stallscope.reports.store.run_directory import RunDirectory
from stallscope.scenarios.errors import InputError

_MAX_SECTION_LINES = 30
_TREND_LEGEND = "A column for each run, oldest first: X fails, . does not, blank was not run."


@dataclass(frozen=True)
class ComparisonSummary:
    """The last run against the one before it. With more than two runs, also their trend."""

    headline: str
    comparison: Comparison
    trend: list[str]

    @property
    def exit_code(self) -> ExitCode:
        return self.comparison.exit_code

    def build_sections(self) -> dict[str, list[str]]:
        comparison, times = self.comparison, self.comparison.times
        sections: dict[str, Iterable[object]] = {
            "New failures": map(_format_problem, comparison.new_failures),
            "Moved boundaries": map(_format_boundary, comparison.moved),
            "Slower": times.slower,
            "Not decided": [
                *comparison.gaps,
                *(
                    f"{case.id}: pass to {case.verdict}: {views.truncate_middle(case.summary, 200)}"
                    for case in comparison.undecided
                ),
                *(f"{case.id}: passed, and is not in the new run" for case in comparison.missing),
            ],
            "Fixed": map(_format_problem, comparison.fixed),
            "Known failures": map(_format_problem, comparison.known),
            "Old failures that were not checked": map(_format_problem, comparison.not_checked),
            "Environment": comparison.environment,
            "Times": [
                f"{views.format_count(times.compared_count, 'case')} compared",
                *(
                    f"{count:,} not compared, as {reason}"
                    for reason, count in times.excluded_counts.items()
                ),
            ],
        }
        return {title: lines for title, items in sections.items() if (lines := _limit_lines(items))}

    def render_text(self) -> str:
        sections = self.build_sections() | ({"Trend": self.trend} if self.trend else {})
        blocks = ("\n  ".join([title, *lines]) for title, lines in sections.items())
        return "\n\n".join([self.headline, *blocks]) + "\n"

    def render_markdown(self) -> str:
        page = markdown.render_template("compare", summary=self)
        return markdown.truncate_page(page, markdown.SUMMARY_BYTES)


def compare_runs(paths: Sequence[Path]) -> ComparisonSummary:
    """`paths` are ordered oldest first. Only two reports are in memory at a time."""
    if len(paths) < 2:
        raise InputError("compare takes two runs or more, oldest first")
    directories = [RunDirectory.open(path) for path in paths]
    names = [redact(str(path)) for path in paths]
    trend, report = Trend(), directories[0].read_report()
    trend.add_run(names[0], report, None)
    for name, directory in zip(names[1:], directories[1:], strict=True):
        previous_report, report = report, directory.read_report()
        comparison = compare_reports(previous_report, report)
        del previous_report
        trend.add_run(name, report, comparison)
    rows = trend.format_rows() if len(paths) > 2 else []
    headline = f"{_format_conclusion(comparison)}: {names[-1]} against {names[-2]}."
    return ComparisonSummary(
        headline, comparison, [_TREND_LEGEND, *_limit_lines(rows)] if rows else []
    )


def _format_conclusion(comparison: Comparison) -> str:
    if comparison.exit_code == ExitCode.FOUND:
        return "Regression"
    if comparison.exit_code == ExitCode.UNDECIDED:
        return "Undecided, as the new run could hide a regression"
    if not comparison.times.compared_count:
        return "No new failure, and no times were compared"
    if excluded_count := sum(comparison.times.excluded_counts.values()):
        cases = views.format_count(excluded_count, "case")
        return f"No new failure, but the times of {cases} were not compared"
    return "No regression"


def _limit_lines(items: Iterable[object]) -> list[str]:
    all_items = list(items)
    lines = [str(item).replace("\n", " ") for item in all_items[:_MAX_SECTION_LINES]]
    omitted_count = len(all_items) - len(lines)
    return [*lines, f"and {omitted_count:,} more"] if omitted_count else lines


def _format_problem(problem: views.Problem) -> str:
    case, other_count = problem.representative, len(problem.cases) - 1
    others = f" and {views.format_count(other_count, 'more case')}" if other_count else ""
    summary = views.truncate_middle(case.summary, 300)
    return f"[{problem.fingerprint}] {case.label} in {case.id}{others}: {summary}"


def _format_boundary(moved: MovedBoundary) -> str:
    case, direction = moved.case, "worse" if moved.new < moved.old else "better"
    return (
        f"[{compute_fingerprint(case)}] {case.label} in {views.get_grid_title(case)}, {case.mode}: "
        f"fails from {moved.new:,} tokens, was {moved.old:,} ({direction})"
    )
