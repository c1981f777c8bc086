"""Takes the samples of a watched program."""

import time
from typing import TYPE_CHECKING

from stallscope.harness.process.tree import ProcessTree
from stallscope.harness.targets.command.processes import MonitoredProcess
from stallscope.harness.targets.command.samples import CommandSample
from stallscope.harness.watchdog.clock import RunnableClock
from stallscope.harness.watchdog.deadlock.analyzer import DeadlockAnalyzer, DeadlockCheck
from stallscope.harness.watchdog.samplers.gpu import GpuSampler

if TYPE_CHECKING:
    from stallscope.harness.targets.command.engine_probe import EngineProbe

INTERVAL = 0.2
_SEARCH_INTERVAL_SECONDS = 1.0


class OptionalSamplers:
    """The GPU sampler and the probe reader. Each starts only once the tree needs it."""

    def __init__(self, tree: ProcessTree) -> None:
        self.gpu: GpuSampler | None = None
        self.probe: EngineProbe | None = None
        self._tree = tree
        self._next_search_time = 0.0
        # No engine is ready earlier, and a short command is spared the import.
        self._probe_start_time = time.monotonic() + 5

    def start_needed(self, is_urgent: bool) -> None:
        now = time.monotonic()
        if not self.gpu and (is_urgent or now >= self._next_search_time):
            self._next_search_time = now + _SEARCH_INTERVAL_SECONDS
            self.gpu = GpuSampler() if self._tree.find_gpu_users() else None
        if not self.probe and now >= self._probe_start_time:
            from stallscope.harness.targets.command.engine_probe import EngineProbe

            self.probe = EngineProbe(self._tree)

    def close(self) -> None:
        for sampler in (self.gpu, self.probe):
            if sampler:
                sampler.close()


class CommandSampler:
    def __init__(
        self, process: MonitoredProcess, samplers: OptionalSamplers, start_time: float
    ) -> None:
        """`start_time` is on the monotonic clock."""
        self._process, self._samplers, self._start_time = process, samplers, start_time
        self._analyzer = DeadlockAnalyzer(
            process.tree, process.own_signals, process.idle_pipes, process.may_await_shutdown
        )
        self._clock = RunnableClock(INTERVAL)
        self._clock_offset = time.monotonic() - start_time
        self._progress_count = 0
        self._last_progress_time: float | None = None
        self._max_progress_interval = 0.0

    def read_sample(self, timeout_seconds: float) -> CommandSample:
        process, clock, samplers = self._process, self._clock, self._samplers
        has_exited = process.read_state(timeout_seconds).exit_status
        threads = [] if has_exited else process.tree.read_threads()
        # The clock is read first, so that a delay here makes the readings newer, never older.
        clock.advance(threads)
        reading, check = process.read_state(0), DeadlockCheck()
        if reading.progress_count != self._progress_count:
            self._record_progress(reading.progress_count)
        elif not reading.exit_status:
            check = self._analyzer.check_deadlock()
        if not reading.exit_status:
            samplers.start_needed(is_urgent=bool(check.fingerprint))
        sample = CommandSample(
            seconds=self._clock_offset + clock.seconds,
            runnable=clock.runnable,
            progress=reading.progress_count,
            process=process.tree.read_sample(),
            gpu=samplers.gpu.read_sample(process.tree) if samplers.gpu else None,
            output_bytes=reading.output_bytes,
            io_bytes=sum(process.read_io_bytes()),
            max_progress_interval=self._max_progress_interval,
            is_paused=reading.is_output_blocked or any(thread.state == "t" for thread in threads),
            uses_gpu=bool(samplers.gpu) or check.has_cuda_threads,
            wait_fingerprint=check.fingerprint,
            no_proof_reason=check.no_proof_reason,
            deadline=None if reading.deadline is None else reading.deadline - self._start_time,
            is_terminating=reading.is_terminating,
            exit_status=reading.exit_status,
        )
        if samplers.probe:
            samplers.probe.add_readings(sample)
        return sample

    def _record_progress(self, progress_count: int) -> None:
        now = self._clock.runnable
        if self._last_progress_time is not None:
            interval = now - self._last_progress_time
            self._max_progress_interval = max(self._max_progress_interval, interval)
        self._progress_count, self._last_progress_time = progress_count, now
