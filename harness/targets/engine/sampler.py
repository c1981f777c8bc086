"""Samples one case of our engine."""

import time

from stallscope.harness.process.procfs import Thread
from stallscope.harness.targets.engine.fork_server import Worker
from stallscope.harness.targets.engine.samples import EngineSample, EngineStatus, get_progress_key
from stallscope.harness.watchdog.clock import RunnableClock
from stallscope.harness.watchdog.deadlock.analyzer import DeadlockAnalyzer
from stallscope.harness.watchdog.samplers.gpu import GpuSampler

_STALLED_INTERVAL = 0.05
# An advancing worker needs fewer samples. On a CPU, each sample also delays its kernels.
_GPU_INTERVAL, _CPU_INTERVAL = 0.1, 0.14


class EngineSampler:
    """Construct it while the worker is idle, immediately before sending the case."""

    def __init__(self, worker: Worker, gpu: GpuSampler | None, runs_our_kernels: bool) -> None:
        self._worker = worker
        self._gpu = gpu
        self._runs_our_kernels = runs_our_kernels
        self._advancing_interval = _GPU_INTERVAL if gpu else _CPU_INTERVAL
        self._deadlock_analyzer = DeadlockAnalyzer(worker.tree)
        self._clock = RunnableClock(_STALLED_INTERVAL)
        self.started_at = self._next_sample_at = time.monotonic()
        self.coverage: list[str] = []
        self._status: EngineStatus | None = None
        self._progress_key: object = None
        self._is_stalled = False
        server = worker.fork_server
        for history in (server.status_ring, server.step_ring, server.request_table, server.log):
            history.clear()

    def read_sample(self, timeout_seconds: float) -> EngineSample:
        """Waits for the next interval, or for the case to end."""
        worker = self._worker
        interval = _STALLED_INTERVAL if self._is_stalled else self._advancing_interval
        self._next_sample_at = max(self._next_sample_at, time.monotonic() - interval / 2) + interval
        message = worker.receive_message(
            min(self._next_sample_at - time.monotonic(), timeout_seconds)
        )
        # The clock is read first, so that a delay here makes the readings newer than their time.
        self._clock.advance(threads := worker.tree.read_threads() if self._is_stalled else [])
        for status_json in worker.fork_server.status_ring.read_messages(1):
            self._status = EngineStatus.model_validate_json(status_json)
        tiles = worker.tiles.read_sample()
        previous_key, self._progress_key = self._progress_key, get_progress_key(self._status, tiles)
        self._is_stalled = previous_key == self._progress_key
        if message:
            self.coverage = message.coverage
        # Scanning for new processes is a quarter of the cost, and our own steps start none.
        in_our_steps = self._runs_our_kernels and self._status and self._status.phase == "step"
        return EngineSample(
            seconds=self._clock.seconds,
            runnable=self._clock.runnable,
            progress=self._status.high_water if self._status else 0,
            process=worker.tree.read_sample(may_have_grown=self._is_stalled or not in_our_steps),
            gpu=self._gpu.read_sample(worker.tree) if self._gpu else None,
            status=self._status,
            tiles=tiles,
            outcome=message.outcome if message else None,
            worker_exit=message.worker_exit if message else None,
            may_wake=self._may_wake(threads),
        )

    def _may_wake(self, threads: list[Thread]) -> bool:
        """A back end may be waiting for a download, or for a build lock of another process."""
        if self._gpu or not (self._status and self._status.launch):
            return False
        is_asleep = bool(threads) and all(thread.state != "R" for thread in threads)
        return is_asleep and not self._deadlock_analyzer.check_deadlock().fingerprint
