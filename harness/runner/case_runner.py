"""Runs one planned case, and saves its result in its directory."""

from functools import partial
from threading import Event

from stallscope.harness.errors import RunCancelledError
from stallscope.harness.runner.state import RunState
from stallscope.harness.targets.base import CaseContext, Target
from stallscope.harness.watchdog.samples import TimeoutPolicy
from stallscope.reports.schema.report import CaseReport, CaseResult
from stallscope.reports.store.plan import PlannedCase

_JOB_TERMINATION_SECONDS = 0.25


def run_planned_case(
    target: Target,
    planned: PlannedCase,
    state: RunState,
    timeouts: TimeoutPolicy,
    cancellation: Event,
) -> CaseReport:
    directory = state.directory.open_case(planned.case.id)

    def save_early_result(result: CaseResult) -> None:
        if result.provisional:
            state.add_suspicion(directory.save_result(planned.build_identity(result), result))
        elif not _is_process_exit(result):
            directory.save_result(planned.build_identity(result), result)

    # Removes the files of an interrupted attempt.
    directory.delete()
    directory.path.mkdir(parents=True, exist_ok=True)
    context = CaseContext(
        directory.path,
        partial(state.report_activity, planned.case.id),
        save_early_result,
        timeouts=timeouts,
        cancellation=cancellation,
    )
    result = target.run_case(planned.case, context)
    # A job scheduler signals a job's processes one by one, and this process may be the last.
    if _is_process_exit(result) and cancellation.wait(_JOB_TERMINATION_SECONDS):
        raise RunCancelledError
    return directory.save_result(planned.build_identity(result), result)


def _is_process_exit(result: CaseResult) -> bool:
    """Includes an exit during start-up, which is inconclusive."""
    has_traceback = result.evidence and result.evidence.traceback
    return result.verdict in ("crash", "inconclusive") and not has_traceback
