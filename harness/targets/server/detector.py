"""Decides from a server's samples when its work has ended or stalled."""

from functools import partial
from typing import Literal

from stallscope.harness.targets.server import outcomes, progress, stalls
from stallscope.harness.targets.server.detector_state import (
    ServerDetectorState,
    ServerStallWindow,
)
from stallscope.harness.targets.server.hang_rules import FRESH_SECONDS, PREDICTION_MARGIN, HangRules
from stallscope.harness.targets.server.samples import (
    RULES_VERSION,
    ServerDetectorConfig,
    ServerSample,
)
from stallscope.harness.watchdog.detector import HangDetector
from stallscope.harness.watchdog.samplers.probe import findings
from stallscope.reports.schema.report import Diagnosis

ServerStatus = Literal["idle", "busy", "stalled", "suspended", "unreachable", "unknown"]

_COMPILE_SECONDS = 100.0
"""The prediction for a stall during which the server compiles."""
_PROBED_SUSPICION_SECONDS = 5.0
_REFUSING_SECONDS = 1.0


class ServerDetector(HangDetector[ServerDetectorConfig, ServerSample, ServerDetectorState]):
    """With `is_passive`, samples may be fed after a diagnosis, and `status` shows the recovery."""

    config_type = ServerDetectorConfig
    sample_type = ServerSample
    state_type = ServerDetectorState

    @property
    def status(self) -> ServerStatus:
        """Of the latest sample. `stalled` means a hang or a suspicion."""
        if not (window := self.window):
            return "unknown"
        sample = window.last
        if sample.is_refusing_connections:
            return "unreachable"
        if progress.is_suspended(sample):
            return "suspended"
        if self.state.is_suspected or self.state.has_hang:
            return "stalled"
        if not self._is_idle(sample):
            return "busy"
        return "idle" if sample.load else "unknown"

    def has_progressed(self, before: ServerSample, after: ServerSample) -> bool:
        """An idle server counts as progressing, and one with a starved request does not."""
        if self._has_partial_stall(after) and not after.is_refusing_connections:
            return False
        return not self._is_stalled(before, after)

    def update_state(
        self, window: ServerStallWindow, sample: ServerSample, progressed: bool
    ) -> None:
        before, state = window.last, self.state
        has_advanced = progress.has_advanced(before, sample)
        is_stalled = self._is_stalled(before, sample)
        # The workload's last step can end in the sample that shows the server idle.
        is_last_step = has_advanced and sample.workload_result and not self.config.is_passive
        is_step_end = not is_stalled and (is_last_step or not self._is_idle(sample))
        if is_step_end and not progress.explain_pause(before):
            step_seconds = sample.runnable - state.stalled.start_seconds
            state.longest_step_seconds = max(state.longest_step_seconds, step_seconds)
        state.has_hang &= not progressed
        state.update_timers(window, sample, is_stalled)

        if before.metrics and sample.metrics and sample.scrape_count > before.scrape_count:
            state.count_restarts(before.metrics, sample.metrics)
        has_started_request = progress.has_started_request(before, sample)
        if progress.has_finished_work(before, sample) or has_started_request:
            state.peak_kv_usage, state.restart_count = 0.0, 0
        state.step_count += has_advanced and self._is_alone(sample)
        state.has_scheduled_work |= has_advanced or bool(sample.load and sample.load.running_count)
        if has_started_request or (self._is_idle(sample) and not has_advanced):
            state.has_scheduled_work = False

    def diagnose(self, window: ServerStallWindow) -> Diagnosis | None:
        sample, config, state = window.last, self.config, self.state
        state.first_sample = state.first_sample or sample
        if sample.workload and sample.workload_result:
            if config.can_exceed_context and outcomes.is_length_error(
                sample.workload_result.message
            ):
                return outcomes.diagnose_shared_context(sample.workload_result.message)
            return outcomes.diagnose_result(
                sample.workload_result, sample.workload, config.is_limit_known
            )
        if config.is_passive and sample.is_refusing_connections:
            is_gone = state.refusing.seconds >= _REFUSING_SECONDS and state.was_busy_when_reachable
            return outcomes.diagnose_lost_server() if is_gone else None
        state.was_busy_when_reachable = bool(sample.load and sample.load.running_count)
        rules = HangRules(config, state, window)
        diagnosis = (
            rules.find_hang()
            or self._check_suspicion(window, state.first_sample, rules.has_new_child())
            or self._check_budget(window)
        )
        state.has_hang |= bool(diagnosis and diagnosis.verdict == "hang")
        return diagnosis

    def _is_idle(self, sample: ServerSample) -> bool:
        return not progress.has_pending_work(sample, self.config.is_passive)

    def _is_stalled(self, before: ServerSample, after: ServerSample) -> bool:
        if progress.has_advanced(before, after) or progress.has_started_request(before, after):
            return False
        # The time of a pause is not charged to the work that follows it.
        if progress.explain_pause(before) and not progress.explain_pause(after):
            return False
        is_unavailable = after.is_refusing_connections or progress.is_suspended(after)
        return not (self._is_idle(after) or (self.config.is_passive and is_unavailable))

    def _has_partial_stall(self, sample: ServerSample) -> bool:
        """Whether the probe shows a request or a replica that is stalled while others advance."""
        if not (probe := sample.probe) or self._is_idle(sample):
            return False
        return bool(
            findings.find_starved_request(probe)
            or findings.find_scheduler_stall(probe)
            or (
                len(probe.schedulers) > 1
                and not progress.explain_pause(sample)
                and max(each.stalled_seconds for each in probe.schedulers) >= FRESH_SECONDS
            )
        )

    def _check_suspicion(
        self, window: ServerStallWindow, first_sample: ServerSample, has_new_child: bool
    ) -> Diagnosis | None:
        sample, config = window.last, self.config
        if starved := sample.probe and findings.find_starved_request(sample.probe):
            hang = partial(stalls.diagnose_starvation, window, starved)
            diagnosis = self.check_timeout(window, 0, 0, hang)
            if diagnosis and diagnosis.provisional:
                diagnosis.summary = (
                    "A request waits while later ones are served; it may be starved."
                )
            return diagnosis

        is_observable = self._is_progress_observable(sample)
        predicted_seconds = (self._predict_step if is_observable else self._predict_prompt)(sample)
        min_seconds = config.suspicion_seconds
        stream_stall = findings.find_stream_stall(sample.probe) if sample.probe else None
        if stream_stall and stream_stall.max_expected_seconds is not None:
            predicted_seconds = stream_stall.max_expected_seconds
            min_seconds = min(min_seconds, _PROBED_SUSPICION_SECONDS)
        if has_new_child or (sample.probe and progress.explain_pause(sample)):
            predicted_seconds = max(predicted_seconds, _COMPILE_SECONDS)
        if progress.is_suspended(sample):
            predicted_seconds, min_seconds = 0, min(min_seconds, _PROBED_SUSPICION_SECONDS)

        suspicion_seconds = max(min_seconds, PREDICTION_MARGIN * predicted_seconds)
        hang = partial(stalls.diagnose_timeout, window, first_sample, is_observable)
        diagnosis = self.check_timeout(window, suspicion_seconds, predicted_seconds, hang)
        if diagnosis and diagnosis.provisional and (pause := progress.explain_pause(sample)):
            diagnosis.summary = f"{pause} {diagnosis.summary}"
        if not diagnosis or diagnosis.provisional:
            return diagnosis
        if progress.is_suspended(sample):
            return outcomes.diagnose_suspension(window.seconds)
        is_shared = sample.metrics is not None and not self._has_only_own_requests(sample)
        if not is_observable and (is_shared or config.rules_version < RULES_VERSION):
            return outcomes.diagnose_unobservable(window.seconds)
        return diagnosis

    def _check_budget(self, window: ServerStallWindow) -> Diagnosis | None:
        sample, config = window.last, self.config
        if config.budget_seconds is None or sample.runnable <= config.budget_seconds:
            return None
        # During a stall the budget is extended, so that a hang is not reported as slow work.
        is_advancing = sample is window.first and sample is not self.state.first_sample
        is_extension_over = sample.runnable > config.budget_seconds + config.suspicion_seconds
        if not (is_advancing or is_extension_over or config.signal == "none"):
            return None
        has_begun = sample.workload and sample.workload.begun
        is_queued = sample.load is not None and not self._is_alone(sample) and not has_begun
        return outcomes.diagnose_budget_end(sample, config.budget_seconds, is_advancing, is_queued)

    def _has_only_own_requests(self, sample: ServerSample) -> bool:
        if not (load := sample.load) or (sample.metrics and sample.metrics.replica_count > 1):
            return False
        return load.running_count + load.waiting_count <= max(sample.own_request_count, 1)

    def _is_alone(self, sample: ServerSample) -> bool:
        # llama.cpp's metrics can predate another client's batch, so only our stream is proof.
        if self.config.signal == "stream" and not (sample.workload and sample.workload.begun):
            return False
        return self._has_only_own_requests(sample)

    def _is_progress_observable(self, sample: ServerSample) -> bool:
        if sample.probe and sample.probe.schedulers:
            return True
        if not (metrics := sample.metrics):
            return False
        if self.config.signal == "stream":
            return metrics.finished_work is not None or self._is_alone(sample)
        state = self.state
        has_only_scrape_failed = (
            state.no_health_response.seconds < FRESH_SECONDS <= state.no_scrape.seconds
        )
        return self.config.signal != "none" and not has_only_scrape_failed

    def _predict_prompt(self, sample: ServerSample) -> float:
        """Returns the seconds of a step that computes whole prompts: ours, or another client's."""
        seconds = self.config.prefill_seconds * max(sample.own_request_count, 1)
        if sample.load is not None and not self._is_alone(sample):
            seconds = max(seconds, self.config.max_prefill_seconds)
        return max(seconds, self.state.longest_step_seconds)

    def _predict_step(self, sample: ServerSample) -> float:
        step_count = self.state.step_count
        if step_count < 2 or not self._is_alone(sample):
            return self._predict_prompt(sample)
        # A step's attention grows with its position: at most as the odd numbers do.
        seconds = self.state.longest_step_seconds * (2 * step_count + 1) / (2 * step_count - 1)
        # KV usage is constant once a sliding window is full, and from there the cost is linear.
        has_begun = sample.workload and sample.workload.begun
        is_gauge_only = self.config.signal == "gauge" and sample.load is sample.metrics
        return max(seconds, self.config.linear_seconds * (is_gauge_only and not has_begun))
