"""stallscope compare"""

from pathlib import Path
from typing import Annotated

import typer


def compare(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="OLD NEW", help="Two or more run directories, oldest first."),
    ],
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print Markdown, for a CI step's summary.")
    ] = False,
) -> None:
    """Compare runs; exit with 1 only for a regression."""
    from stallscope.harness.runner import saved_runs
    from stallscope.reports.redaction.text import strip_control_codes

    summary = saved_runs.compare(*runs)
    print(
        strip_control_codes(summary.render_markdown() if markdown else summary.render_text()),
        end="",
    )
    raise typer.Exit(summary.exit_code)
