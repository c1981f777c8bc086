"""Executes a run, from its start or from where it stopped."""

from contextlib import AbstractContextManager, nullcontext, suppress

from stallscope.harness.errors import RunCancelledError, TargetError
from stallscope.harness.runner import planner, resume
from stallscope.harness.runner.cancellation import Cancellation
from stallscope.harness.runner.executor import CaseExecutor
from stallscope.harness.runner.listener import RunListener
from stallscope.harness.runner.options import RunOptions
from stallscope.harness.runner.pools.base import DevicePool
from stallscope.harness.runner.pools.local import open_local_pool
from stallscope.harness.runner.saved_runs import Run
from stallscope.harness.runner.sharding import group_by_length
from stallscope.harness.runner.state import RunState
from stallscope.harness.targets.base import Target
from stallscope.harness.targets.server.errors import ServerStartError
from stallscope.harness.watchdog.samples import TimeoutPolicy
from stallscope.reports.redaction.text import redact
from stallscope.reports.store.lock import create_planned_run, lock_run
from stallscope.reports.store.plan import Plan, require_backend_named
from stallscope.reports.store.run_directory import RunDirectory, save_startup_log
from stallscope.reports.store.writer import ReportWriter
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.loader import LoadedScenario
from stallscope.scenarios.schema import Settings

_CANCELLATION_NOTE_PREFIX = "Stopped early: "


def execute_run(
    options: RunOptions,
    listener: RunListener,
    cancellation: Cancellation,
    target: Target | None = None,
) -> Run:
    """A new run uses `target`, and leaves it open, in place of opening `options.target`."""
    try:
        if options.resume:
            return _resume_run(RunDirectory.open(options.resume), options, listener, cancellation)
        return _start_run(options, listener, cancellation, target)
    except ServerStartError as error:
        directory = RunDirectory.open(options.resume).path if options.resume else options.out
        log_path = save_startup_log(directory, error.log)
        raise TargetError(f"{error}\nThe whole log is in {log_path}") from None


def _start_run(
    options: RunOptions,
    listener: RunListener,
    cancellation: Cancellation,
    open_target: Target | None,
) -> Run:
    scenarios, notes = _load_scenarios(options, listener)
    RunDirectory.require_unused(options.out)
    with (
        nullcontext(DevicePool.from_target(options.target.device, open_target))
        if open_target
        else _open_pool(options, planner.list_variants(scenarios), cancellation)
    ) as pool:
        target = pool.first_target
        whole_plan = planner.build_plan(options, scenarios, target)
        whole_plan.notes[:0] = map(redact, notes)
        plan = planner.restrict_to_shard(whole_plan, options.shard, target)
        report = plan.create_report(
            options.command, target.environment, whole_plan.compute_digest(), options.shard
        )
        with create_planned_run(options.out, plan, report) as directory:
            _run_remaining_cases(
                pool, plan, ReportWriter(directory, report), listener, cancellation
            )
    return Run(report, directory.path)


def _resume_run(
    directory: RunDirectory, options: RunOptions, listener: RunListener, cancellation: Cancellation
) -> Run:
    if options.out and options.out.expanduser().resolve() != directory.path.resolve():
        raise InputError("--out: a resumed run stays in its own directory")
    scenarios = _load_scenarios(options, listener)[0] if resume.selects_cases(options) else []
    plan = Plan.load(directory)
    with lock_run(directory):
        report = directory.read_report()
        resume.require_same_options(options, plan, report)
        report.notes[:] = [
            note for note in report.notes if not note.startswith(_CANCELLATION_NOTE_PREFIX)
        ]
        remaining = [planned.case for planned in resume.reconcile_cases(directory, plan, report)]
        # A server is not started only to confirm that a finished run's own command matches it.
        is_same_server_command = plan.target.url and redact(options.command) == report.command
        if not remaining and (not scenarios or is_same_server_command):
            with ReportWriter(directory, report):
                listener.on_run_start(report, directory.path)
            return Run(report, directory.path)
        variants = planner.list_variants(scenarios)
        require_backend_named(
            remaining, [options.overrides.backend, *(variant.backend for variant in variants)]
        )
        options = resume.apply_saved_options(options, plan)
        with _open_pool(options, [*remaining] or variants, cancellation) as pool:
            target = pool.first_target
            resume.require_same_model(report.environment, target.environment)
            if scenarios:
                resume.require_same_cases(options, scenarios, target, plan, report)
            report.state = "running"
            report.cases[:] = [case for case in report.cases if not case.provisional]
            writer = ReportWriter(directory, report)
            changes = resume.describe_environment_changes(report.environment, target.environment)
            if changes and remaining:
                writer.add_note(changes)
            _run_remaining_cases(pool, plan, writer, listener, cancellation)
    return Run(report, directory.path)


def _load_scenarios(
    options: RunOptions, listener: RunListener
) -> tuple[list[LoadedScenario], list[str]]:
    scenarios, notes = planner.load_scenarios(options)
    for message in planner.describe_backend_imports(options, scenarios):
        listener.on_note(redact(message))
    return scenarios, notes


def _open_pool(
    options: RunOptions, scenarios: list[Settings], cancellation: Cancellation
) -> AbstractContextManager[DevicePool]:
    if options.ray is None:
        return open_local_pool(options.target, scenarios, cancellation)
    from stallscope.harness.runner.pools.ray import open_ray_pool

    return open_ray_pool(options.ray, options.target, scenarios, cancellation)


def _run_remaining_cases(
    pool: DevicePool,
    plan: Plan,
    writer: ReportWriter,
    listener: RunListener,
    cancellation: Cancellation,
) -> None:
    directory, report = writer.directory, writer.report
    with suppress(RunCancelledError), writer:
        listener.on_run_start(report, directory.path)
        finished_ids = {case.id for case in report.cases}
        groups = group_by_length(
            planned for planned in plan.planned_cases if planned.case.id not in finished_ids
        )
        timeouts = TimeoutPolicy(stall_after_seconds=plan.stall_after_seconds)
        state = RunState(writer, listener)
        try:
            CaseExecutor(pool, groups, state, timeouts, cancellation.event).run_cases()
        except RunCancelledError as error:
            if resume.reconcile_cases(directory, plan, report):
                note = f"{_CANCELLATION_NOTE_PREFIX}{str(error) or cancellation.reason}."
                report.notes.append(note)
                listener.on_note(note)
                raise
        finally:
            # A case may have saved its result just as the run was cancelled.
            resume.reconcile_cases(directory, plan, report)
