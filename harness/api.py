"""`stallscope run` as a function."""

import os
from collections.abc import Sequence
from pathlib import Path
from threading import Event

from stallscope.harness.errors import RunCancelledError
from stallscope.harness.runner.cancellation import Cancellation, cancel_after
from stallscope.harness.runner.listener import RunListener
from stallscope.harness.runner.options import Overrides, RunOptions, parse_shard, parse_timeout
from stallscope.harness.runner.planner import list_variants, load_scenarios
from stallscope.harness.runner.run import execute_run
from stallscope.harness.runner.saved_runs import Run
from stallscope.harness.targets.base import TargetConfig
from stallscope.reports.store.lock import lock_run
from stallscope.reports.store.run_directory import RunDirectory
from stallscope.scenarios.errors import InputError


def run(
    *scenarios: str | Path,
    model: str | Path | None = None,
    tokens: str | int | Sequence[str | int] | None = None,
    modes: str | Sequence[str] | None = None,
    layers: str | int | None = None,
    tensor_parallel: int | None = None,
    backend: str | None = None,
    fault: str | None = None,
    concurrency: int | None = None,
    case_budget: float | str | None = None,
    budget: float | str | None = None,
    stall_after: float | str | None = None,
    device: str = "auto",
    url: str | None = None,
    pid: int | None = None,
    serve: str | None = None,
    api: str | None = None,
    served_model: str | None = None,
    shrink: bool = False,
    shard: str | tuple[int, int] | None = None,
    resume: str | Path | None = None,
    ray: str | None = None,
    out: str | Path | None = None,
    listener: RunListener | None = None,
    cancellation: Event | None = None,
) -> Run:
    """`stallscope run`, with its options as keywords. Raises `InputError` for invalid ones.

    Setting `cancellation` stops the run and leaves it resumable. The end of `budget` sets it too.
    """
    options = RunOptions(
        scenarios=[os.fspath(scenario) for scenario in scenarios],
        overrides=Overrides(
            model=model,
            tokens=tokens,
            modes=modes,
            layers=layers,
            tensor_parallel=tensor_parallel,
            backend=backend,
            fault=fault,
            case_budget=parse_timeout("--case-budget", case_budget),
            concurrency=concurrency,
        ),
        target=TargetConfig(device, url, pid, serve, api, served_model),
        stall_after=parse_timeout("--stall-after", stall_after),
        out=None if out is None else Path(out),
        resume=None if resume is None else Path(resume),
        shard=parse_shard(shard) if isinstance(shard, str) else shard,
        ray=ray,
    )
    if shrink and ray:
        raise InputError("--shrink does not go with --ray; run `stallscope shrink DIR` on a node")
    listener = listener or RunListener()
    with cancel_after(
        parse_timeout("--budget", budget), cancellation or Event()
    ) as run_cancellation:
        result = execute_run(options, listener, run_cancellation)
        if shrink and result.report.findings and result.report.state == "finished":
            _shrink_findings(result, options, listener, run_cancellation)
    return result


def _shrink_findings(
    result: Run, options: RunOptions, listener: RunListener, cancellation: Cancellation
) -> None:
    from stallscope.harness.shrinker.options import ShrinkOptions
    from stallscope.harness.shrinker.runs import shrink_run

    directory = RunDirectory(result.folder)
    # A resumed run's plan is untrusted, so the back ends come from the user's own options.
    variants = list_variants(load_scenarios(options)[0]) if options.scenarios else []
    backends = [options.overrides.backend, *(variant.backend for variant in variants)]
    with lock_run(directory):
        try:
            shrink_run(
                directory,
                result.report,
                ShrinkOptions(options.target, backends),
                listener,
                cancellation.event,
            )
        except RunCancelledError:
            listener.on_note(f"Shrinking stopped early: {cancellation.reason}.")
