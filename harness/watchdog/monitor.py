"""The loop that samples, diagnoses and collects evidence, for every target."""

import math
from collections.abc import Iterator
from threading import Event
from typing import Any

from stallscope.harness.errors import RunCancelledError
from stallscope.harness.watchdog.collectors import core_dump
from stallscope.harness.watchdog.collectors.base import CollectionContext, Impact
from stallscope.harness.watchdog.collectors.locator import locate_stall
from stallscope.harness.watchdog.collectors.registry import COLLECTORS
from stallscope.harness.watchdog.detector import EvidenceRequest
from stallscope.harness.watchdog.samples import DiagnosticSnapshot, Sample
from stallscope.harness.watchdog.session import Session
from stallscope.harness.watchdog.timeline import Timeline
from stallscope.reports.schema.report import CaseResult, Diagnosis


def monitor_session[SampleT: Sample](
    session: Session[SampleT], cancellation: Event
) -> Iterator[CaseResult]:
    """Yields a result for each provisional diagnosis, and then one for the final diagnosis.

    A result is yielded again when it gains evidence. The caller saves it each time, so that it is
    on disk before a process is paused or ended. Raises `RunCancelledError` on `cancellation`.
    """
    snapshot: CaseResult | None = None
    with Timeline(session.directory, session.detector, session.max_samples) as timeline:
        while not cancellation.is_set():
            sample, context = session.read_sample(math.inf), None
            decision = timeline.add_sample(sample)
            if isinstance(decision, EvidenceRequest):
                context = _collect_read_only(session, timeline, None)
                sample = session.read_sample(0)
                sample.snapshot = DiagnosticSnapshot(ranks=context.ranks)
                decision = timeline.add_sample(sample)
            if not isinstance(decision, Diagnosis):
                session.report_activity(sample)
                continue

            needs_evidence = snapshot or decision.verdict not in ("pass", "skipped")
            if needs_evidence and session.collects_evidence and not context:
                context = _collect_read_only(session, timeline, decision)
                if context.ranks and not decision.provisional:
                    # Through the timeline, so that a replay also finds the diverged rank.
                    update = {"snapshot": DiagnosticSnapshot(ranks=context.ranks)}
                    revised = timeline.add_sample(sample.model_copy(update=update))
                    decision = revised if isinstance(revised, Diagnosis) else decision
            result = session.build_result(decision, sample)
            if context:
                yield from _complete_evidence(session, context, result, sample, snapshot)
            else:
                yield result
            if not decision.provisional:
                return
            snapshot = result if context else None
    raise RunCancelledError


def _collect_read_only(
    session: Session[Any], timeline: Timeline[Any], diagnosis: Diagnosis | None
) -> CollectionContext:
    assert session.detector.window
    context = CollectionContext(
        timeline.build_evidence(), session.detector.window, session.access, diagnosis
    )
    _run_collectors(session, context, "read_only")
    return context


def _complete_evidence(
    session: Session[Any],
    context: CollectionContext,
    result: CaseResult,
    sample: Sample,
    snapshot: CaseResult | None,
) -> Iterator[CaseResult]:
    context.diagnosis, result.evidence = result, context.evidence
    if sample.has_ended:
        _carry_over_snapshot(result, snapshot)
        yield result
        return
    diagnosed_location = result.location

    def update_location() -> CaseResult:
        result.location = diagnosed_location or locate_stall(context.evidence)
        if kernel := context.evidence.gpu_kernel:
            result.location = core_dump.add_kernel_to_location(result.location, kernel)
        return result

    yield update_location()
    if _run_collectors(session, context, "pauses"):
        yield update_location()
    if context.may_pause and session.confirm_termination(result):
        _run_collectors(session, context, "terminates")
        yield update_location()


def _run_collectors(session: Session[Any], context: CollectionContext, impact: Impact) -> bool:
    """Returns whether the evidence changed."""
    before = context.evidence.model_dump_json()
    is_permitted = impact == "read_only" or context.may_pause
    registered = COLLECTORS if is_permitted and not context.window.last.has_ended else ()
    for collector in (*registered, *session.collectors):
        if collector.impact == impact:
            collector.run(context)
    return context.evidence.model_dump_json() != before


def _carry_over_snapshot(result: CaseResult, snapshot: CaseResult | None) -> None:
    """Work that has ended has no stacks, so the last snapshot's are kept."""
    if not (snapshot and snapshot.evidence and result.evidence):
        return
    for name in ("stacks", "waits", "gpu_kernel"):
        setattr(result.evidence, name, getattr(snapshot.evidence, name))
    origin = f"The stacks are from a snapshot at {snapshot.seconds:.0f} s: {snapshot.summary}"
    result.why = [*result.why, origin, *snapshot.why]
    if result.verdict in ("inconclusive", "hang"):
        result.location = result.location or snapshot.location
