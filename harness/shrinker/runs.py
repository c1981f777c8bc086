"""Shrinks the failures of a run, and adds the results to its report."""

from dataclasses import replace
from functools import partial
from threading import Event

from stallscope.harness.errors import raise_if_cancelled
from stallscope.harness.runner.listener import RunListener
from stallscope.harness.shrinker.cases import shrink_case
from stallscope.harness.shrinker.options import ShrinkOptions
from stallscope.harness.shrinker.selection import load_failing_case, select_failures
from stallscope.harness.shrinker.trials import TrialLimits
from stallscope.harness.targets.base import CaseContext, TargetConfig
from stallscope.harness.targets.factory import open_target
from stallscope.reports.schema.report import Report
from stallscope.reports.store.plan import Plan, require_backend_named
from stallscope.reports.store.run_directory import RunDirectory
from stallscope.scenarios.errors import InputError


def shrink_run(
    directory: RunDirectory,
    report: Report,
    options: ShrinkOptions,
    listener: RunListener,
    cancellation: Event,
) -> None:
    """The caller holds the run's lock. Raises `RunCancelledError` on `cancellation`."""
    failures = select_failures(report, options.case_ids)
    plan = Plan.load(directory) if directory.plan_path.exists() else None
    failing_cases = [load_failing_case(directory, plan, failure) for failure in failures]
    cases = [failing.case for failing in failing_cases]
    require_backend_named(cases, options.backends)
    config = _resolve_target(options.target, directory, report, plan)
    stall_after_seconds = options.stall_after_seconds or (
        plan.stall_after_seconds if plan else None
    )
    limits = TrialLimits(options.budget_seconds, stall_after_seconds, cancellation)
    with open_target(config, cases, cancellation) as target:
        for index, failing in enumerate(failing_cases):
            raise_if_cancelled(cancellation)
            report_activity = partial(listener.on_activity, failing.report.id)
            if index and options.flag_variations:
                trials_path = directory.open_case(failing.report.id).trials_path
                target.restart(CaseContext(trials_path, report_activity, cancellation=cancellation))
            try:
                shrink_case(
                    target, failing, directory, limits, report_activity, options.flag_variations
                )
            finally:
                directory.save_report(report)


def _resolve_target(
    config: TargetConfig, directory: RunDirectory, report: Report, plan: Plan | None
) -> TargetConfig:
    """A run directory is untrusted, so its address and command are never used."""
    if config.url is None and report.environment.target == "server":
        raise InputError(
            f"--url: {directory.path} ran against a server; say which one to shrink on"
        )
    if config.url is not None:
        saved = plan.target if plan else config
        return replace(
            config,
            api=config.api or saved.api,
            served_model=config.served_model or saved.served_model,
        )
    device = (report.environment.device or "auto") if config.device == "auto" else config.device
    return replace(config, device=device.partition(",")[0])
