"""pytest --stallscope. Every pytest run imports this file, so it imports almost nothing."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from stallscope.harness import Run


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("stallscope")
    group.addoption(
        "--stallscope",
        action="store_true",
        help="Watch each test from outside the process, and report any that hangs.",
    )
    group.addoption(
        "--stallscope-out",
        type=Path,
        metavar="DIR",
        help="The run directory; by default a new one under runs/. It implies --stallscope.",
    )


def pytest_configure(config: pytest.Config) -> None:
    is_enabled = config.getoption("stallscope") or config.getoption("stallscope_out")
    if is_enabled and not any(config.getoption(name, None) for name in ("help", "collectonly")):
        from stallscope.harness.pytest_plugin.hooks import WatcherHooks

        config.pluginmanager.register(WatcherHooks(config), "stallscope-hooks")


@pytest.fixture
def stallscope_run(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., "Run"]:
    """Runs scenarios with the options of `stallscope run`, and returns the run.

    It fails the test unless the exit code would be 0. `check=False` leaves that to the test.
    """

    def run_scenarios(*scenarios: str | Path, check: bool = True, **options: Any) -> "Run":
        __tracebackhide__ = True
        from stallscope.harness import api
        from stallscope.reports.store.run_directory import RunDirectory

        if "out" not in options:
            options["out"] = tmp_path_factory.mktemp("stallscope")
        result = api.run(*scenarios, **options)
        if check and result.report.exit_code:
            cases = result.report.findings + result.report.undecided
            lines = [f"{case.id}: {case.label}: {case.summary}" for case in cases]
            markdown_path = RunDirectory(result.folder).markdown_path
            pytest.fail(
                "\n".join([result.report.verdict_summary, *lines, f"report: {markdown_path}"])
            )
        return result

    return run_scenarios
