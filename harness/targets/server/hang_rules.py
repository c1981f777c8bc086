"""The rules that give a `hang` from positive evidence. docs/servers.md lists them."""

from dataclasses import dataclass

from stallscope.harness.targets.server import stalls
from stallscope.harness.targets.server.detector_state import ServerDetectorState, ServerStallWindow
from stallscope.harness.targets.server.samples import RULES_VERSION, ServerDetectorConfig
from stallscope.harness.watchdog import classifier
from stallscope.harness.watchdog.samplers.probe import findings
from stallscope.reports.schema.report import Diagnosis

PREDICTION_MARGIN = 4
FRESH_SECONDS = 5.0
"""The age up to which a scrape or a health check describes the present."""
_STOPPED_SECONDS = 2.0
_UNHEALTHY_SECONDS = 3.0
_UNRESPONSIVE_SECONDS = 6.0
_BLOCKING_HEALTH_GAP_SECONDS = 1.8
_LIVELOCK_RESTART_COUNT = 3
_MIN_ITERATION_COUNT = 5
_ITERATING_SECONDS = 1.0
_IDLE_GPU_SECONDS = 2.0
_EMPTY_BATCH_SECONDS = 10.0
_EMPTY_BATCH_ON_ARRIVAL_SECONDS = 6.0
_PROBED_SPIN_SECONDS = 0.8
_SPIN_SECONDS = 1.5
_OCCUPIED_SM_PERCENT = 50
_PROBED_IDLE_SECONDS = 3.0
_RUNNING_IDLE_SECONDS = 2.0
_IDLE_SECONDS = 10.0
_SHORT_TIMEOUT_SECONDS = 1.0


@dataclass(frozen=True)
class HangRules:
    config: ServerDetectorConfig
    state: ServerDetectorState
    window: ServerStallWindow

    def find_hang(self) -> Diagnosis | None:
        if (process := self.window.last.process) and process.stopped:
            return self._check_stopped_process(process.stopped, process.processes)
        return (
            self._check_probed_scheduler()
            or self._check_health_status()
            or self._check_livelock()
            or self._check_gpu_spin()
            or self._check_empty_batch()
            or self._check_unresponsive_server()
            or self._check_idle_processes()
        )

    @property
    def _has_short_timeout(self) -> bool:
        return self.config.timeouts.is_short and self.config.rules_version >= RULES_VERSION

    def _check_stopped_process(self, pids: list[int], process_count: int) -> Diagnosis | None:
        # One stopped process among several may not be the one that does the work.
        step_seconds = self.state.longest_step_seconds * (len(pids) < process_count)
        min_seconds = max(_STOPPED_SECONDS, PREDICTION_MARGIN * step_seconds)
        if min(self.state.stopped.seconds, self.state.stalled.seconds) < min_seconds:
            return None
        return stalls.diagnose_stopped_process(self.window, pids)

    def _check_probed_scheduler(self) -> Diagnosis | None:
        sample = self.window.last
        # A request that an earlier case has just disconnected may still be queued.
        is_settled = self.config.is_passive or sample.seconds >= findings.REFUSAL_SECONDS
        if not (sample.probe and is_settled):
            return None
        stall = proven_stall = findings.find_scheduler_stall(sample.probe)
        if self._has_short_timeout:
            stall = findings.find_scheduler_stall(sample.probe, _SHORT_TIMEOUT_SECONDS)
        if not stall:
            return None
        hang = stalls.diagnose_scheduler_stall(self.window, stall)
        hang.by_timeout = not proven_stall
        return hang

    def _check_health_status(self) -> Diagnosis | None:
        if min(self.state.unhealthy.seconds, self.state.stalled.seconds) < _UNHEALTHY_SECONDS:
            return None
        return stalls.diagnose_dead_engine(self.window)

    def _check_livelock(self) -> Diagnosis | None:
        if self.state.restart_count < _LIVELOCK_RESTART_COUNT:
            return None
        return stalls.diagnose_livelock(self.window, self.state.restart_count)

    def _check_gpu_spin(self) -> Diagnosis | None:
        sample, seconds = self.window.last, self.state.gpu_spinning.seconds
        if not (seconds and (gpu := sample.gpu)):
            return None
        stall = findings.find_stream_stall(sample.probe) if sample.probe else None
        # A collective also spins, while a peer's host thread does slow work such as a compile.
        has_idle_peer = any(
            not classifier.is_gpu_busy(gpu.model_copy(update={"utilisation": utilisation}))
            for utilisation in gpu.utilisation_by_index.values()
        )
        if has_idle_peer and not (stall and stall.operation.is_enqueued):
            return None
        # A healthy kernel can occupy the multiprocessors with data that stays in the cache.
        is_ambiguous = gpu.sm_percent is None or gpu.sm_percent > _OCCUPIED_SM_PERCENT
        if stall and is_ambiguous:
            expected_seconds = stall.max_expected_seconds or 0
            if stall.rank.stalled_seconds < expected_seconds:
                return None
        if seconds < (_PROBED_SPIN_SECONDS if stall else _SPIN_SECONDS):
            return None
        return stalls.diagnose_kernel_spin(self.window, seconds)

    def _check_empty_batch(self) -> Diagnosis | None:
        """From metrics: no request runs, no block is held, and a request is not admitted."""
        sample, state, config = self.window.last, self.state, self.config
        metrics, seconds = sample.metrics, state.empty_batch.seconds
        if not metrics or state.no_scrape.seconds >= FRESH_SECONDS or sample.load is not metrics:
            return None
        is_iterating = state.iteration_count >= _MIN_ITERATION_COUNT
        # A scheduler that iterates is not starved of CPU, so the wall clock applies.
        is_proven = (
            is_iterating and sample.seconds - state.empty_batch_start_seconds >= _ITERATING_SECONDS
        )
        step_seconds = max(config.prefill_seconds, state.longest_step_seconds)
        past_step_seconds = max(_EMPTY_BATCH_SECONDS, PREDICTION_MARGIN * step_seconds)
        if metrics.waiting_count:
            is_hang = is_proven or self._is_queue_abandoned(past_step_seconds)
        elif not (config.has_stale_gauges and is_iterating) or metrics.has_hidden_queues:
            is_hang = False
        elif metrics.update_time is None:
            is_hang = bool(sample.own_request_count) and seconds >= past_step_seconds
        else:
            # Another client's request may wait for its grammar to compile; ours has none.
            min_seconds = _ITERATING_SECONDS if sample.own_request_count else past_step_seconds
            is_hang = is_proven and state.scheduler_silent.seconds >= min_seconds
        is_likely = metrics.waiting_count and not state.has_scheduled_work
        by_timeout = not is_hang and self._has_short_timeout and seconds >= _SHORT_TIMEOUT_SECONDS
        if not (is_hang or (is_likely and by_timeout)):
            return None
        hang = stalls.diagnose_empty_batch(self.window, state.iteration_count)
        hang.by_timeout = by_timeout
        return hang

    def _is_queue_abandoned(self, past_step_seconds: float) -> bool:
        """After a batch, the same gauges can be stale for the length of the next step."""
        sample, state = self.window.last, self.state
        seconds = state.empty_batch.seconds
        if sample.engine_state == "blocked" or classifier.is_gpu_busy(sample.gpu):
            return False
        is_host_busy = classifier.classify_host(self.window) == "host_spin"
        if min(seconds, state.gpu_idle.seconds) >= _IDLE_GPU_SECONDS and not is_host_busy:
            return not self.has_new_child()
        if state.has_scheduled_work:
            is_current = self.config.rules_version >= RULES_VERSION
            return is_current and not is_host_busy and seconds >= past_step_seconds
        is_passive = self.config.is_passive
        return seconds >= (_EMPTY_BATCH_ON_ARRIVAL_SECONDS if is_passive else _EMPTY_BATCH_SECONDS)

    def _check_unresponsive_server(self) -> Diagnosis | None:
        sample, state, config = self.window.last, self.state, self.config
        if not config.has_nonblocking_health:
            return None
        min_seconds = _UNRESPONSIVE_SECONDS
        if not (sample.workload and sample.workload.begun):
            min_seconds = config.suspicion_seconds
        if config.rules_version >= RULES_VERSION and (
            state.longest_health_gap_seconds > _BLOCKING_HEALTH_GAP_SECONDS
            or classifier.classify_stall(self.window) in ("host_spin", "kernel_spin")
            or classifier.is_gpu_activity_hidden(sample.gpu)
        ):
            return None
        seconds = min(state.no_health_response.seconds, state.stalled.seconds)
        if seconds < min_seconds or state.stalled.seconds <= state.longest_step_seconds:
            return None
        return stalls.diagnose_unresponsive_server(self.window, state.no_health_response.seconds)

    def _check_idle_processes(self) -> Diagnosis | None:
        sample, state = self.window.last, self.state
        if not sample.is_self_contained or self.has_new_child():
            return None
        # An engine that answers a query is not blocked, so its gauges are stale.
        if sample.engine_state == "iterating":
            return None
        seconds = state.cpu_idle.seconds
        stall = findings.find_stream_stall(sample.probe) if sample.probe else None
        # The peers of a rank that is blocked on the host keep their GPUs busy in a collective.
        is_behind_on_host = (
            stall and not stall.operation.is_enqueued and stalls.find_lagging_ranks(sample)
        )
        if self.config.uses_gpu and not (is_behind_on_host and state.gpu_spinning.seconds):
            seconds = min(seconds, state.gpu_idle.seconds)
        step_seconds = max(self.config.prefill_seconds, state.longest_step_seconds)
        min_seconds = max(_IDLE_SECONDS, PREDICTION_MARGIN * step_seconds)
        is_running = sample.is_poll_overdue or (sample.load and sample.load.running_count)
        if self.config.is_passive and is_running:
            min_seconds = _RUNNING_IDLE_SECONDS
        if seconds < (_PROBED_IDLE_SECONDS if stall else min_seconds):
            return None
        # A queue with an empty batch is left to the admission rules.
        if (load := sample.load) and load.waiting_count and not load.running_count:
            return None
        return stalls.diagnose_idle_processes(self.window, seconds)

    def has_new_child(self) -> bool:
        """A process that started during the stall is probably a compiler."""
        before, after = self.window.first.process, self.window.last.process
        return bool(before and after and after.processes > before.processes)
