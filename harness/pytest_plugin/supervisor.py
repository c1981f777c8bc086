"""Monitors each long-running test, and interrupts or terminates one that hangs."""

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from stallscope.harness.process.subreaper import terminate_gracefully
from stallscope.harness.process.tree import has_ended
from stallscope.harness.pytest_plugin.protocol import (
    INTERRUPT_SIGNAL,
    VERDICT_PROPERTY,
    JunitCase,
    JunitConfig,
    TestStart,
    WatcherConfig,
)
from stallscope.harness.pytest_plugin.pytest_process import PytestProcess
from stallscope.harness.pytest_plugin.recorder import SCENARIO, TestResultRecorder
from stallscope.harness.targets.command.samples import CommandDetectorConfig
from stallscope.harness.targets.command.target import CommandTarget, format_diagnosis
from stallscope.harness.watchdog.collectors.stacks import find_crash_frame, read_dump_from
from stallscope.reports.schema.errors import ErrorDetail
from stallscope.reports.schema.evidence import Evidence
from stallscope.reports.schema.report import CaseIdentity, CaseResult, Location
from stallscope.reports.store.run_directory import RunDirectory
from stallscope.reports.store.writer import ReportWriter

_POLL_SECONDS = 0.05
_MIN_SAMPLED_TEST_SECONDS = 0.2
_GRACE_SECONDS = 5
_DETECTOR_CONFIG = CommandDetectorConfig(snapshot_seconds=60)
# Python code handles a signal at once. Native code that is computing gets time to return.
_INTERRUPT_POLL_COUNTS = {"hang": 40, "over_budget": 200}


def supervise_pytest(pytest: psutil.Process, config: WatcherConfig) -> None:
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(_close_status_pipe)
            if directory := config.core_dump_directory:
                Path(directory).mkdir(0o700)
                stack.callback(shutil.rmtree, directory)
            supervisor = stack.enter_context(contextlib.closing(_Supervisor(pytest, config)))
            supervisor.run()
    except Exception as error:
        # With the status pipe closed, the handler restores pytest-timeout's own timer.
        _send_interrupt(pytest, config)
        sys.exit(f"\nstallscope: tests are no longer watched: {type(error).__name__}: {error}")
    supervisor.terminate_orphans()


class _Supervisor:
    def __init__(self, pytest: psutil.Process, config: WatcherConfig) -> None:
        self._pytest, self._config = pytest, config
        self._directory = RunDirectory(Path(config.run_directory))
        self._process = PytestProcess(pytest, config)
        self._target = CommandTarget(self._process)
        if config.writes_report:
            writer = ReportWriter.create(self._directory, config.command, self._target.environment)
            self._process.recorder = TestResultRecorder(writer)
        self._orphans: list[psutil.Process] = []
        self._must_terminate = False

    def run(self) -> None:
        process = self._process
        while not (process.has_finished or self._must_terminate or has_ended(self._pytest)):
            time.sleep(_POLL_SECONDS)
            process.process_events()
            test = process.running_test
            if test and time.monotonic() - test.start_time > _MIN_SAMPLED_TEST_SECONDS:
                self._monitor_test(test)
        process.process_events()
        if process.running_test and not self._must_terminate:
            self._record_death(process.running_test)
        if process.recorder:
            process.recorder.close(process.was_interrupted or not process.has_finished)
        if self._must_terminate:
            _terminate_processes(process.tree.get_members(fresh=True))

    def close(self) -> None:
        self._target.close()

    def terminate_orphans(self) -> None:
        """An interrupted test may never stop the processes that it started."""
        while not has_ended(self._pytest) and not all(map(has_ended, self._orphans)):
            time.sleep(_POLL_SECONDS)
        _terminate_processes(self._orphans)

    def _monitor_test(self, test: TestStart) -> None:
        process, directory = self._process, self._directory.open_case(test.id)
        process.watched_test = test
        if process.interrupted_test is test or directory.message_path.exists():
            # Its teardown or its rerun may hang too. The first evidence is kept.
            with tempfile.TemporaryDirectory(prefix="stallscope-") as temporary_directory:
                self._run_case(test, Path(temporary_directory), lambda result: None)
        elif self._run_case(test, directory.path, partial(self._save_result, test)):
            # A snapshot is the only evidence of a test that ended without a result.
            if test not in (process.running_test, process.aborted_test) or not directory.has_case:
                directory.delete()
        elif process.interrupted_test is not test and not self._must_terminate:
            directory.delete()

    def _run_case(
        self, test: TestStart, directory: Path, save_result: Callable[[CaseResult], None]
    ) -> bool:
        """Returns whether the test ended before a final diagnosis."""
        confirm_termination = partial(self._interrupt_test, test)
        return self._target.run_case(
            _DETECTOR_CONFIG, directory, test.start_time, save_result, confirm_termination
        ).has_ended

    def _interrupt_test(self, test: TestStart, result: CaseResult) -> bool:
        """Returns whether pytest must be terminated, as the test did not handle the signal."""
        process, message = self._process, format_diagnosis(result)
        self._directory.open_case(test.id).save_message(message)
        descendants = process.tree.get_members(fresh=True)[1:]
        process.interrupted_test = None
        is_sent = _send_interrupt(self._pytest, self._config)
        for _ in range(_INTERRUPT_POLL_COUNTS[result.verdict] if is_sent else 0):
            time.sleep(_POLL_SECONDS)
            process.process_events()
            if process.interrupted_test is test:
                self._orphans += descendants
                return False
            if process.running_test is not test:
                return False
        self._write_junit(test, result)
        if process.recorder:
            notice = f"{test.id} cannot be interrupted, so pytest is terminated.\n{message}"
            report = f"  report: {self._directory.markdown_path}"
            print(f"\nstallscope: {notice}\n{report}", file=sys.stderr, flush=True)
        self._must_terminate = True
        return True

    def _save_result(self, test: TestStart, result: CaseResult) -> None:
        identity = CaseIdentity(id=test.id, scenario=SCENARIO, rerun=test.rerun)
        case = self._directory.open_case(test.id).save_result(identity, result)
        # A finding enters the report with the test's outcome.
        if self._process.recorder and result.verdict == "inconclusive":
            self._process.recorder.record_case(case)

    def _record_death(self, test: TestStart) -> None:
        seconds = time.monotonic() - test.start_time
        result = CaseResult(
            verdict="crash",
            summary="The pytest process died in this test.",
            error=ErrorDetail(kind="exit"),
            seconds=seconds,
        )
        if stacks := read_dump_from(0, self._config.termination_descriptor):
            frame = find_crash_frame(stacks)
            result = CaseResult(
                verdict="inconclusive",
                summary=f"pytest received SIGTERM after {seconds:.0f} s in this test.",
                location=Location(summary=frame, source=frame) if frame else None,
                evidence=Evidence(traceback=stacks),
                seconds=seconds,
            )
        # A snapshot has more evidence, and xdist itself reports the death of a worker.
        has_snapshot = self._directory.open_case(test.id).has_case
        if not has_snapshot and (stacks or self._process.recorder):
            self._save_result(test, result)
        self._write_junit(test, result)

    def _write_junit(self, test: TestStart, result: CaseResult) -> None:
        if self._config.junit:
            from stallscope.harness.pytest_plugin.junit import write_junit

            message = format_diagnosis(result)
            failure = JunitCase(
                test.id,
                result.seconds,
                [("failure", message, message)],
                [(VERDICT_PROPERTY, result.label)],
            )
            earlier_cases = [case for case in self._process.junit_cases if case.id != test.id]
            write_junit(JunitConfig(*self._config.junit), [*earlier_cases, failure])


def _close_status_pipe() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _send_interrupt(pytest: psutil.Process, config: WatcherConfig) -> bool:
    with contextlib.suppress(psutil.Error):
        if config.has_handler:
            pytest.send_signal(INTERRUPT_SIGNAL)
            return True
    return False


def _terminate_processes(processes: list[psutil.Process]) -> None:
    def list_running() -> list[psutil.Process]:
        return [process for process in processes if not has_ended(process)]

    terminate_gracefully(list_running, _GRACE_SECONDS)
    for process in list_running():
        with contextlib.suppress(psutil.Error):
            process.kill()
