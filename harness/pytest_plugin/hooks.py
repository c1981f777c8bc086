"""The part of `pytest --stallscope` that runs inside pytest."""

import contextlib
import faulthandler
import io
import shlex
import signal
import sys
import threading
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from stallscope.harness.pytest_plugin.connection import WatcherConnection
from stallscope.harness.pytest_plugin.outcomes import JunitConverter, summarize_phases
from stallscope.harness.pytest_plugin.protocol import INTERRUPT_SIGNAL, VERDICT_PROPERTY, TestStart
from stallscope.reports.store.run_directory import RunDirectory
from stallscope.scenarios.errors import InputError

_DIRECTORY_KEY = "stallscope_directory"
_EXIT_TIMEOUT_SECONDS = 5


class WatcherHooks:
    def __init__(self, config: pytest.Config) -> None:
        worker_input = getattr(config, "workerinput", None)
        self._is_worker = worker_input is not None
        self._directory = (
            RunDirectory(Path(worker_input[_DIRECTORY_KEY]))
            if worker_input
            else _create_run_directory(config)
        )
        has_junit = not self._is_worker and config.getoption("xmlpath", None)
        self._junit = JunitConverter(config) if has_junit else None
        timeout = config.getoption("timeout", None)
        self._rerun_prefix = "pytest --stallscope" + (f" --timeout={timeout:g}" if timeout else "")
        self._item: pytest.Item | None = None
        self._timeout_settings: object = None
        self._failure_message: str | None = None
        self._phases: dict[tuple[str, object], list[pytest.TestReport]] = {}
        self._has_entered_pdb = self._was_interrupted = self._has_hang = False
        # Another thread cannot install a handler, and the watcher must then terminate pytest.
        if threading.current_thread() is threading.main_thread():
            signal.signal(INTERRUPT_SIGNAL, self._interrupt_test)
        self._watcher = WatcherConnection(
            self._directory.path,
            shlex.join(["pytest", *config.invocation_params.args]),
            self._is_worker,
            self._junit.config if self._junit else None,
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if self._is_debugging():
            return (yield)
        self._item, watcher = item, self._watcher
        rerun = f"{self._rerun_prefix} {shlex.quote(item.nodeid)}"
        start = TestStart(item.nodeid, rerun, _read_clock(), watcher.counter.call_count)
        watcher.send_event("begin", start)
        try:
            result = yield
        except BaseException:
            watcher.send_event("aborted")
            raise
        finally:
            self._item = None
        watcher.send_event("end")
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """An interrupted test fails, even if it is marked xfail or catches the exception."""
        report = yield
        message, self._failure_message = self._failure_message, None
        if message and not report.failed:
            report.outcome, report.longrepr = "failed", message
            vars(report).pop("wasxfail", None)
        return report

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool | None:
        """Replaces pytest-timeout's timer, whose signal handler or thread would prevent a proof."""
        if self._is_debugging() or not self._watcher.is_alive:
            return None
        self._timeout_settings = settings
        self._watcher.send_event("deadline", _read_clock() + settings.timeout)
        return True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> None:
        self._timeout_settings = None
        self._watcher.send_event("deadline")

    @pytest.hookimpl(wrapper=True)
    def pytest_exception_interact(self) -> Generator[None, object, object]:
        """pytest-timeout cancels its timer at a failure, but a teardown or a rerun may hang."""
        settings = self._timeout_settings
        try:
            return (yield)
        finally:
            if settings:
                self.pytest_timeout_set_timer(settings)

    def pytest_enter_pdb(self) -> None:
        self._has_entered_pdb = True
        self._watcher.send_event("debugger")

    def pytest_keyboard_interrupt(self) -> None:
        self._was_interrupted = True

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._watcher.send_event("planned", len(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._watcher.send_event("planned", len(ids))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_DIRECTORY_KEY] = str(self._directory.path)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        if message := self._read_message(crashitem):
            report.longrepr = message
            report.user_properties.append((VERDICT_PROPERTY, message.partition(":")[0]))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if self._junit and not report.passed:
            self._watcher.send_event("junit", self._junit.convert_reports([report]))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._is_worker:
            return
        node = getattr(report, "node", None)
        self._phases.setdefault((report.nodeid, node), []).append(report)
        # The last report is that of the teardown, or of a worker's death, which has no phase.
        if report.when in ("setup", "call"):
            return
        phases = self._phases.pop((report.nodeid, node))
        outcome = summarize_phases(phases)
        self._has_hang |= outcome.was_interrupted and any(
            name == VERDICT_PROPERTY and str(label).startswith("hang")
            for name, label in report.user_properties
        )
        self._watcher.send_event("result", outcome)
        # The xdist controller is never terminated, so it writes its own file.
        if self._junit and node is None:
            self._watcher.send_event("junit", self._junit.convert_reports(phases))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """A rerun that passes does not cancel a hang."""
        if self._has_hang and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.write_sep("-", f"stallscope report: {self._directory.markdown_path}")

    def pytest_unconfigure(self) -> None:
        self._watcher.close(self._was_interrupted)

    def _interrupt_test(self, *_: object) -> None:
        __tracebackhide__ = True
        item = self._item
        if item and self._timeout_settings and not self._watcher.is_alive:
            item.ihook.pytest_timeout_set_timer(item=item, settings=self._timeout_settings)
            return
        if not item or not (message := self._read_message(item.nodeid)):
            return  # The test ended before the signal arrived.
        if self._is_debugging():
            self._watcher.send_event("debugger")
            return
        self._watcher.send_event("interrupted")
        self._failure_message = message
        item.user_properties.append((VERDICT_PROPERTY, message.partition(":")[0]))
        # Python joins the test's blocked threads before `atexit` runs, so that hook is too late.
        threading._register_atexit(_start_exit_timer)  # type: ignore[attr-defined]
        pytest.fail(message)

    def _read_message(self, test_id: str) -> str | None:
        path = self._directory.open_case(test_id).message_path
        # Unlike `open`, `FileIO` is not patched by a fake file system.
        with contextlib.suppress(OSError), io.FileIO(path) as file:
            return f"{file.read().decode()}\n  report: {self._directory.markdown_path}"
        return None

    def _is_debugging(self) -> bool:
        """pdb and its variants trace with `bdb`. PyCharm and VS Code load `pydevd`."""
        if self._has_entered_pdb or "pydevd" in sys.modules:
            return True
        is_traced = getattr(sys.gettrace(), "__module__", None) == "bdb"
        return is_traced or bool(sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID))


def _create_run_directory(config: pytest.Config) -> RunDirectory:
    try:
        return RunDirectory(RunDirectory.create(config.getoption("stallscope_out")).path.absolute())
    except InputError as error:
        raise pytest.UsageError(str(error).replace("--out", "--stallscope-out", 1)) from None


def _read_clock() -> float:
    """The watcher's `time.monotonic`, which a test may have patched in this process."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)


def _start_exit_timer() -> None:
    faulthandler.dump_traceback_later(_EXIT_TIMEOUT_SECONDS, file=2, exit=True)
