"""Builds each diagnosis of a watched program, with the readings that support it."""

from stallscope.harness.process.exit_status import describe_exit
from stallscope.harness.targets.command.samples import CommandSample, ProcessExit
from stallscope.harness.watchdog import classifier
from stallscope.harness.watchdog.stall_window import StallWindow
from stallscope.reports.schema.errors import ErrorDetail
from stallscope.reports.schema.report import Diagnosis
from stallscope.reports.schema.verdicts import Cause

CommandStallWindow = StallWindow[CommandSample]
_STATE_DESCRIPTIONS: dict[Cause, str] = {
    "kernel_spin": "it waits for a GPU that stays busy",
    "host_deadlock": "it is blocked",
    "host_spin": "its host code keeps running",
    "process_stopped": "it is stopped",
    "unknown": "it is neither idle nor busy",
}


def describe_process_exit(status: ProcessExit, stall_seconds: float | None) -> Diagnosis:
    """`stall_seconds` is set if it was stalled when a termination signal arrived."""
    code = status.returncode
    if code is None:
        if status.interrupted:
            return Diagnosis(verdict="inconclusive", summary="The watch was interrupted.")
        return Diagnosis(verdict="pass", summary="It exited.")
    if stall_seconds is not None:
        summary = (
            f"It was sent a signal after {stall_seconds:.0f} s without progress, "
            f"and {describe_exit(code)}."
        )
        return Diagnosis(verdict="inconclusive", summary=summary)
    if code and status.interrupted:
        summary = f"It was sent a signal, and {describe_exit(code)}."
        return Diagnosis(verdict="inconclusive", summary=summary)
    return Diagnosis(
        verdict="crash" if code else "pass",
        summary=f"It {describe_exit(code)}.",
        error=ErrorDetail(kind="exit", code=str(code)) if code else None,
    )


def describe_deadlock(blocked_seconds: float, detect_seconds: float) -> Diagnosis:
    return Diagnosis(
        verdict="hang",
        cause="host_deadlock",
        summary="Proven deadlock: every thread waits for something that only another could do.",
        detect_seconds=detect_seconds,
        why=[
            "Each wait is for a lock, a pipe, a child or the GIL, and has no timeout.",
            "No process outside the tree holds those pipes or locks.",
            "No process has a timer, or a handler for a signal that could wake it.",
        ],
        not_slow=[f"No thread ran in {blocked_seconds:.2f} s."],
    )


def describe_progress_timeout(window: CommandStallWindow, timeout_seconds: float) -> Diagnosis:
    subject = "Its declared progress" if window.last.progress else "Its output"
    not_slow = [
        f"{subject} may pause for {timeout_seconds:.3g} s, and has for {window.seconds:.2f} s.",
        "The timer excludes CPU starvation, suspension, bulk I/O and a slow reader of the output.",
    ]
    return _make_timeout_hang(window, f"{subject} stopped", not_slow)


def describe_test_timeout(window: CommandStallWindow) -> Diagnosis:
    """Without declared progress, only a test that does no work is a hang."""
    is_gpu_unreadable = window.last.uses_gpu and not window.last.gpu
    is_idle = _classify_cause(window) == "host_deadlock" and not is_gpu_unreadable
    if is_idle or has_spinning_gpu(window):
        return _make_timeout_hang(window, "Its timeout is reached", ["It was not computing."])
    return Diagnosis(
        verdict="over_budget",
        summary="Still running at its timeout. Slow work and an infinite loop cannot be "
        "distinguished without declared progress.",
        why=_describe_readings(window),
    )


def describe_snapshot(
    window: CommandStallWindow, has_pattern: bool, timeout_seconds: float | None
) -> Diagnosis:
    sample, why = window.last, _describe_readings(window)
    if has_pattern and not sample.progress:
        why.append("The progress pattern has not matched any output yet.")
    summary = f"Silent for {window.seconds:.0f} s, which does not show that it is stuck."
    if sample.wait_fingerprint and sample.no_proof_reason:
        summary = f"Every thread is blocked until a signal arrives: {sample.no_proof_reason}."
    if sample.process and sample.process.stopped:
        summary = f"Process {sample.process.stopped[0]} is stopped by a signal, and may be resumed."
    elif timeout_seconds:
        summary += f" The timeout is {timeout_seconds:.4g} s."
    return Diagnosis(verdict="inconclusive", provisional=True, summary=summary, why=why)


def has_spinning_gpu(window: CommandStallWindow) -> bool | None:
    """None if the GPU is busy and reports no memory or tensor activity metrics."""
    return classifier.has_gpu_stayed_busy(window) and classifier.is_gpu_spinning(window.last.gpu)


def _classify_cause(window: CommandStallWindow) -> Cause:
    cause = classifier.classify_stall(window)
    output_sizes = {sample.output_bytes for sample in window.recent if sample is not window.first}
    return "host_spin" if len(output_sizes) > 2 and cause != "kernel_spin" else cause


def _make_timeout_hang(window: CommandStallWindow, event: str, not_slow: list[str]) -> Diagnosis:
    cause, by_timeout = _classify_cause(window), not has_spinning_gpu(window)
    caveat = "This verdict rests on a timeout, so very slow work is not ruled out."
    state = _STATE_DESCRIPTIONS[cause]
    if cause == "unknown" and classifier.is_gpu_activity_hidden(window.last.gpu):
        state = "another process hides its GPU activity"
    return Diagnosis(
        verdict="hang",
        cause=cause,
        summary=f"{event}, and {state}.",
        detect_seconds=window.detect_seconds,
        by_timeout=by_timeout,
        why=_describe_readings(window),
        not_slow=[caveat, *not_slow] if by_timeout else not_slow,
    )


def _describe_readings(window: CommandStallWindow) -> list[str]:
    sample, reason = window.last, window.last.no_proof_reason
    if sample.wait_fingerprint and sample.uses_gpu:
        reason = reason or "a GPU that is not known to be idle may wake it"
    readings = [*classifier.describe_cpu(window), *classifier.describe_gpu(sample.gpu)]
    return [*readings, f"There is no proof of a deadlock: {reason}."] if reason else readings
