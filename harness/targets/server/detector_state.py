"""What the server detector accumulates from the samples: how long each condition has held."""

from dataclasses import dataclass

from stallscope.harness.targets.server import progress
from stallscope.harness.targets.server.samples import ServerMetrics, ServerSample
from stallscope.harness.watchdog import classifier
from stallscope.harness.watchdog.detector import DetectorState
from stallscope.harness.watchdog.samplers.probe import findings
from stallscope.harness.watchdog.samples import GpuSample
from stallscope.harness.watchdog.stall_window import StallWindow

ServerStallWindow = StallWindow[ServerSample]
_IDLE_GPU_PERCENT = 1
_IDLE_RANK_CPU_SHARE = 0.1


@dataclass(slots=True)
class ConditionTimer:
    """How long a condition has held, on the clock of `Sample.runnable`."""

    start_seconds: float = 0
    seconds: float = 0

    def update(self, holds: bool, now: float) -> None:
        self.start_seconds = self.start_seconds if holds else now
        self.seconds = now - self.start_seconds


class ServerDetectorState(DetectorState):
    first_sample: ServerSample | None = None
    longest_step_seconds: float = 0
    """The longest interval that ended in progress."""
    step_count: int = 0
    """Steps that were observed with no other client's request on the server."""
    has_scheduled_work: bool = False
    """Since our latest request was sent, or since the server was last idle."""
    iteration_count: int = 0
    """Readings that showed a scheduler iteration while `empty_batch` has held."""
    peak_kv_usage: float = 0
    restart_count: int = 0
    """Collapses of KV usage under a single request, with no token finished between them."""
    peak_preemption_count: float | None = None
    longest_health_gap_seconds: float = 0
    has_hang: bool = False
    """A hang was diagnosed, and there has been no progress since."""
    was_busy_when_reachable: bool = False

    stalled: ConditionTimer = ConditionTimer()
    """Work is pending and no request advances. The next five timers imply it."""
    empty_batch: ConditionTimer = ConditionTimer()
    empty_batch_start_seconds: float = 0
    """On the wall clock."""
    gpu_spinning: ConditionTimer = ConditionTimer()
    gpu_idle: ConditionTimer = ConditionTimer()
    cpu_idle: ConditionTimer = ConditionTimer()
    scheduler_silent: ConditionTimer = ConditionTimer()
    stopped: ConditionTimer = ConditionTimer()
    unhealthy: ConditionTimer = ConditionTimer()
    refusing: ConditionTimer = ConditionTimer()
    no_health_response: ConditionTimer = ConditionTimer()
    no_scrape: ConditionTimer = ConditionTimer()

    def update_timers(
        self, window: ServerStallWindow, after: ServerSample, is_stalled: bool
    ) -> None:
        before, now, metrics = window.last, after.runnable, after.metrics
        has_health_response = after.health_response_count != before.health_response_count
        if has_health_response and before.is_poll_overdue:
            gap_seconds = self.no_health_response.seconds
            self.longest_health_gap_seconds = max(self.longest_health_gap_seconds, gap_seconds)
        self.no_health_response.update(not has_health_response, now)
        self.no_scrape.update(after.scrape_count == before.scrape_count, now)
        self.stopped.update(bool(after.process and after.process.stopped), now)
        self.unhealthy.update(after.health_status in (500, 503), now)
        self.refusing.update(after.is_refusing_connections, now)

        self.stalled.update(is_stalled, now)
        is_unexplained = is_stalled and not progress.explain_pause(after)
        self.gpu_spinning.update(is_unexplained and _is_spinning(after.gpu), now)
        self.gpu_idle.update(is_unexplained and _is_gpu_idle(after.gpu), now)
        self.cpu_idle.update(is_unexplained and _is_cpu_idle(window, after), now)
        is_silent = bool(metrics and metrics.is_scheduler_silent)
        self.scheduler_silent.update(is_unexplained and is_silent, now)

        is_empty = bool(metrics and not metrics.running_count and metrics.kv_usage == 0)
        self.empty_batch.update(is_unexplained and is_empty, now)
        if is_unexplained and is_empty:
            self.iteration_count += _has_iterated(before, after)
        else:
            self.iteration_count, self.empty_batch_start_seconds = 0, after.seconds

    def count_restarts(self, before: ServerMetrics, after: ServerMetrics) -> None:
        earlier_usage, usage = before.kv_usage or 0, after.kv_usage or 0
        if usage > self.peak_kv_usage or after.request_count != 1:
            self.peak_kv_usage, self.restart_count = usage, 0
            self.peak_preemption_count = after.preemption_count
        elif usage < self.peak_kv_usage / 2 <= earlier_usage:
            # Without a preemption, a client has cancelled its request and sent it again.
            was_preempted = after.preemption_count != self.peak_preemption_count
            self.restart_count += was_preempted or after.preemption_count is None
            self.peak_preemption_count = after.preemption_count


def _is_spinning(gpu: GpuSample | None) -> bool:
    """Without GPM, NVML's memory utilisation stands in for memory and tensor activity."""
    has_spin_activity = classifier.is_gpu_spinning(gpu)
    if gpu and has_spin_activity is None:
        return gpu.memory_utilisation == 0
    return bool(has_spin_activity)


def _is_gpu_idle(gpu: GpuSample | None) -> bool:
    return bool(gpu and gpu.utilisation is not None and gpu.utilisation < _IDLE_GPU_PERCENT)


def _is_cpu_idle(window: ServerStallWindow, sample: ServerSample) -> bool:
    """Of the ranks that the others wait for, if a step is pending; otherwise of the tree."""
    if not (sample.probe and findings.find_stream_stall(sample.probe, 0)):
        return classifier.is_cpu_idle(window)
    earlier = next((each for each in window.recent if each.rank_cpu_seconds), sample)
    max_cpu_seconds = _IDLE_RANK_CPU_SHARE * (sample.runnable - earlier.runnable)
    return all(
        rank.pid in sample.rank_cpu_seconds.keys() & earlier.rank_cpu_seconds.keys()
        and sample.rank_cpu_seconds[rank.pid] - earlier.rank_cpu_seconds[rank.pid] < max_cpu_seconds
        for rank in findings.find_lagging_ranks(sample.probe) or sample.probe.ranks
    )


def _has_iterated(before: ServerSample, after: ServerSample) -> bool:
    if after.engine_response_count > before.engine_response_count:
        return True
    if not (before.metrics and after.metrics and after.metrics.waiting_count):
        return False
    return any(
        (getattr(after.metrics, name) or 0) > (getattr(before.metrics, name) or 0)
        for name in ("admission_attempts", "update_time")
    )
