"""Diagnoses a case of our engine. docs/verdicts.md describes the rules."""

from functools import partial

from stallscope.harness.targets.engine import outcomes, scheduler_stalls, stalls
from stallscope.harness.targets.engine.samples import (
    EngineDetectorConfig,
    EngineSample,
    EngineStatus,
    ExternalLaunch,
    RequestStatus,
    get_progress_key,
)
from stallscope.harness.targets.engine.stalls import EngineStallWindow
from stallscope.harness.watchdog import classifier
from stallscope.harness.watchdog.detector import DetectorState, HangDetector
from stallscope.reports.schema.report import Diagnosis


class EngineDetectorState(DetectorState):
    """Each `*_since` is on the clock of `Sample.runnable`."""

    longest_stall_seconds: float = 0
    """While stepping, and ended by progress."""
    has_shared_gpu: bool = False
    gpu_busy_since: float = 0
    gpu_spinning_since: float = 0
    footprint_steady_since: float = 0
    blocked_since: float = 0


class EngineDetector(HangDetector[EngineDetectorConfig, EngineSample, EngineDetectorState]):
    config_type = EngineDetectorConfig
    sample_type = EngineSample
    state_type = EngineDetectorState

    def has_progressed(self, before: EngineSample, after: EngineSample) -> bool:
        return get_progress_key(before.status, before.tiles) != get_progress_key(
            after.status, after.tiles
        )

    def update_state(
        self, window: EngineStallWindow, sample: EngineSample, progressed: bool
    ) -> None:
        state, before, now = self.state, window.last, sample.runnable
        if progressed and before.status and before.status.phase == "step":
            state.longest_stall_seconds = max(state.longest_stall_seconds, window.seconds)
        if progressed or not classifier.is_gpu_busy(sample.gpu):
            state.gpu_busy_since = now
        if progressed or not classifier.is_gpu_spinning(sample.gpu):
            state.gpu_spinning_since = now
        # A compiler starts processes and allocates memory. A spin or a wait does neither.
        footprints = {
            each.process and (each.process.resident_bytes, each.process.processes)
            for each in (before, sample)
        }
        if progressed or len(footprints) > 1 or None in footprints:
            state.footprint_steady_since = now
        if progressed or sample.may_wake or not classifier.is_cpu_idle(window):
            state.blocked_since = now

    def diagnose(self, window: EngineStallWindow) -> Diagnosis | None:
        sample = window.last
        self.state.has_shared_gpu |= bool(sample.gpu and (sample.gpu.processes or 0) > 1)
        status, outcome = sample.status or EngineStatus(), sample.outcome
        if starved := self.get_starved_request(sample):
            return scheduler_stalls.describe_starvation(window, starved)
        if outcome and outcome.leaked_blocks and not outcome.wrong_rows:
            why = "Every request has ended, and KV usage has not returned to zero."
            return scheduler_stalls.describe_leak(window, outcome.leaked_blocks, why)
        if outcome:
            return outcomes.diagnose_outcome(outcome)
        if sample.worker_exit:
            return outcomes.diagnose_exit(sample.worker_exit, sample.status)
        if status.preemptions_without_progress >= self.config.livelock_preemptions:
            return scheduler_stalls.describe_livelock(window, status)
        if window.seconds >= self.config.stall_timeout_seconds and (
            diagnosis := self._diagnose_stall(window, status)
        ):
            return diagnosis
        # The budget never ends a case during a stall, or a hang would be reported as slow work.
        is_advancing = sample is window.first or status.phase != "step"
        if is_advancing and sample.runnable > self.config.budget_seconds:
            return outcomes.diagnose_over_budget(self.config.budget_seconds, status)
        return None

    def get_starved_request(self, sample: EngineSample) -> RequestStatus | None:
        request = sample.status.starved_request if sample.status else None
        is_starved = request and request.overtake_count >= self.config.starvation_overtakes
        return request if is_starved else None

    def _diagnose_stall(self, window: EngineStallWindow, status: EngineStatus) -> Diagnosis | None:
        config, tiles = self.config, window.last.tiles
        if any(sample.process and sample.process.stopped for sample in window.recent):
            return stalls.describe_stop(window) if classifier.is_process_stopped(window) else None
        # A GPU keeps running while the host compiles, but a CPU tile may be loading a library.
        if tiles and tiles.open and (config.on_gpu or status.phase == "step"):
            return stalls.describe_open_tile(window, tiles, config.on_gpu)
        if status.launch:
            return self._diagnose_external_launch(window, status, status.launch)
        if status.phase != "step":
            is_overdue = window.seconds >= config.phase_timeout_seconds[status.phase]
            return stalls.describe_overdue_phase(window, status) if is_overdue else None
        if status.executing:
            if window.seconds < config.unmarked_timeout_seconds:
                return None
            if (
                window.last.runnable - self.state.gpu_busy_since
                > config.unmarked_timeout_seconds / 2
            ):
                return stalls.describe_unmarked_kernel(window)
        before = window.recent[0].status
        if before and status.steps > before.steps:
            return scheduler_stalls.describe_empty_steps(window, status)
        return stalls.describe_stuck_host(window, status)

    def _diagnose_external_launch(
        self, window: EngineStallWindow, status: EngineStatus, launch: ExternalLaunch
    ) -> Diagnosis | None:
        config, state, now = self.config, self.state, window.last.runnable
        describe_hang = partial(stalls.describe_overdue_launch, window, launch, config.on_gpu)
        # Inside its call, a back end may be compiling or tuning.
        is_steady = launch.returned or now - state.footprint_steady_since > launch.suspicion_seconds
        evidence_since = state.gpu_spinning_since if config.on_gpu else state.blocked_since
        if is_steady and now - evidence_since > launch.suspicion_seconds:
            return describe_hang()
        if is_steady or window.seconds >= (config.timeouts.stall_after_seconds or float("inf")):
            return self.check_timeout(
                window, launch.suspicion_seconds, launch.predicted_seconds, describe_hang
            )
        is_overdue = window.seconds >= config.phase_timeout_seconds["compile"]
        return stalls.describe_overdue_phase(window, status) if is_overdue else None
