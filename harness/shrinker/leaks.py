"""Checks that a target's KV usage returns to its baseline after a case."""

import time
from dataclasses import replace

from stallscope.harness.errors import RunCancelledError
from stallscope.harness.targets.base import CaseContext, Target
from stallscope.reports.schema.report import CaseResult, Location
from stallscope.scenarios.cases import Case, make_trace_case
from stallscope.scenarios.traces import Trace, TraceRequest

DRAIN_SECONDS = 2.0
_POLL_SECONDS = 0.05
_USAGE_TOLERANCE = 1e-9
_OUTPUT_TOKENS = 64


def list_small_cancellations(trace: Trace) -> list[Trace]:
    """Traces to try before one that leaks, since each repetition of that may exhaust the pool."""
    has_cancellation = any(
        each.cancel_after_seconds is not None or each.cancel_after_output_tokens for each in trace
    )
    in_decode = TraceRequest(tokens=1, output_tokens=_OUTPUT_TOKENS, cancel_after_output_tokens=1)
    return [(in_decode,)] * has_cancellation


def run_with_leak_check(target: Target, case: Case, context: CaseContext) -> CaseResult:
    """Runs `case`. The result is `hang (kv_leak)` if the idle target then holds more blocks.

    That also replaces an admission stall, which the leak has probably caused.
    """
    baseline = target.read_idle_kv_usage()
    result = target.run_case(case, context)
    is_stalled = result.cause == "admission_stall"
    if baseline is None or not (result.verdict == "pass" or is_stalled):
        return result
    if is_stalled:
        target.reset_state(context)
    limit = baseline + _USAGE_TOLERANCE
    if (usage := target.read_idle_kv_usage()) is not None and usage <= limit:
        return result

    # A server may free blocks, and update its gauge, only in its next step.
    short_case = make_trace_case(case, case.scenario, [{"tokens": 1}])
    short_result = target.run_case(
        short_case, replace(context, directory=context.directory / "drain")
    )
    if short_result.verdict != "pass" and not is_stalled:
        return short_result
    deadline = time.monotonic() + DRAIN_SECONDS
    while (usage := target.read_idle_kv_usage()) is None or usage > limit:
        if time.monotonic() >= deadline:
            return result if usage is None else _describe_leak(result, baseline, usage)
        if context.cancellation.wait(_POLL_SECONDS):
            raise RunCancelledError
    return result


def _describe_leak(result: CaseResult, baseline: float, usage: float) -> CaseResult:
    return CaseResult(
        verdict="hang",
        cause="kv_leak",
        summary=f"KV usage rose from {baseline:.3%} to {usage:.3%}, and no request holds the "
        "blocks. Admission stalls once the pool is exhausted.",
        location=Location(summary="the release of a request's KV blocks"),
        why=[
            "Both readings were taken with no request running or waiting.",
            *[f"Between them the server stalled: {result.summary}"] * (result.verdict == "hang"),
        ],
        not_slow=[
            f"The blocks were still held after one more request and a further {DRAIN_SECONDS:g} s."
        ],
        seconds=result.seconds,
        coverage=result.coverage,
        evidence=result.evidence,
    )
