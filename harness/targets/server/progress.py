"""Pure functions that tell progress, pending work and explained pauses from server samples."""

from stallscope.harness.targets.server.samples import ServerSample
from stallscope.harness.watchdog.classifier import is_gpu_busy
from stallscope.harness.watchdog.samplers.probe import findings

_SUSPENDED_PHASES = ("sleep", "pause")


def has_finished_work(before: ServerSample, after: ServerSample) -> bool:
    """Tokens in our streams, or work in the server's metrics."""
    earlier, later = (
        each.metrics.finished_work if each.metrics else None for each in (before, after)
    )
    return (earlier is not None and (later or 0) > earlier) or _has_streamed_tokens(before, after)


def _has_streamed_tokens(before: ServerSample, after: ServerSample) -> bool:
    earlier_tokens, later_tokens = (
        each.workload.done if each.workload else 0 for each in (before, after)
    )
    return later_tokens > earlier_tokens


def has_advanced(before: ServerSample, after: ServerSample) -> bool:
    """Whether any client's request advanced."""
    if before.probe and after.probe:
        if before.probe.progress_counters != after.probe.progress_counters:
            return True
        # A later scrape would only repeat what the probe has shown.
        if after.probe.schedulers:
            return _has_streamed_tokens(before, after)
    if has_finished_work(before, after):
        return True
    earlier, later = before.metrics, after.metrics
    return bool(earlier and later and later.kv_usage != earlier.kv_usage)


def has_started_request(before: ServerSample, after: ServerSample) -> bool:
    """Whether we sent a request while no other one of ours was open."""
    earlier, later = (
        max(each.workload.number, each.workload.started_count) if each.workload else 0
        for each in (before, after)
    )
    return later > earlier and after.own_request_count <= 1


def has_pending_work(sample: ServerSample, is_passive: bool) -> bool:
    """With a workload only our requests count; otherwise any sign of a request does."""
    # A server that reads nothing blocks our upload before the request counts as open.
    if sample.own_request_count or sample.is_poll_overdue:
        return True
    if sample.process and sample.process.stopped:
        return True
    if not is_passive:
        return False
    if sample.health_status in (500, 503):
        return True
    if (probe := sample.probe) and probe.schedulers:
        deferred_count = sum(scheduler.deferred_count for scheduler in probe.schedulers)
        return bool(probe.running_count + probe.waiting_count + deferred_count)
    # Gauges are published after a step, so only the GPU shows the first step of a request.
    metrics = sample.metrics
    return is_gpu_busy(sample.gpu) or bool(
        metrics and (metrics.request_count or metrics.is_scheduler_silent)
    )


def is_suspended(sample: ServerSample) -> bool:
    """Whether an operator put the engine to sleep or paused it."""
    phases = sample.probe.phases if sample.probe else []
    return (
        sample.engine_state == "suspended"
        or bool(sample.metrics and sample.metrics.is_suspended)
        or any(active.phase in _SUSPENDED_PHASES for active in phases)
    )


def explain_pause(sample: ServerSample) -> str | None:
    """Returns why a healthy server could finish no work in this state."""
    if sample.probe and (phase := findings.find_explaining_phase(sample.probe)):
        return findings.describe_phase(phase)
    if is_suspended(sample):
        return "The server reports that its engine is asleep or paused."
    if (metrics := sample.metrics) and metrics.deferred_count and not metrics.running_count:
        return f"The server reports {metrics.deferred_count} deferred for a KV transfer."
    return None
