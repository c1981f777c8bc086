"""Builds simulated server samples, and feeds them to the server detector."""

from stallscope.harness.process.tree import ProcessSample
from stallscope.harness.targets.server.detector import ServerDetector
from stallscope.harness.targets.server.samples import (
    RULES_VERSION,
    ServerDetectorConfig,
    ServerMetrics,
    ServerSample,
)
from stallscope.harness.targets.server.workloads.records import RequestProgress, WorkloadResult
from stallscope.harness.watchdog.samplers.probe.samples import ProbeSample
from stallscope.harness.watchdog.samples import GpuSample, TimeoutPolicy

INTERVAL_SECONDS = 0.25
SHORT_TIMEOUTS = {"timeouts": TimeoutPolicy(is_short=True)}
RELEASED_RULES = SHORT_TIMEOUTS | {"rules_version": 1}
PASSIVE = {
    "is_passive": True,
    "budget_seconds": None,
    "prefill_seconds": 0,
    "linear_seconds": 0,
    "max_prefill_seconds": 0,
}
ANSWERED = {"workload_result": WorkloadResult(kind="finished")}
SPINNING_GPU = GpuSample(
    utilisation=100, sm_percent=0.8, tensor_percent=0, memory_traffic_percent=0
)
WORKING_GPU = GpuSample(
    utilisation=100, sm_percent=99, tensor_percent=13, memory_traffic_percent=40
)


def feed_samples(
    get_fields, signal="gauge", seconds=400, interval_seconds=INTERVAL_SECONDS, **settings
):
    """Yields the time, the decision and the detector for each sample that `get_fields` gives."""
    defaults = {
        "rules_version": RULES_VERSION,
        "budget_seconds": 3600,
        "is_limit_known": True,
        "suspicion_seconds": 15 if signal == "stream" else 45,
        "has_nonblocking_health": signal == "stream",
        "prefill_seconds": 30,
        "linear_seconds": 5,
        "max_prefill_seconds": 200,
    }
    detector = ServerDetector(ServerDetectorConfig(signal=signal, **defaults | settings))
    for index in range(int(seconds / interval_seconds)):
        now = index * interval_seconds
        fields = {"seconds": now, "runnable": now, "health_status": 200}
        fields |= {"scrape_count": index, "health_response_count": index}
        if not detector.config.is_passive:
            fields["workload"] = RequestProgress(number=1, prompt_tokens=9000)
        yield now, detector.process_sample(ServerSample(**fields | get_fields(now))), detector


def find_verdict(*arguments, **settings):
    """Returns the first final diagnosis and its time."""
    for now, diagnosis, _ in feed_samples(*arguments, **settings):
        if diagnosis and not diagnosis.provisional:
            return diagnosis, now
    return None, None


def find_label(*arguments, **settings):
    diagnosis, now = find_verdict(*arguments, **settings)
    return diagnosis and diagnosis.label, now


def make_metrics(running_count=1, waiting_count=0, **fields):
    counts = {"running_count": running_count, "waiting_count": waiting_count, "finished_work": 0}
    return {"metrics": ServerMetrics(**counts | fields)}


def stall_at_ten(now):
    return make_metrics(kv_usage=min(now, 10) // 1 / 100)


def make_stream(batch_count):
    progress = RequestProgress(number=1, begun=True, prefilled=batch_count, done=batch_count)
    return {"workload": progress}


def make_process(cpu_seconds, count=3, stopped=()):
    fields = {"cpu_seconds": cpu_seconds, "processes": count, "stopped": list(stopped)}
    return {"process": ProcessSample(resident_bytes=1, **fields)}


def make_probe(ranks=(), phases=(), **fields):
    scheduler = {"pid": 7, "iteration_count": 9, "finished_tokens": 0}
    scheduler |= {"running_count": 1, "waiting_count": 0} | fields
    phases = [{"phase": phase, "pid": 7, "seconds": 1} for phase in phases]
    return {"probe": ProbeSample(schedulers=[scheduler], ranks=list(ranks), phases=phases)}


def make_rank(stalled_seconds, rank=0, layer=5, is_enqueued=True, earlier_seconds=None):
    shape = {"query_tokens": 8192, "context_tokens": 8192}
    pending = shape | {"step": 4, "position": "attention", "shape": {"layer": layer}}
    pending |= {"is_enqueued": is_enqueued, "request_count": 1, "step_seconds": stalled_seconds}
    if earlier_seconds:
        pending["earlier_call"] = shape | {"max_seconds": earlier_seconds}
    counters = {"steps_started": 4, "steps_completed": 3}
    counters |= {"calls_started": 24, "calls_completed": 18 + layer}
    return counters | {
        "pid": 20 + rank,
        "rank": rank,
        "pending": pending,
        "stalled_seconds": stalled_seconds,
    }
