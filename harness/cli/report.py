"""stallscope report"""

import typer

from stallscope.harness.cli.options import RunDirectoryArgument


def report(directory: RunDirectoryArgument) -> None:
    """Replay a saved run's timelines, and render its report."""
    from stallscope.harness.cli.terminal import create_console, show_report
    from stallscope.harness.runner import replay

    console, result = create_console(), replay.report(directory)
    if result.render_error:
        console.print(f"The report's files were not rendered again: {result.render_error.strerror}")
    show_report(console, result.report, result.folder)
    changed_cases = result.changed_cases
    for case in changed_cases:
        label = result.diagnoses[case.id].label
        console.print(f"{case.id}: saved as {case.label}, but replays as {label}")
    timeline_count = len(result.diagnoses)
    console.print(f"Replayed {timeline_count:,} timelines: {len(changed_cases) or 'none'} differ.")
    raise typer.Exit(result.exit_code)
