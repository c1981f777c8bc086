"""stallscope drill"""

from typing import Annotated

import typer

from stallscope.harness.cli.options import Device, Out
from stallscope.reports.schema.verdicts import ExitCode

_ROW_FORMAT = "{:18}{:24}{:24}{:>8}{:>9}  {:9}{}"
_MARKS = {True: "right", False: "WRONG", None: "untried"}


def drill(
    names: Annotated[
        list[str] | None, typer.Argument(help="Reproductions or controls; none means all.")
    ] = None,
    device: Device = "auto",
    out: Out = None,
) -> None:
    """Verify the watchdog on this machine: run every reproduction and every slow control."""
    from stallscope.harness.cli.terminal import Terminal
    from stallscope.harness.drill.job import DrillJob
    from stallscope.harness.drill.runner import run_drill, select_drills
    from stallscope.reports.store.run_directory import RunDirectory

    select_drills(names or [])
    RunDirectory.require_unused(out)
    terminal, results = Terminal(quiet=True), []
    with DrillJob(device, terminal) as job:
        environment = job.read_environment()
        device = str(environment.device) if device == "auto" else device
        directory = RunDirectory.create(out).path
        terminal.console.print(f"Drill on {environment.device_name}; runs are kept in {directory}")
        terminal.console.print(
            _ROW_FORMAT.format("", "expected", "found", "detect", "release", "", "").rstrip()
        )
        try:
            for result in run_drill(names or [], job, device, directory):
                results.append(result)
                times = (result.case.detect_seconds, result.case.release_seconds)
                cells = ["" if seconds is None else f"{seconds:.2f} s" for seconds in times]
                labels = (result.name, result.expected, result.case.label)
                terminal.end_progress()
                terminal.console.print(
                    _ROW_FORMAT.format(*labels, *cells, _MARKS[result.is_correct], result.remark)
                )
        finally:
            terminal.end_progress()
    marks = [result.is_correct for result in results]
    terminal.console.print(", ".join(f"{marks.count(k)} {v.lower()}" for k, v in _MARKS.items()))
    if False in marks or True not in marks:
        raise typer.Exit(ExitCode.FOUND if False in marks else ExitCode.UNDECIDED)
