"""stallscope merge"""

from pathlib import Path
from typing import Annotated

import typer

from stallscope.harness.cli.options import make_option


def merge(
    shards: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="The shards' directories.")
    ],
    out: Annotated[Path, make_option("DIR", "The new run directory.")],
) -> None:
    """Merge the shards of a run into one run directory."""
    from stallscope.harness.cli.terminal import create_console, show_report
    from stallscope.harness.runner import saved_runs

    run = saved_runs.merge(*shards, out=out)
    console = create_console()
    for note in run.report.notes:
        console.print(note)
    show_report(console, run.report, run.folder)
    raise typer.Exit(run.report.exit_code)
