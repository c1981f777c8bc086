"""Selects the failures of a run that are to be shrunk, and loads their cases."""

from collections.abc import Sequence

from stallscope.harness.shrinker.cases import FailingCase
from stallscope.harness.shrinker.incidents import build_incident_trace, select_replayed_spans
from stallscope.harness.shrinker.matching import compute_result_fingerprint
from stallscope.reports.schema.report import CaseReport, Report
from stallscope.reports.schema.requests import RequestSpan
from stallscope.reports.store.plan import Plan
from stallscope.reports.store.run_directory import RunDirectory
from stallscope.scenarios.cases import Case, expand_scenario, make_trace_case
from stallscope.scenarios.errors import InputError, describe_unknown
from stallscope.scenarios.loader import load_scenario
from stallscope.scenarios.schema import Settings


def select_failures(report: Report, case_ids: Sequence[str]) -> list[CaseReport]:
    """Those named, or else the shortest of each scenario, mode and fingerprint."""
    findings = {
        case.id: case for case in report.findings if case.tokens or case.origin == "monitor"
    }
    if not findings:
        raise InputError("the run has no failure with requests, so there is nothing to shrink")
    for case_id in case_ids:
        if case_id not in findings:
            raise InputError(f"--case: {describe_unknown('failing case', case_id, findings)}")
    shortest: dict[object, CaseReport] = {}
    for case in sorted(findings.values(), key=lambda case: case.tokens or 0):
        key = (case.scenario, case.model, case.mode, compute_result_fingerprint(case))
        shortest.setdefault(key, case)
    return [findings[case_id] for case_id in dict.fromkeys(case_ids)] or list(shortest.values())


def load_failing_case(
    directory: RunDirectory, plan: Plan | None, failure: CaseReport
) -> FailingCase:
    spans = _load_spans(directory, failure)
    if failure.origin == "monitor":
        if not (spans := select_replayed_spans(spans)):
            raise InputError(
                f"{failure.id} has no recorded requests, so there is nothing to shrink; "
                "`monitor` records them from a server that runs the probe"
            )
        case = make_trace_case(Settings(), "incident", build_incident_trace(spans))
    elif failure.origin == "fuzz":
        scenario = load_scenario(str(directory.open_case(failure.id).scenario_path)).on_gpu
        case = expand_scenario(scenario)[0]
    else:
        case = _find_planned_case(directory, plan or Plan.load(directory), failure.id)
    return FailingCase(case, failure, spans)


def _load_spans(directory: RunDirectory, failure: CaseReport) -> list[RequestSpan]:
    # A report with many failures keeps some of their evidence only in case.json.
    saved = directory.open_case(failure.id).load_case()
    failure.evidence = (saved and saved.evidence) or failure.evidence
    return failure.evidence.requests if failure.evidence else []


def _find_planned_case(directory: RunDirectory, plan: Plan, case_id: str) -> Case:
    for planned in plan.planned_cases:
        if planned.case.id == case_id:
            return planned.case
    raise InputError(f"{directory.path} is damaged: its plan has no case {case_id}")
