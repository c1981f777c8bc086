"""The Python API. Names are imported on first use, so that the CLI and pytest start quickly."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stallscope.harness.api import run as run
    from stallscope.harness.check import check_model as check_model
    from stallscope.harness.fuzzer.api import fuzz as fuzz
    from stallscope.harness.heartbeat import progress as progress
    from stallscope.harness.monitoring.api import monitor as monitor
    from stallscope.harness.runner.replay import report as report
    from stallscope.harness.runner.saved_runs import Run as Run
    from stallscope.harness.runner.saved_runs import bundle as bundle
    from stallscope.harness.runner.saved_runs import compare as compare
    from stallscope.harness.runner.saved_runs import merge as merge
    from stallscope.harness.runner.saved_runs import open_run as open_run
    from stallscope.harness.shrinker.api import shrink as shrink
    from stallscope.harness.targets.command.watch import WatchResult as WatchResult
    from stallscope.harness.targets.command.watch import watch as watch
    from stallscope.scenarios.errors import InputError as InputError

_MODULES = {
    "InputError": "stallscope.scenarios.errors",
    "Run": "stallscope.harness.runner.saved_runs",
    "bundle": "stallscope.harness.runner.saved_runs",
    "check_model": "stallscope.harness.check",
    "compare": "stallscope.harness.runner.saved_runs",
    "merge": "stallscope.harness.runner.saved_runs",
    "open_run": "stallscope.harness.runner.saved_runs",
    "progress": "stallscope.harness.heartbeat",
    "run": "stallscope.harness.api",
    "shrink": "stallscope.harness.shrinker.api",
    "report": "stallscope.harness.runner.replay",
    "watch": "stallscope.harness.targets.command.watch",
    "WatchResult": "stallscope.harness.targets.command.watch",
    "fuzz": "stallscope.harness.fuzzer.api",
    "monitor": "stallscope.harness.monitoring.api",
}
__all__ = [*_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
