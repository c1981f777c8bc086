"""Names the cause of a stall from process and GPU activity, in the same way for every target."""

from typing import Any

from stallscope.harness.watchdog.samples import GpuSample
from stallscope.harness.watchdog.stall_window import StallWindow
from stallscope.reports.schema.report import Diagnosis, Location
from stallscope.reports.schema.verdicts import Cause

_IDLE_CPU_SHARE = 0.1
_BUSY_CPU_SHARE = 0.5
_BUSY_GPU_PERCENT = 90
_ACTIVE_GPU_UNIT_PERCENT = 1

ACTIVITY_CAUSES: frozenset[Cause] = frozenset(
    {"kernel_spin", "host_deadlock", "host_spin", "unknown"}
)
"""The causes that follow from activity alone, and that a more specific finding replaces."""


def classify_stall(window: StallWindow[Any]) -> Cause:
    if is_process_stopped(window):
        return "process_stopped"
    # A host that waits for a kernel spins or sleeps, so its activity does not give the cause.
    if is_gpu_activity_hidden(window.last.gpu):
        return "unknown"
    return "kernel_spin" if has_gpu_stayed_busy(window) else classify_host(window)


def classify_host(window: StallWindow[Any]) -> Cause:
    """For a stall in which no kernel is running."""
    if is_cpu_idle(window):
        return "host_deadlock"
    return "host_spin" if (window.cpu_share or 0) > _BUSY_CPU_SHARE else "unknown"


def is_process_stopped(window: StallWindow[Any]) -> bool:
    return all(sample.process and sample.process.stopped for sample in window.recent)


def is_cpu_idle(window: StallWindow[Any]) -> bool:
    return window.cpu_share is not None and window.cpu_share < _IDLE_CPU_SHARE


def is_gpu_busy(gpu: GpuSample | None) -> bool:
    return gpu is not None and (gpu.utilisation or 0) >= _BUSY_GPU_PERCENT


def is_gpu_activity_hidden(gpu: GpuSample | None) -> bool:
    """The GPU is active, and another process may be the cause."""
    return gpu is not None and gpu.is_shared and gpu.utilisation is None


def has_gpu_stayed_busy(window: StallWindow[Any]) -> bool:
    """Over the later half of the recent samples, since NVML's readings lag."""
    samples = list(window.recent)[len(window.recent) // 2 :]
    return all(is_gpu_busy(sample.gpu) for sample in samples)


def is_gpu_spinning(gpu: GpuSample | None) -> bool | None:
    """Busy with no memory or tensor activity. None if it is busy and has no GPM metrics."""
    if gpu is None or not is_gpu_busy(gpu):
        return False
    if gpu.tensor_percent is None or gpu.memory_traffic_percent is None:
        return None
    return max(gpu.tensor_percent, gpu.memory_traffic_percent) < _ACTIVE_GPU_UNIT_PERCENT


def describe_cpu(window: StallWindow[Any]) -> list[str]:
    share = window.cpu_share
    return [] if share is None else [f"It used {share:.0%} of a core."]


def describe_gpu(gpu: GpuSample | None) -> list[str]:
    if gpu is None:
        return []
    readings = [
        (gpu.utilisation, "utilisation {:.0f}%"),
        (gpu.sm_percent, "multiprocessors {:.0f}% active"),
        (gpu.tensor_percent, "tensor cores {:.0f}%"),
        (gpu.memory_traffic_percent, "memory bandwidth {:.0f}%"),
        (gpu.watts, "{:.0f} W"),
        (", ".join(gpu.throttle_reasons or ()) or None, "throttled by {}"),
        (gpu.xids or None, "Xid errors {}"),
    ]
    known = [template.format(value) for value, template in readings if value is not None]
    sentences = [f"Its GPU showed {', '.join(known)}."] if known else []
    return sentences + ["Another process uses the same GPU."] * gpu.is_shared


def make_hang(
    window: StallWindow[Any],
    cause: Cause,
    summary: str,
    why: list[str],
    not_slow: list[str],
    location: Location | None = None,
) -> Diagnosis:
    return Diagnosis(
        verdict="hang",
        cause=cause,
        summary=summary,
        location=location,
        detect_seconds=window.detect_seconds,
        why=[*why, *describe_gpu(window.last.gpu)],
        not_slow=not_slow,
    )
