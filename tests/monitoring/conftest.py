import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from support.cli import wait_until

from stallscope.harness.monitoring.api import monitor
from stallscope.harness.monitoring.status import MonitorListener


class RunningMonitor(MonitorListener):
    def __init__(self):
        self.events, self.future = [], None

    def on_event(self, message):
        self.events.append(message)

    def wait_for_event(self, text, count=1):
        def has_event():
            assert not self.future.done(), (self.future.exception(), self.events)
            return sum(text in event for event in self.events) >= count

        try:
            wait_until(has_event, 40)
        except AssertionError as error:
            raise AssertionError(f"no event with {text!r} in {self.events}") from error

    def get(self, path):
        root = self.events[0].split()[1].removesuffix("/healthz")
        return httpx.get(root + path, trust_env=False)


@pytest.fixture
def start_monitor(tmp_path):
    """Runs `monitor` on a thread. `future` has its result after the block."""

    @contextmanager
    def start(url, **options):
        running, cancellation = RunningMonitor(), threading.Event()
        options = {"out": tmp_path / "run", "listen": "0"} | options
        with ThreadPoolExecutor(1) as pool:
            running.future = pool.submit(
                monitor, url, listener=running, cancellation=cancellation, **options
            )
            try:
                yield running
            finally:
                cancellation.set()

    return start
