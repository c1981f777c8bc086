"""Turns the requests that were recorded with a failure into a trace, and picks its suspects."""

from collections.abc import Sequence

from stallscope.reports.schema.requests import RequestSpan
from stallscope.scenarios.traces import (
    MAX_DELAY_SECONDS,
    MAX_REQUESTS,
    MAX_TRACE_TOKENS,
    SharedPrefix,
    Trace,
    TraceRequest,
)

MAX_ARRIVAL_GAP_SECONDS = 1.0
MAX_UNSEEN_OUTPUT_TOKENS = 256
"""How far a request that did not finish may decode past the point that it had reached."""
_RECENT_REQUEST_COUNTS = (16, 128, 1024)


def select_replayed_spans(spans: Sequence[RequestSpan]) -> list[RequestSpan]:
    """The stuck requests, then the latest that fit a trace's limits, indexed in arrival order."""
    selected: list[RequestSpan] = []
    token_count = 0
    for span in sorted(spans, key=lambda span: (not span.stuck, -span.start_seconds)):
        token_count += span.prompt_tokens + _get_output_tokens(span)
        if len(selected) == MAX_REQUESTS or token_count > MAX_TRACE_TOKENS:
            break
        if span.prompt_tokens > 0:
            selected.append(span)
    selected.sort(key=lambda span: (span.start_seconds, span.index))
    indices = {span.index: index for index, span in enumerate(selected)}
    return [
        span.model_copy(
            update={
                "index": index,
                "prefix_request": None
                if span.prefix_request is None
                else indices.get(span.prefix_request),
            }
        )
        for index, span in enumerate(selected)
    ]


def build_incident_trace(spans: Sequence[RequestSpan]) -> Trace:
    """`spans` come from `select_replayed_spans`. Long gaps between arrivals are shortened."""
    trace: list[TraceRequest] = []
    start_seconds = 0.0
    for index, span in enumerate(spans):
        gap_seconds = span.start_seconds - spans[max(index - 1, 0)].start_seconds
        start_seconds += min(gap_seconds, MAX_ARRIVAL_GAP_SECONDS)
        prefix = cancel_after_seconds = None
        if span.prefix_request is not None and span.prefix_request < index:
            source_tokens = spans[span.prefix_request].prompt_tokens
            if (tokens := min(span.prefix_tokens, span.prompt_tokens, source_tokens)) > 0:
                prefix = SharedPrefix(request=span.prefix_request, tokens=tokens)
        # A stuck request was cancelled only because its client timed out.
        if span.state == "cancelled" and span.end_seconds is not None and not span.stuck:
            duration = max(span.end_seconds - span.start_seconds, 0)
            cancel_after_seconds = round(min(duration, MAX_DELAY_SECONDS), 3)
        trace.append(
            TraceRequest(
                tokens=span.prompt_tokens,
                output_tokens=_get_output_tokens(span),
                start_seconds=round(start_seconds, 3),
                prefix=prefix,
                cancel_after_seconds=cancel_after_seconds,
            )
        )
    return tuple(trace)


def _get_output_tokens(span: RequestSpan) -> int:
    if span.state == "finished":
        return span.output_tokens
    limit = span.output_tokens + MAX_UNSEEN_OUTPUT_TOKENS
    return min(span.max_output_tokens or limit, limit)


def list_suspects(spans: Sequence[RequestSpan], request_count: int) -> list[list[int]]:
    """Sets of indices that may fail without the rest of the trace, cheapest first."""
    spans = [span for span in spans if 0 <= span.index < request_count]
    unfinished = [span for span in spans if span.stuck or span.state in ("waiting", "running")]
    if not (stuck := [span for span in spans if span.stuck] or unfinished):
        return []
    first = min(stuck, key=lambda span: span.start_seconds)
    longest = max(stuck, key=lambda span: span.prompt_tokens)
    pending = [span.index for span in unfinished]
    preceding = (
        [*range(max(first.index - count, 0), first.index), *pending]
        for count in _RECENT_REQUEST_COUNTS
        if 2 * count <= request_count
    )
    return [[first.index], [longest.index], pending, *preceding]
