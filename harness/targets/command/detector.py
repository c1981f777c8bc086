"""Diagnoses an uninstrumented program. docs/watch.md describes the rules.

Except at its exit, a diagnosis is made only from a sample taken after the evidence. A program that
advances while the evidence is collected is therefore not terminated.
"""

import math

from stallscope.harness.targets.command import diagnoses
from stallscope.harness.targets.command.diagnoses import CommandStallWindow
from stallscope.harness.targets.command.samples import CommandDetectorConfig, CommandSample
from stallscope.harness.watchdog.detector import DetectorState, EvidenceRequest, HangDetector
from stallscope.reports.schema.report import Diagnosis

_MIN_TEST_STALL_SECONDS = 0.5
_MIN_SHUTDOWN_STALL_SECONDS = 2
_MAX_STARTUP_SECONDS = 120
_BULK_BYTES_PER_SECOND = 10**6
_MAX_IO_CREDIT_SECONDS = 10
# Output is counted again by each pipe that it crosses, so bulk I/O must far exceed it.
_MIN_IO_TO_OUTPUT_RATIO = 10


class CommandDetectorState(DetectorState):
    # pydantic's own takes a fifth of the detector's time, though it validates nothing here.
    __setattr__ = object.__setattr__

    next_snapshot_seconds: float = 0
    has_snapshot: bool = False
    """Since the last progress."""
    has_blocked_snapshot: bool = False
    last_run_time: float = 0
    """The latest `seconds` at which some thread may have run."""
    blocked_since: float = math.inf
    stall_seconds: float = 0
    """The stall timer: the part of the window in which progress was due."""
    max_stall_seconds: float = 0
    """The highest value of the timer that ended in progress."""
    io_credit_seconds: float = 0
    """For how much longer recent bulk I/O pauses the timer."""
    suspended_seconds: float = 0
    stall_at_termination: float | None = None
    """The timer's value, if the program was stalled when a termination signal arrived."""


class CommandDetector(HangDetector[CommandDetectorConfig, CommandSample, CommandDetectorState]):
    config_type = CommandDetectorConfig
    sample_type = CommandSample
    state_type = CommandDetectorState

    @property
    def is_stalled(self) -> bool:
        """Whether the present pause is unusual for this program, though it may be no hang."""
        state = self.state
        if state.io_credit_seconds:
            return False
        threshold = max(_MIN_SHUTDOWN_STALL_SECONDS, 2 * state.max_stall_seconds)
        return state.stall_seconds >= threshold or state.has_snapshot

    def has_progressed(self, before: CommandSample, after: CommandSample) -> bool:
        if after.engine_progress > before.engine_progress:
            return True
        if after.progress or self.config.has_pattern:
            return after.progress != before.progress
        return after.output_bytes != before.output_bytes

    def update_state(
        self, window: CommandStallWindow, sample: CommandSample, progressed: bool
    ) -> None:
        state, before = self.state, window.last
        if sample.is_terminating and not before.is_terminating and self.is_stalled:
            state.stall_at_termination = state.stall_seconds
        elif not sample.is_terminating:
            state.stall_at_termination = None
        if not sample.wait_fingerprint or sample.wait_fingerprint != before.wait_fingerprint:
            state.last_run_time, state.blocked_since = before.seconds, sample.seconds
        state.blocked_since = min(state.blocked_since, sample.seconds)
        if _may_gpu_wake_thread(before) or _may_gpu_wake_thread(sample):
            state.blocked_since = sample.seconds
        if _is_suspended(sample):
            state.suspended_seconds += sample.seconds - before.seconds
        if progressed:
            state.max_stall_seconds = max(state.max_stall_seconds, state.stall_seconds)
            state.stall_seconds = state.io_credit_seconds = 0
            state.has_snapshot = False
        else:
            self._advance_stall_timer(before, sample)

    def diagnose(self, window: CommandStallWindow) -> Diagnosis | EvidenceRequest | None:
        sample, state = window.last, self.state
        if sample.exit_status:
            return diagnoses.describe_process_exit(sample.exit_status, state.stall_at_termination)
        verdict = self._find_final_diagnosis(window)
        if not sample.snapshot:
            return EvidenceRequest() if verdict or self._is_snapshot_due(window) else None
        state.has_blocked_snapshot = bool(sample.wait_fingerprint)
        if verdict or (sample is window.first and not sample.is_terminating):
            return verdict
        # The threshold doubles, so that a long watch takes few snapshots.
        state.next_snapshot_seconds = max(state.next_snapshot_seconds, 2 * window.seconds)
        state.has_snapshot = True
        if sample.max_progress_interval:
            state.is_suspected, state.predicted_seconds = True, sample.max_progress_interval
        timeout = self._get_timeout(sample)
        return diagnoses.describe_snapshot(window, self.config.has_pattern, timeout)

    def _advance_stall_timer(self, before: CommandSample, after: CommandSample) -> None:
        state, elapsed = self.state, after.runnable - before.runnable
        io_bytes = after.io_bytes - before.io_bytes
        output_bytes = 0 if self.config.is_attached else after.output_bytes - before.output_bytes
        credit = state.io_credit_seconds - elapsed
        if io_bytes > _MIN_IO_TO_OUTPUT_RATIO * output_bytes:
            credit += io_bytes / _BULK_BYTES_PER_SECOND
        max_credit = min(_MAX_IO_CREDIT_SECONDS, self.config.stall_seconds or math.inf)
        state.io_credit_seconds = min(max(credit, 0), max_credit)
        # Every other process may be waiting for one that is stopped.
        is_stopped = after.is_paused or (after.process and after.process.stopped)
        if is_stopped or _is_loading(before, after):
            state.stall_seconds = 0
        elif credit < 0:
            state.stall_seconds += elapsed

    def _get_timeout(self, sample: CommandSample) -> float | None:
        """None without a declared signal. An unmatched pattern may be a slow start or a typo."""
        config = self.config
        if not (sample.progress or (config.stall_seconds and not config.has_pattern)):
            return None
        scaled_interval = config.interval_factor * sample.max_progress_interval
        return config.stall_seconds or max(config.min_stall_seconds, scaled_interval)

    def _find_final_diagnosis(self, window: CommandStallWindow) -> Diagnosis | None:
        """Returns a diagnosis that justifies terminating the program."""
        sample, state = window.last, self.state
        if sample.engine_stall:
            return sample.engine_stall.model_copy(update={"detect_seconds": window.detect_seconds})
        blocked_seconds = sample.seconds - state.blocked_since
        if not sample.no_proof_reason and blocked_seconds >= self.config.proof_seconds:
            return diagnoses.describe_deadlock(
                blocked_seconds, sample.seconds - state.last_run_time
            )
        timeout = self._get_timeout(sample)
        # Times are saved with four decimals, so their sum may fall just short of the timeout.
        if timeout and round(state.stall_seconds, 4) >= timeout:
            return diagnoses.describe_progress_timeout(window, timeout)
        return self._check_deadline(window)

    def _check_deadline(self, window: CommandStallWindow) -> Diagnosis | None:
        sample, state = window.last, self.state
        elapsed = sample.seconds - state.suspended_seconds
        if sample.deadline is None or elapsed < sample.deadline or _is_suspended(sample):
            return None
        normal_pause = self.config.interval_factor * sample.max_progress_interval
        is_advancing = state.stall_seconds < max(normal_pause, _MIN_TEST_STALL_SECONDS)
        if state.io_credit_seconds or (
            is_advancing and (sample.progress or sample.engine_progress)
        ):
            return Diagnosis(verdict="over_budget", summary="Still advancing at its timeout.")
        if sample.max_progress_interval and state.stall_seconds > sample.deadline / 2:
            return diagnoses.describe_progress_timeout(window, normal_pause)
        return diagnoses.describe_test_timeout(window)

    def _is_snapshot_due(self, window: CommandStallWindow) -> bool:
        sample, state, config = window.last, self.state, self.config
        was_terminating = len(window.recent) > 1 and window.recent[-2].is_terminating
        needs_stacks = config.is_attached or state.stall_at_termination is not None
        if sample.is_terminating and not was_terminating and needs_stacks:
            return True
        # Only a signal could wake it, so its stacks are taken early.
        blocked_seconds = sample.seconds - state.blocked_since
        if not state.has_blocked_snapshot and blocked_seconds >= 2 * config.proof_seconds:
            return True
        threshold = max(state.next_snapshot_seconds, config.snapshot_seconds)
        return window.seconds >= threshold and not sample.is_paused


def _is_suspended(sample: CommandSample) -> bool:
    process = sample.process
    return sample.is_paused or bool(process and len(process.stopped) == process.processes)


def _is_loading(before: CommandSample, after: CommandSample) -> bool:
    """Imports produce no output, and precede the first call of `progress()`."""
    if after.progress or after.seconds > _MAX_STARTUP_SECONDS:
        return False
    if not (before.process and after.process):
        return False
    return after.process.resident_bytes > before.process.resident_bytes


def _may_gpu_wake_thread(sample: CommandSample) -> bool:
    return sample.uses_gpu and not (sample.gpu and sample.gpu.utilisation == 0)
