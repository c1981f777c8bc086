"""Displays a run: live progress on a terminal, and plain lines in a log."""

import os
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from stallscope.harness.runner.listener import RunListener
from stallscope.reports.redaction.text import strip_control_codes
from stallscope.reports.renderers import views
from stallscope.reports.schema.report import CaseReport, Report
from stallscope.reports.schema.verdicts import FINDINGS, ExitCode, Verdict
from stallscope.reports.store.plan import Plan
from stallscope.reports.store.run_directory import RunDirectory

_LIVE_INTERVAL_SECONDS = 0.25
_LOG_INTERVAL_SECONDS = 30
_MAX_GRID_ROWS = 40
_MAX_FINDINGS = 20


class _ErrorTolerantConsole(Console):
    """A closed pipe or a full disk ends the output, but not the run."""

    def print(self, *objects: Any, **options: Any) -> None:
        try:
            super().print(*objects, **options)
        except OSError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        self.quiet = True
        # Otherwise the flush at exit fails again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def create_console() -> Console:
    """The console interprets no markup, and wraps no lines in a log."""
    console = _ErrorTolerantConsole(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    return console


def style_verdict(text: str, verdict: Verdict) -> Text:
    style = "bold red" if verdict in FINDINGS else "green" if verdict == "pass" else "yellow"
    return Text(text, style)


class Terminal(RunListener):
    """With `quiet`, shows only transient progress."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self.console = create_console()
        self.run: tuple[Report, Path] | None = None
        self._live = Live(
            console=self.console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._update_interval = (
            _LIVE_INTERVAL_SECONDS if self.console.is_terminal else _LOG_INTERVAL_SECONDS
        )
        self._last_update_time = time.monotonic()

    def on_run_start(self, report: Report, directory: Path) -> None:
        self.run = (report, directory)
        if self._quiet:
            return
        device = report.environment.device_name or f"the {report.environment.target}"
        if report.planned:
            self.console.print(f"{report.planned:,} case{'s' * (report.planned != 1)} on {device}")
        if report.cases:
            self.console.print(f"Already finished: {len(report.cases):,}")
        for note in report.notes:
            self.console.print(note)

    def on_activity(self, case_id: str, text: str) -> None:
        if time.monotonic() - self._last_update_time < self._update_interval:
            return
        self._last_update_time = time.monotonic()
        line = Text(strip_control_codes(f"{case_id}: {text}"), "dim")
        if self.console.is_terminal:
            self._live.start()
            self._live.update(line, refresh=True)
        elif not self._quiet:
            self.console.print(line)

    def on_note(self, text: str) -> None:
        if not self._quiet:
            self.end_progress()
            self.console.print(text)

    def on_suspicion(self, case: CaseReport) -> None:
        self.on_case_end(case)
        if self.run and not self._quiet:
            path = strip_control_codes(str(RunDirectory(self.run[1]).markdown_path))
            self.console.print(f"  Still waiting; --stall-after sets the timeout. Snapshot: {path}")

    def on_case_end(self, case: CaseReport) -> None:
        if self._quiet:
            return
        self.end_progress()
        detail = f"{case.seconds:.1f} s" if case.verdict == "pass" else case.summary
        if case.verdict == "pass" and case.slowdown:
            detail += f"; {case.slowdown.description}"
        self.console.print(
            f"{case.id}:", style_verdict(views.format_label(case), case.verdict), detail
        )

    def end_progress(self) -> None:
        self._live.stop()
        self._last_update_time = time.monotonic()


def show_report(console: Console, report: Report, directory: Path) -> None:
    for grid in views.build_grids(report.cases):
        if len(grid.rows) <= _MAX_GRID_ROWS:
            table = Table("tokens", *grid.modes, box=None, pad_edge=False)
            for length, row in grid.rows.items():
                cells = {
                    mode: style_verdict(views.format_cell(case), case.verdict)
                    for mode, case in row.items()
                }
                table.add_row(length, *map(cells.get, grid.modes))
            console.print(f"\n{grid.title}", table, sep="\n")
    for case in report.findings[:_MAX_FINDINGS]:
        console.print(f"\n{case.id}:", style_verdict(views.format_label(case), case.verdict))
        location = case.location and f"location: {case.location.summary}"
        shrunk = case.minimal and case.minimal.summary
        for line in filter(
            None,
            [
                case.summary,
                views.describe_certainty(case),
                location,
                shrunk,
                f"rerun: {case.rerun}",
            ],
        ):
            console.print(f"  {line}")
    run_directory = RunDirectory(directory)
    console.print(
        strip_control_codes(f"\n{report.verdict_summary}. Report: {run_directory.markdown_path}")
    )
    has_remaining_cases = sum(not case.provisional for case in report.cases) < report.planned
    if has_remaining_cases and run_directory.plan_path.exists():
        console.print(strip_control_codes(f"To continue: {_format_resume_command(run_directory)}"))


def _format_resume_command(directory: RunDirectory) -> str:
    plan, arguments = Plan.load(directory), ["stallscope", "run", "--resume", str(directory.path)]
    backends = {scenario.settings.backend or "" for scenario in plan.scenarios.values()}
    options = {
        "--url": plan.target.url,
        "--serve": plan.target.serve,
        "--backend": min((backend for backend in backends if ":" in backend), default=None),
    }
    for option, value in options.items():
        arguments += [option, value] if value else []
    return shlex.join(arguments)


@contextmanager
def display_run() -> Iterator[Terminal]:
    """Ends the command with the run's summary and exit code, also when it is interrupted."""
    terminal = Terminal()
    try:
        yield terminal
    except KeyboardInterrupt:
        terminal.end_progress()
        terminal.console.print("Interrupted.")
    except OSError:
        if terminal.run:
            terminal.end_progress()
            show_report(terminal.console, *terminal.run)
        raise
    finally:
        terminal.end_progress()
    if terminal.run is None:
        raise typer.Exit(ExitCode.UNDECIDED)
    show_report(terminal.console, *terminal.run)
    raise typer.Exit(terminal.run[0].exit_code)
