"""Describes each kind of server stall, with the readings that show it."""

from stallscope.harness.targets.server.detector_state import ServerStallWindow
from stallscope.harness.targets.server.outcomes import locate_request
from stallscope.harness.targets.server.progress import explain_pause
from stallscope.harness.targets.server.samples import ServerSample
from stallscope.harness.watchdog import classifier
from stallscope.harness.watchdog.samplers.probe import findings
from stallscope.harness.watchdog.samplers.probe.samples import RankSample
from stallscope.reports.schema.report import Diagnosis, Location
from stallscope.reports.schema.verdicts import Cause

_WORKING_CPU_SECONDS = 0.2
_ADMISSION = "the scheduler's admission of a waiting request"


def find_lagging_ranks(sample: ServerSample) -> list[RankSample]:
    return findings.find_lagging_ranks(sample.probe) if sample.probe else []


def diagnose_scheduler_stall(
    window: ServerStallWindow, stall: findings.SchedulerStall
) -> Diagnosis:
    not_slow = "The scheduler keeps iterating, and no step is in progress."
    location = Location(summary=stall.location)
    if stall.kind == "zero_token_step":
        summary = "A running request is scheduled for zero tokens in every step."
        return _make_hang(window, "zero_token_step", summary, stall.evidence, not_slow, location)
    request = stall.scheduler.refusal or stall.request
    summary = _summarize_admission(request.prompt_tokens if request else None)
    return _make_hang(window, "admission_stall", summary, stall.evidence, not_slow, location)


def diagnose_empty_batch(window: ServerStallWindow, iteration_count: int) -> Diagnosis:
    sample = window.last
    # The gauges do not identify the request at the head of the queue.
    is_only_request = not sample.load or sample.load.waiting_count <= 1
    is_own = sample.workload and sample.own_request_count == 1 and is_only_request
    summary = _summarize_admission(
        sample.workload.prompt_tokens if sample.workload and is_own else None
    )
    why = ["No request is running, so no block will be freed for the waiting one."]
    not_slow = (
        f"The scheduler iterated in {iteration_count} readings, and admitted nothing."
        if iteration_count
        else "The scheduler reported a queue and an empty batch, and no step after that."
    )
    return _make_hang(
        window, "admission_stall", summary, why, not_slow, Location(summary=_ADMISSION)
    )


def diagnose_starvation(window: ServerStallWindow, starved: findings.StarvedRequest) -> Diagnosis:
    summary = (
        f"A prompt of {starved.request.prompt_tokens:,} tokens is never admitted, "
        "while later requests are served."
    )
    not_slow = ["In first-come, first-served queueing no request is overtaken."]
    location = Location(summary=starved.location)
    return classifier.make_hang(window, "starvation", summary, starved.evidence, not_slow, location)


def diagnose_kernel_spin(window: ServerStallWindow, seconds: float) -> Diagnosis:
    gpu = window.last.gpu
    activity = "memory" if gpu and gpu.tensor_percent is None else "memory or tensor"
    why = [f"The GPU has been busy for {seconds:.1f} s with no {activity} activity."]
    not_slow = f"A kernel that computes attention shows {activity} activity."
    return _make_hang(window, "kernel_spin", "A GPU kernel runs and never ends.", why, not_slow)


def diagnose_idle_processes(window: ServerStallWindow, seconds: float) -> Diagnosis:
    why = [f"It has used no CPU or GPU for {seconds:.1f} s, and waits for no other server."]
    not_slow = "Slow work uses a CPU, a GPU or a disk."
    if lagging := find_lagging_ranks(window.last):
        summary = f"Rank {lagging[0].rank} is blocked, and the other ranks wait for it."
        return _make_hang(window, "rank_divergence", summary, why, not_slow)
    summary = "The server is idle while a request is pending."
    return _make_hang(window, "host_deadlock", summary, why, not_slow)


def diagnose_stopped_process(window: ServerStallWindow, pids: list[int]) -> Diagnosis:
    why = [f"Process {', '.join(map(str, pids))} was in the stopped state throughout."]
    summary = "The server was stopped by a signal."
    return _make_hang(window, "process_stopped", summary, why, "A stopped process does no work.")


def diagnose_dead_engine(window: ServerStallWindow) -> Diagnosis:
    summary = "The engine is dead, and its front end is still running."
    why = [f"The health check returns HTTP {window.last.health_status}."]
    return _make_hang(window, "engine_dead", summary, why, "The server reports its own failure.")


def diagnose_unresponsive_server(window: ServerStallWindow, seconds: float) -> Diagnosis:
    why = [
        f"No health check was answered for {seconds:.1f} s. The process is stopped or blocked, "
        "or the network is down; --pid distinguishes these."
    ]
    not_slow = "This server answers HTTP requests even during a long batch."
    return _make_hang(window, "unknown", "The server answers no request.", why, not_slow)


def diagnose_livelock(window: ServerStallWindow, restart_count: int) -> Diagnosis:
    return classifier.make_hang(
        window,
        "livelock",
        "A request is preempted and restarted repeatedly.",
        [f"With no other request, KV usage collapsed {restart_count} times from the same peak."],
        ["No token was finished between the restarts."],
        locate_request(window.last.workload),
    )


def diagnose_timeout(
    window: ServerStallWindow, first_sample: ServerSample, is_observable: bool
) -> Diagnosis:
    """`first_sample` is the session's."""
    sample = window.last
    explanation = explain_pause(sample)
    load = sample.load
    if is_observable and load and load.waiting_count and not load.running_count and not explanation:
        return diagnose_empty_batch(window, 0)
    cause, reason = _classify_timeout(window, first_sample)
    why = list(filter(None, [explanation, reason]))
    if not is_observable:
        why.append("The server shows no progress within a prefill; its metrics would add that.")
    if cause != "engine_dead" and (lagging := find_lagging_ranks(sample)):
        is_on_host = any(not (rank.pending and rank.pending.is_enqueued) for rank in lagging)
        cause = "rank_divergence" if is_on_host else cause
    location = _locate_stall(sample)
    summary = f"The server stalled in {location.summary}." if location else "The server stalled."
    return _make_hang(window, cause, summary, why, None)


def _classify_timeout(window: ServerStallWindow, first_sample: ServerSample) -> tuple[Cause, str]:
    initial, earlier, current = first_sample.process, window.first.process, window.last.process
    if not (initial and earlier and current) or window.cpu_share is None:
        return "unknown", "Its processes were not observed; --pid adds their stacks."
    if current.processes < initial.processes:
        return (
            "engine_dead",
            f"Only {current.processes} of its {initial.processes} processes remain.",
        )
    cause = classifier.classify_stall(window)
    if cause == "kernel_spin":
        return cause, "The GPU is busy, and finishes no work."
    # A tree that never worked may be only a client, such as docker or ssh.
    has_worked = earlier.cpu_seconds - initial.cpu_seconds > _WORKING_CPU_SECONDS
    if cause == "host_deadlock" and not has_worked:
        cause = "unknown"
    return cause, f"Its processes use {window.cpu_share:.0%} of a core."


def _summarize_admission(prompt_tokens: int | None) -> str:
    subject = f"A prompt of {prompt_tokens:,} tokens" if prompt_tokens else "A waiting request"
    return f"{subject} is never admitted and never refused."


def _locate_stall(sample: ServerSample) -> Location | None:
    """The probe's pending operation, or else our request. Without either, stacks give it."""
    if stall := sample.probe and findings.find_stream_stall(sample.probe, 0):
        layer = stall.operation.shape.layer
        location = Location(summary=stall.location, layer=layer, rank=stall.rank.rank)
        # A rank that has not started the step has no pending operation.
        lagging = find_lagging_ranks(sample)
        if lagging and stall.rank not in lagging:
            rank = lagging[0]
            summary = f"rank {rank.rank}, after step {rank.steps_completed}"
            return Location(summary=summary, rank=rank.rank)
        return location
    return locate_request(sample.workload)


def _make_hang(
    window: ServerStallWindow,
    cause: Cause,
    summary: str,
    why: list[str],
    not_slow: str | None,
    location: Location | None = None,
) -> Diagnosis:
    sample, why = window.last, list(why)
    stalled_seconds = sample.seconds - window.first.seconds
    if probe := sample.probe:
        if stall := findings.find_stream_stall(probe, 0):
            why += stall.evidence
            why += findings.describe_ranks(probe.ranks) * (len(probe.ranks) > 1)
        stalled_seconds = max([stalled_seconds, *(s.stalled_seconds for s in probe.schedulers)])
    if load := sample.load:
        why.append(f"It last showed {load.running_count} running, {load.waiting_count} waiting.")
    if sample.metrics and (replica_count := sample.metrics.replica_count) > 1:
        why.append(f"The metrics are those of one of {replica_count} replicas behind this URL.")
    no_work = f"The server showed no finished work, for any client, in {stalled_seconds:.1f} s."
    location = location or _locate_stall(sample)
    return classifier.make_hang(
        window, cause, summary, why, list(filter(None, [no_work, not_slow])), location
    )
