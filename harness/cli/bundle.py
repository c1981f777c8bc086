"""stallscope bundle"""

from pathlib import Path
from typing import Annotated

from stallscope.harness.cli.options import RunDirectoryArgument, make_option


def bundle(
    directory: RunDirectoryArgument,
    out: Annotated[Path | None, make_option("FILE.zip", "By default bundle.zip in DIR.")] = None,
) -> None:
    """Pack a run as a zip and an issue body, for a bug report."""
    from stallscope.harness.runner import saved_runs
    from stallscope.reports.bundle import OMITTED_LIST_FILE
    from stallscope.reports.redaction.text import strip_control_codes
    from stallscope.reports.renderers.views import format_count

    result = saved_runs.bundle(directory, out=out)
    print(strip_control_codes(f"Attach: {result.path} ({result.path.stat().st_size / 1e6:.2f} MB)"))
    print(strip_control_codes(f"Paste:  {result.issue_path}"))
    if omitted_count := len(result.omitted_files):
        print(f"{format_count(omitted_count, 'file')} did not fit; see {OMITTED_LIST_FILE}.")
