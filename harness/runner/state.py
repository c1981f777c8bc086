"""The results of a run, shared by its worker threads."""

import threading

from stallscope.harness.runner.listener import RunListener
from stallscope.reports.schema.report import CaseReport
from stallscope.reports.store.writer import ReportWriter


class RunState:
    """Serializes access to the writer and the listener."""

    def __init__(self, writer: ReportWriter, listener: RunListener) -> None:
        self.directory = writer.directory
        self.closed = threading.Event()
        self._writer = writer
        self._listener = listener
        self._lock = threading.Lock()
        self._remaining_count = writer.report.planned - len(writer.report.cases)
        self._snapshot_seconds: dict[str, float] = {}

    @property
    def is_complete(self) -> bool:
        return self._remaining_count <= 0

    def report_activity(self, case_id: str, text: str) -> None:
        # A thread that is sampling must not wait for one that is saving.
        if self._lock.acquire(blocking=False):
            try:
                self._listener.on_activity(case_id, text)
            finally:
                self._lock.release()

    def add_suspicion(self, case: CaseReport) -> None:
        """`case` is provisional. It stays in the report if the run ends before its verdict."""
        with self._lock:
            if self.closed.is_set():
                return
            is_new = self._snapshot_seconds.get(case.id) != case.seconds
            self._snapshot_seconds[case.id] = case.seconds
            self._writer.replace_case(case)
            if is_new:
                self._listener.on_suspicion(case)

    def add_case(self, case: CaseReport) -> None:
        with self._lock:
            if self.closed.is_set():
                return
            if case.id in self._snapshot_seconds:
                self._writer.replace_case(case)
            else:
                self._writer.add_case(case)
            self._remaining_count -= 1
            self._listener.on_case_end(case)

    def add_note(self, text: str) -> None:
        with self._lock:
            if not self.closed.is_set() and (note := self._writer.add_note(text)):
                self._listener.on_note(note)

    def close(self) -> None:
        """Makes every later change of the report a no-op."""
        with self._lock:
            self.closed.set()
