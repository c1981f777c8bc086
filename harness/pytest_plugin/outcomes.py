"""Converts pytest's reports to the watcher's events. It runs inside pytest."""

import os
from collections.abc import Sequence
from pathlib import Path

import pytest

from stallscope.harness.pytest_plugin.protocol import (
    VERDICT_PROPERTY,
    JunitCase,
    JunitConfig,
    TestOutcome,
)

_MAX_SUMMARY_LENGTH = 500
# By value of `junit_logging`: each element, and the captured streams that it holds.
_CAPTURED_STREAMS: dict[str, dict[str, tuple[str, ...]]] = {
    "log": {"system-out": ("caplog",)},
    "system-out": {"system-out": ("capstdout",)},
    "system-err": {"system-err": ("capstderr",)},
    "out-err": {"system-out": ("capstdout",), "system-err": ("capstderr",)},
    "all": {"system-out": ("caplog", "capstdout"), "system-err": ("capstderr",)},
}


def summarize_phases(phases: Sequence[pytest.TestReport]) -> TestOutcome:
    was_interrupted = any(name == VERDICT_PROPERTY for name, _ in phases[-1].user_properties)
    seconds = sum(phase.duration for phase in phases)
    outcome = TestOutcome(phases[0].nodeid, "pass", "The test passed.", seconds, was_interrupted)
    if failed := next((phase for phase in phases if phase.failed), None):
        return outcome._replace(verdict="crash", summary=_get_message(failed).partition("\n")[0])
    if skipped := next(filter(_is_test_skipped, phases), None):
        return outcome._replace(verdict="skipped", summary=_get_message(skipped))
    return outcome


class JunitConverter:
    def __init__(self, config: pytest.Config) -> None:
        path = Path(os.path.expandvars(config.getoption("xmlpath"))).expanduser().absolute()
        suite_name, class_prefix = (
            config.getini("junit_suite_name"),
            config.getoption("junitprefix"),
        )
        self.config = JunitConfig(str(path), suite_name, class_prefix)
        self._streams = _CAPTURED_STREAMS.get(config.getini("junit_logging"), {})
        self._logs_passing_tests = config.getini("junit_log_passing_tests")
        self._times_call_only = config.getini("junit_duration_report") == "call"

    def convert_reports(
        self, reports: Sequence[pytest.TestReport] | Sequence[pytest.CollectReport]
    ) -> JunitCase:
        elements: list[tuple[str, str | None, str]] = []
        for report in reports:
            if report.failed:
                tag = "failure" if report.when == "call" else "error"
                elements.append((tag, _get_message(report), report.longreprtext))
            elif _is_test_skipped(report):
                elements.append(("skipped", _get_message(report), ""))
        last = reports[-1]
        if elements or self._logs_passing_tests:
            for tag, streams in self._streams.items():
                elements.append((tag, None, "\n".join(getattr(last, name) for name in streams)))
        timed = [each for each in reports if each.when == "call" or not self._times_call_only]
        seconds = sum(getattr(report, "duration", 0) for report in timed)
        return JunitCase(last.nodeid, seconds, elements, getattr(last, "user_properties", []))


def _is_test_skipped(report: pytest.TestReport | pytest.CollectReport) -> bool:
    # A subtest's report has a context, and skipping it does not skip the test.
    return report.skipped and not hasattr(report, "context")


def _get_message(report: pytest.TestReport | pytest.CollectReport) -> str:
    if report.skipped:
        is_skip = isinstance(report.longrepr, tuple)
        message = report.longrepr[2] if is_skip else "Expected to fail."  # type: ignore[index]
        return str(message).removeprefix("Skipped: ")[:_MAX_SUMMARY_LENGTH]
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longrepr)[:_MAX_SUMMARY_LENGTH]
