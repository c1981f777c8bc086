"""Diagnoses for a case of our engine that ends without a stall."""

from stallscope.harness.process.exit_status import describe_exit
from stallscope.harness.targets.engine.samples import (
    CaseOutcome,
    EngineStatus,
    WorkerExit,
    WrongRow,
)
from stallscope.reports.schema.errors import ErrorDetail
from stallscope.reports.schema.report import Diagnosis, Location

_MAX_LISTED_ROWS = 8


def diagnose_outcome(outcome: CaseOutcome) -> Diagnosis:
    if outcome.kind == "cannot_run":
        return Diagnosis(verdict="skipped", summary=outcome.message)
    if outcome.kind == "refused":
        return Diagnosis(
            verdict="rejected",
            summary=outcome.message,
            error=ErrorDetail(kind="refusal"),
            location=Location(summary="the scheduler's check of a new request"),
            why=["The request is within the engine's maximum length."],
        )
    if outcome.kind == "raised":
        if outcome.phase in ("start", "oracle"):
            summary = f"The harness failed in its {outcome.phase} phase: {outcome.message}"
            return Diagnosis(verdict="inconclusive", summary=summary)
        source = outcome.source
        location = Location(summary=source, source=source) if source else None
        return Diagnosis(
            verdict="crash", summary=outcome.message, error=outcome.error, location=location
        )
    if outcome.wrong_rows:
        return _diagnose_mismatch(outcome)
    if outcome.check is None:
        return Diagnosis(verdict="pass", summary="Admitted and scheduled; nothing was computed.")
    if not outcome.check.rows:
        return Diagnosis(
            verdict="pass", summary="Every request was cancelled before it had output."
        )
    summary = f"{outcome.check.rows:,} sampled rows match float64"
    if outcome.check.compared_with:
        summary += f", and all rows agree with the {outcome.check.compared_with} mode"
    return Diagnosis(verdict="pass", summary=f"{summary}.")


def _format_position(row: WrongRow) -> str:
    position = f"layer {row.layer}, row {row.row:,}"
    if row.neighbour:
        return f"{position} of neighbour {row.neighbour}"
    return position if row.request is None else f"{position} of request {row.request}"


def _format_error(row: WrongRow) -> str:
    if row.error is None:
        return "is not a number"
    return f"differs from {row.reference} by {row.error:.1%}; {row.tolerance:.1%} is allowed"


def _diagnose_mismatch(outcome: CaseOutcome) -> Diagnosis:
    first = outcome.wrong_rows[0]
    position = _format_position(first)
    why = [
        f"In {_format_position(row)}, the output {_format_error(row)}."
        for row in outcome.wrong_rows[:_MAX_LISTED_ROWS]
    ]
    if outcome.check and outcome.check.is_abrupt is False:
        why.append(
            "The error grows gradually, so this row is where it passes the tolerance. "
            "The defect may start at an earlier position."
        )
    return Diagnosis(
        verdict="mismatch",
        summary=f"The first wrong row found is {position}, which {_format_error(first)}.",
        location=Location(summary=position, layer=first.layer, query_rows=(first.row, first.row)),
        why=why,
    )


def diagnose_exit(worker_exit: WorkerExit, status: EngineStatus | None) -> Diagnosis:
    stage = f"step {status.steps:,}, in its {status.phase} phase" if status else "its start"
    reason = ", by the system for lack of memory" if worker_exit.out_of_memory else ""
    return Diagnosis(
        verdict="crash",
        summary=f"The worker {describe_exit(worker_exit.returncode)}{reason}.",
        error=ErrorDetail(kind="exit", code=str(worker_exit.returncode)),
        location=Location(summary=f"the worker process, at {stage}"),
    )


def diagnose_over_budget(budget_seconds: float, status: EngineStatus) -> Diagnosis:
    activity = "advancing" if status.phase == "step" else f"in its {status.phase} phase"
    return Diagnosis(
        verdict="over_budget",
        summary=f"Still {activity}, with {status.high_water:,} tokens done, when the budget of "
        f"{budget_seconds:g} s ended.",
    )
