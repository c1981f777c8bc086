"""Loads a run's scenarios, and expands them into a plan for one target."""

from collections import Counter
from dataclasses import replace

from stallscope.harness.runner.options import RunOptions
from stallscope.harness.runner.sharding import select_shard
from stallscope.harness.targets.base import Target
from stallscope.reports.store.plan import Plan, PlannedCase, PlannedScenario, SavedTarget
from stallscope.scenarios.cases import expand_scenario
from stallscope.scenarios.catalog import DEFAULT_SUITE, expand_suite, list_reproductions
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.lengths import format_length
from stallscope.scenarios.loader import LoadedScenario, load_scenario
from stallscope.scenarios.schema import Settings

MAX_CASES = 100_000
_SERVER_SUITE = "nightly-server"
_GENERATED_TRACE_COUNT = 14


def load_scenarios(options: RunOptions) -> tuple[list[LoadedScenario], list[str]]:
    """Also returns notes for the report. A server does not need the geometry of `--model`."""
    try:
        return _load_and_validate(options), []
    except InputError as error:
        if not options.target.url or options.overrides.model is None:
            raise
        without_model = replace(options, overrides=replace(options.overrides, model=None))
        note = f"--model is ignored ({error}). --served-model selects one of a server's models."
        return _load_and_validate(without_model), [note]


def _load_and_validate(options: RunOptions) -> list[LoadedScenario]:
    """Validates both the GPU and the CPU variant of each scenario."""
    fault = options.overrides.fault
    default = fault if fault and fault in list_reproductions() else DEFAULT_SUITE
    settings = options.overrides.build_settings()
    names = _resolve_suite_names(options) or [default]
    sources = (source for name in names for source in expand_suite(name))
    scenarios = [load_scenario(source, settings) for source in dict.fromkeys(sources)]
    for variants in (
        [loaded.on_gpu for loaded in scenarios],
        [loaded.on_cpu for loaded in scenarios],
    ):
        name, name_count = Counter(scenario.name for scenario in variants).most_common(1)[0]
        if name_count > 1:
            raise InputError(f"name: {name_count} scenarios are called {name!r}; give each its own")
        case_count = sum(len(scenario.tokens) * len(scenario.modes) for scenario in variants)
        if case_count > MAX_CASES:
            raise InputError(
                f"tokens: {case_count:,} cases are more than the limit of {MAX_CASES:,}"
            )
    return scenarios


def _resolve_suite_names(options: RunOptions) -> list[str]:
    is_server = options.target.url is not None
    return [
        _SERVER_SUITE if is_server and name == "nightly" else name for name in options.scenarios
    ]


def list_variants(scenarios: list[LoadedScenario]) -> list[Settings]:
    return [variant for loaded in scenarios for variant in (loaded.on_gpu, loaded.on_cpu)]


def describe_backend_imports(options: RunOptions, scenarios: list[LoadedScenario]) -> list[str]:
    """Names each module that a scenario file, and not --backend, makes the worker import."""
    messages = (
        f"{loaded.source} names the back end {backend}; importing it runs that module's code."
        for loaded in scenarios
        for backend in (loaded.on_gpu.backend, loaded.on_cpu.backend)
        if backend and ":" in backend and backend != options.overrides.backend
    )
    return list(dict.fromkeys(messages))


def build_plan(options: RunOptions, scenarios: list[LoadedScenario], target: Target) -> Plan:
    config, device = options.target, target.environment.device
    uses_engine_settings = target.capabilities.applies_engine_settings
    if uses_engine_settings:
        config = replace(config, device=str(device))
    overrides = replace(options.overrides, tokens=None, modes=None)
    planned_cases: list[PlannedCase] = []
    notes: list[str] = []
    for loaded in scenarios:
        scenario = loaded.on_gpu
        if uses_engine_settings:
            scenario = loaded.on_cpu if device == "cpu" else scenario
            notes += scenario.model.notes
        if len(scenarios) == 1 and scenario != loaded.on_gpu:
            lengths = ", ".join(map(format_length, scenario.tokens[:8]))
            notes.append(f"On a CPU, {scenario.name} runs {scenario.model.name} at {lengths}.")
        elif scenario != loaded.on_gpu:
            notes.append("On a CPU, scenarios run with the smaller settings of their cpu section.")
        command = RunOptions([loaded.source], overrides, config, options.stall_after).command
        cases = target.adapt_cases(expand_scenario(scenario))
        planned_cases += (PlannedCase(case, command) for case in cases)
    if _SERVER_SUITE in _resolve_suite_names(options):
        from stallscope.harness.trace_generator.suite import generate_trace_cases

        command = RunOptions([_SERVER_SUITE], overrides, config, options.stall_after).command
        cases = generate_trace_cases(target, planned_cases[-1].case, 0, _GENERATED_TRACE_COUNT)
        planned_cases += (PlannedCase(case, command) for case in cases)
    saved_target = SavedTarget(
        device=config.device,
        url=config.url,
        serve=config.serve,
        devices=None if options.target.device == "auto" else options.target.device,
        api=config.api,
        served_model=config.served_model,
    )
    # The cases of one scenario share their settings.
    cases_by_scenario = {planned.case.scenario: planned for planned in planned_cases}
    return Plan(
        target=saved_target,
        notes=list(dict.fromkeys(notes)),
        scenarios={
            name: PlannedScenario(settings=planned.case, command=planned.command)
            for name, planned in cases_by_scenario.items()
        },
        cases=[
            (planned.case.scenario, planned.case.mode, planned.case.tokens)
            for planned in planned_cases
        ],
        stall_after_seconds=options.stall_after,
    )


def restrict_to_shard(plan: Plan, shard: tuple[int, int] | None, target: Target) -> Plan:
    if not shard:
        return plan
    selected = select_shard(plan.planned_cases, *shard, on_cpu=target.environment.device == "cpu")
    cases = (planned.case for planned in selected)
    return plan.replace_cases((case.scenario, case.mode, case.tokens) for case in cases)
