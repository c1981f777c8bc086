"""Finds the remaining cases of a saved run, and checks that new options describe the same run."""

from dataclasses import replace

from stallscope.harness.runner.options import Overrides, RunOptions
from stallscope.harness.runner.planner import build_plan, restrict_to_shard
from stallscope.harness.targets.base import Target
from stallscope.reports.redaction.text import redact
from stallscope.reports.schema.report import Environment, Report
from stallscope.reports.store.plan import Plan, PlannedCase
from stallscope.reports.store.run_directory import RunDirectory
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.loader import LoadedScenario


def reconcile_cases(directory: RunDirectory, plan: Plan, report: Report) -> list[PlannedCase]:
    """Updates `report` from the case files, in plan order. Returns the cases without a verdict."""
    cases_by_id = {case.id: case for case in report.cases}
    remaining = []
    for planned in plan.planned_cases:
        case = cases_by_id.pop(planned.case.id, None)
        if not case or case.provisional:
            case = directory.open_case(planned.case.id).load_case() or case
        if case:
            cases_by_id[planned.case.id] = case
        if not case or case.provisional:
            remaining.append(planned)
    report.cases[:] = cases_by_id.values()
    return remaining


def selects_cases(options: RunOptions) -> bool:
    """`--backend` alone only confirms the saved back end."""
    return bool(options.scenarios) or replace(options.overrides, backend=None) != Overrides()


def require_same_options(options: RunOptions, plan: Plan, report: Report) -> None:
    """Checks the options that can be compared without a target."""
    config, saved = options.target, plan.target
    if options.shard not in (None, report.shard):
        raise InputError(f"--shard: {options.resume} does not hold that shard")
    if config.url and not saved.url:
        raise InputError("--url: the run to resume was on the built-in engine, not on a server")
    device_kind = config.device.strip().lower().partition(",")[0].partition(":")[0]
    backend = options.overrides.backend
    saved_backends = sorted(
        {str(scenario.settings.backend or "none") for scenario in plan.scenarios.values()}
    )
    if backend and backend not in saved_backends and backend.lower() not in saved_backends:
        raise _build_mismatch_error("--backend", ", ".join(saved_backends), backend)
    values: dict[str, tuple[object, object]] = {
        "--device": (saved.device, None if device_kind == "auto" else device_kind),
        "--api": (saved.api or (config.api if config.api == "completions" else None), config.api),
        "--served-model": (saved.served_model, config.served_model and redact(config.served_model)),
        "--stall-after": (plan.stall_after_seconds, options.stall_after),
    }
    for option, (saved_value, value) in values.items():
        if value not in (None, saved_value):
            raise _build_mismatch_error(option, saved_value or "its default", value)


def _build_mismatch_error(option: str, saved_value: object, value: object) -> InputError:
    return InputError(f"--resume: the run was planned with {option} {saved_value}, not {value}")


def apply_saved_options(options: RunOptions, plan: Plan) -> RunOptions:
    """A run directory is untrusted, so no address, process or command is taken from it."""
    config, saved = options.target, plan.target
    if saved.url and not config.url:
        arguments = f"--url {saved.url}" + (f" --serve {saved.serve!r}" if saved.serve else "")
        raise InputError(f"--resume: name the server again; the run had {arguments}")
    saved_device = saved.device if options.ray else saved.devices or saved.device
    config = replace(
        config,
        device=saved_device if config.device == "auto" else config.device,
        api=config.api or saved.api,
        served_model=config.served_model or saved.served_model,
    )
    return replace(options, target=config, stall_after=plan.stall_after_seconds)


def require_same_cases(
    options: RunOptions, scenarios: list[LoadedScenario], target: Target, plan: Plan, report: Report
) -> None:
    new_plan = build_plan(options, scenarios, target)
    if new_plan.compute_digest() == report.plan_id:
        return
    # The digest also covers settings that a server ignores.
    new_plan = restrict_to_shard(new_plan, report.shard, target)
    if (new_plan.cases, new_plan.dump_settings()) != (plan.cases, plan.dump_settings()):
        raise InputError(
            f"--resume: {options.resume} was planned with other cases ({report.command}); "
            "omit the scenarios and their options to continue with those"
        )


def require_same_model(old: Environment, new: Environment) -> None:
    old_model, new_model = (server and server.served_model for server in (old.server, new.server))
    if old_model and new_model and old_model != new_model:
        raise _build_mismatch_error("the served model", old_model, new_model)


def describe_environment_changes(old: Environment, new: Environment) -> str | None:
    """Ignores a version that only one of them has, as a worker reports some versions late."""
    old_values, new_values = (
        {"device": environment.device_name}
        | environment.versions
        | (environment.server.versions if environment.server else {})
        for environment in (old, new)
    )
    changes = [
        f"{name} {new_values[name]} (was {value})"
        for name, value in old_values.items()
        if new_values.get(name, value) != value
    ]
    return f"Resumed with {', '.join(changes)}." if changes else None
