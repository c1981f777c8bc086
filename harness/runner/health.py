"""Tests whether a device still works, by running a small healthy case on it."""

from collections.abc import Callable
from threading import Event

from stallscope.harness.targets.base import CaseContext, Target
from stallscope.reports.schema.report import CaseResult
from stallscope.reports.store.case_directory import CaseDirectory
from stallscope.scenarios.cases import Case
from stallscope.scenarios.models.geometry import Geometry
from stallscope.scenarios.models.shapes import Attention

SCENARIO_NAME = "health-probe"


def requires_health_check(target: Target, result: CaseResult) -> bool:
    """A broken GPU fails every later case, and none of those would be a true finding."""
    may_break_device = result.verdict in ("hang", "crash", "inconclusive")
    return target.capabilities.needs_health_check and may_break_device


def build_health_check_case() -> Case:
    shape = Attention(heads=2, kv_heads=1, head_dim=64)
    model = Geometry(name="one-layer", layer_count=1, full=shape)
    return Case(scenario=SCENARIO_NAME, model=model, mode="single", tokens=256, budget_seconds=300)


def run_health_check(
    target: Target,
    failed_case: CaseDirectory,
    report_activity: Callable[[str], None],
    cancellation: Event,
) -> CaseResult:
    """Starts a new worker if the failure ended the last one. The next case reuses it."""
    failed_case.health_check_path.mkdir(exist_ok=True)
    context = CaseContext(
        failed_case.health_check_path,
        lambda _: report_activity("checking the device"),
        cancellation=cancellation,
    )
    return target.run_case(build_health_check_case(), context)
