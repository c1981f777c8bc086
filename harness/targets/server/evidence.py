"""Collects a server's own evidence, while its requests are still open."""

from typing import Any

from stallscope.harness.targets.server.samples import ServerSample
from stallscope.harness.targets.server.server import Server
from stallscope.harness.watchdog.collectors.base import CollectionContext
from stallscope.harness.watchdog.samplers.probe import findings
from stallscope.harness.watchdog.samplers.probe.samples import ProbeSample, RequestShape
from stallscope.reports.redaction.server_log import filter_server_log
from stallscope.reports.schema.evidence import Evidence, Pool, RankProgress
from stallscope.reports.schema.requests import RequestSpan

_SIGNAL_DESCRIPTIONS = {
    "stream": "an event in the stream for each batch",
    "counter": "the server's count of finished work",
    "gauge": "the server's KV cache usage",
    "none": "none",
}
_SPAN_STATES: dict[str, Any] = {"preempted": "waiting", "deferred": "waiting"}


def collect_server_state(server: Server, context: CollectionContext) -> None:
    evidence, sample, adapter = context.evidence, context.window.last, server.adapter
    load, probe = sample.load, sample.probe
    signal = _SIGNAL_DESCRIPTIONS[adapter.signal]
    facts = {
        "served model": server.is_identified and adapter.model,
        "context limit": f"{adapter.limit:,} tokens" if adapter.limit else "not stated",
        "progress signal": "the probe's counters" if probe and probe.schedulers else signal,
        "last health check": sample.health_status and f"HTTP {sample.health_status}",
        "requests on the server": load
        and f"{load.running_count} running, {load.waiting_count} waiting",
        "KV cache use": load and load.kv_usage is not None and f"{load.kv_usage:.1%}",
    }
    evidence.facts |= {name: value for name, value in facts.items() if value}
    if server.managed:
        evidence.log_tail = filter_server_log(server.managed.log.get_text())
    if not server.tree:
        evidence.missing |= {"stacks and GPU samples": "they require --pid or --serve"}
    elif not server.gpu:
        evidence.missing |= {"GPU samples": "no process of the server has a local GPU open"}
    if probe:
        _add_probe_evidence(evidence, probe)
    elif adapter.name.lower() in ("vllm", "sglang"):
        evidence.missing |= {"probe": "start the server with --serve, or see `stallscope probe`"}


def read_request_spans(server: Server, sample: ServerSample) -> list[RequestSpan]:
    """All clients' recent requests, from the probe."""
    if not (server.probe and (probe := sample.probe)):
        return []
    finding = findings.find_scheduler_stall(probe) or findings.find_starved_request(probe)
    shapes = sorted(server.probe.read_requests(), key=lambda shape: -shape.age_seconds)
    indices = {(shape.replica, shape.index): index for index, shape in enumerate(shapes)}

    def is_stuck(shape: RequestShape) -> bool:
        if finding and finding.request:
            return (shape.replica, shape.index) == (
                finding.scheduler.replica,
                finding.request.index,
            )
        return shape.state == "running"

    def make_span(shape: RequestShape) -> RequestSpan:
        start_seconds, duration = sample.seconds - shape.age_seconds, shape.duration_seconds
        prefix_index = shape.prefix_request_index
        prefix_request = (
            None if prefix_index is None else indices.get((shape.replica, prefix_index))
        )
        return RequestSpan(
            index=indices[shape.replica, shape.index],
            prompt_tokens=shape.prompt_tokens,
            max_output_tokens=shape.max_output_tokens,
            computed_tokens=shape.computed_tokens,
            output_tokens=shape.output_tokens,
            state=_SPAN_STATES.get(shape.state, shape.state),
            stuck=is_stuck(shape),
            start_seconds=start_seconds,
            end_seconds=None if duration is None else start_seconds + duration,
            prefix_request=prefix_request,
            prefix_tokens=0 if prefix_request is None else shape.prefix_tokens,
        )

    return list(map(make_span, shapes))


def _add_probe_evidence(evidence: Evidence, probe: ProbeSample) -> None:
    evidence.missing |= {f"probe hook {hook.name}": hook.reason for hook in probe.disabled_hooks}
    for scheduler in probe.schedulers:
        suffix = f" of replica {scheduler.replica}" * (len(probe.schedulers) > 1)
        if scheduler.refusal:
            evidence.pools += [
                Pool(
                    name=pool.name + suffix,
                    capacity=pool.total_blocks,
                    free=pool.free_blocks,
                    asked=pool.required_blocks,
                )
                for pool in scheduler.refusal.pools
            ]
        elif scheduler.total_blocks:
            free_blocks = scheduler.free_blocks or 0
            evidence.pools += [
                Pool(name=f"KV{suffix}", capacity=scheduler.total_blocks, free=free_blocks)
            ]
    lagging = findings.find_lagging_ranks(probe)
    evidence.ranks = [
        RankProgress(
            rank=rank.rank,
            pid=rank.pid,
            last_step=rank.steps_completed,
            last_layer=rank.last_completed_layer,
            pending=findings.describe_operation(rank.pending) if rank.pending else "",
            behind=rank in lagging,
        )
        for rank in probe.ranks
    ]
