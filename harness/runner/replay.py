"""Replays the saved timelines of a run through the current detectors."""

from dataclasses import dataclass
from pathlib import Path

from stallscope.harness.targets.replay import replay_timeline
from stallscope.reports.schema.report import CaseReport, Diagnosis, Report
from stallscope.reports.schema.verdicts import ExitCode, get_exit_code
from stallscope.reports.store.run_directory import RunDirectory


@dataclass(frozen=True)
class Replay:
    report: Report
    folder: Path
    """The run directory."""
    diagnoses: dict[str, Diagnosis]
    """By case id, for each case that has a timeline."""
    render_error: OSError | None
    """Set if the rendered files could not be written, as in a read-only directory."""

    @property
    def changed_cases(self) -> list[CaseReport]:
        cases = self.report.cases
        return [case for case in cases if self.diagnoses.get(case.id, case).label != case.label]

    @property
    def exit_code(self) -> ExitCode:
        verdicts = [self.diagnoses.get(case.id, case).verdict for case in self.report.cases]
        if not self.changed_cases:
            return self.report.exit_code
        return get_exit_code(verdicts) or ExitCode.UNDECIDED


def report(directory: str | Path) -> Replay:
    """`stallscope report`: replays each timeline, and renders the saved report again."""
    run_directory = RunDirectory.open(Path(directory))
    saved_report, render_error = run_directory.read_report(), None
    diagnoses = replay_run(run_directory, saved_report)
    try:
        run_directory.render_report(saved_report)
    except OSError as error:
        render_error = error
    return Replay(saved_report, run_directory.path, diagnoses, render_error)


def replay_run(directory: RunDirectory, saved_report: Report) -> dict[str, Diagnosis]:
    diagnoses = {}
    is_server = saved_report.environment.target == "server"
    for case in saved_report.cases:
        if is_server and case.cause == "kv_leak":
            continue  # It rests on readings from before and after its timeline.
        path = directory.open_case(case.id).timeline_path
        if path.exists() and (diagnosis := replay_timeline(path)):
            diagnoses[case.id] = diagnosis
    return diagnoses
