"""A pytest process, as its watcher reads it."""

import json
import os
import time
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from stallscope.harness.heartbeat import ProgressCounter
from stallscope.harness.process.tree import ProcessTree, has_ended
from stallscope.harness.pytest_plugin.protocol import (
    INTERRUPT_SIGNAL,
    JunitCase,
    TestOutcome,
    TestStart,
    WatcherConfig,
)
from stallscope.harness.pytest_plugin.recorder import TestResultRecorder
from stallscope.harness.targets.command.processes import MonitoredProcess, ProcessReading
from stallscope.harness.targets.command.samples import ProcessExit
from stallscope.harness.watchdog.collectors.stacks import DUMP_SIGNAL, request_faulthandler_dump


class _TreeWithoutWatcher(ProcessTree):
    """A pytest that is process 1 adopts its own watcher."""

    def get_members(self, fresh: bool = False) -> list[psutil.Process]:
        members, watcher = super().get_members(fresh), psutil.Process()
        if watcher not in members:
            return members
        excluded = {watcher, *watcher.children(recursive=True)}
        return [member for member in members if member not in excluded]


class PytestProcess(MonitoredProcess):
    own_signals = (INTERRUPT_SIGNAL, DUMP_SIGNAL)
    may_await_shutdown = False

    def __init__(self, pytest: psutil.Process, config: WatcherConfig) -> None:
        self.tree = _TreeWithoutWatcher(pytest)
        if config.core_dump_directory:
            self.core_dump_directory = Path(config.core_dump_directory)
        self.idle_pipes = config.idle_pipes
        self.request_stack_dump = partial(
            request_faulthandler_dump, pytest, config.stacks_descriptor
        )
        self.recorder: TestResultRecorder | None = None
        self.junit_cases: list[JunitCase] = []
        self.running_test: TestStart | None = None
        self.watched_test: TestStart | None = None
        """The test whose end `read_state` reports."""
        self.interrupted_test: TestStart | None = None
        """The last one that handled the watcher's signal."""
        self.aborted_test: TestStart | None = None
        """One that ended the session without a result, as on Ctrl-C."""
        self.has_finished = self.was_interrupted = False
        self._deadline: float | None = None
        self._counter = ProgressCounter(config.progress_descriptor)
        self._events_descriptor = config.events_descriptor
        self._events_offset = 0

    def read_state(self, timeout_seconds: float) -> ProcessReading:
        time.sleep(timeout_seconds)
        self.process_events()
        test = self.watched_test
        if not test or self.running_test is not test or has_ended(self.tree.root):
            return ProcessReading(exit_status=ProcessExit())
        progress_count = max(self._counter.call_count - test.initial_progress_count, 0)
        return ProcessReading(progress_count, deadline=self._deadline)

    def process_events(self) -> None:
        for kind, value in self._read_events():
            match kind:
                case "begin":
                    self.running_test = TestStart(*value)
                case "end" | "debugger":
                    self.running_test = self._deadline = None
                case "aborted":
                    self.aborted_test, self.running_test = self.running_test, None
                case "deadline":
                    self._deadline = value
                case "interrupted":
                    self.interrupted_test, self._deadline = self.running_test, None
                case "finish":
                    self.has_finished, self.was_interrupted, self.running_test = True, value, None
                case "junit":
                    self.junit_cases.append(JunitCase(*value))
                case "planned" if self.recorder:
                    self.recorder.set_planned_count(value)
                case "result" if self.recorder:
                    self.recorder.add_outcome(TestOutcome(*value))

    def _read_events(self) -> list[Any]:
        descriptor, offset = self._events_descriptor, self._events_offset
        data = os.pread(descriptor, os.fstat(descriptor).st_size - offset, offset)
        complete_lines = data[: data.rfind(b"\n") + 1]
        self._events_offset += len(complete_lines)
        return [json.loads(line) for line in complete_lines.splitlines()]
