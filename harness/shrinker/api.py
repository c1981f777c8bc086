"""`stallscope.harness.shrink`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import Event

from stallscope.harness.errors import RunCancelledError
from stallscope.harness.runner.listener import RunListener
from stallscope.harness.runner.options import parse_timeout
from stallscope.harness.runner.saved_runs import Run
from stallscope.harness.shrinker.options import (
    DEFAULT_BUDGET_SECONDS,
    ShrinkOptions,
)
from stallscope.harness.shrinker.runs import shrink_run
from stallscope.harness.targets.base import TargetConfig
from stallscope.reports.store.lock import lock_run
from stallscope.reports.store.run_directory import RunDirectory


def shrink(
    directory: str | Path,
    *,
    case: str | Sequence[str] = (),
    budget: str | float = DEFAULT_BUDGET_SECONDS,
    stall_after: str | float | None = None,
    backend: str | Sequence[str] = (),
    device: str = "auto",
    url: str | None = None,
    pid: int | None = None,
    serve: str | None = None,
    api: str | None = None,
    served_model: str | None = None,
    vary: str | Sequence[str] = (),
    listener: RunListener | None = None,
    cancellation: Event | None = None,
) -> Run:
    """`stallscope shrink`, with its options as keywords. Raises `InputError` for a bad one.

    Setting `cancellation` ends it early, and the partial result is saved and returned.
    """
    options = ShrinkOptions(
        target=TargetConfig(device, url, pid, serve, api, served_model),
        backends=_make_list(backend),
        stall_after_seconds=parse_timeout("--stall-after", stall_after),
        case_ids=_make_list(case),
        budget_seconds=parse_timeout("--budget", budget) or DEFAULT_BUDGET_SECONDS,
        flag_variations=_make_list(vary),
    )
    run_directory, listener = RunDirectory.open(Path(directory)), listener or RunListener()
    with lock_run(run_directory), suppress(RunCancelledError):
        report = run_directory.read_report()
        listener.on_run_start(report, run_directory.path)
        shrink_run(run_directory, report, options, listener, cancellation or Event())
    return Run(report, run_directory.path)


def _make_list(values: str | Sequence[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)
