"""Finds a request format that the server accepts, and the token cost of text."""

from dataclasses import replace

from stallscope.harness.targets.server.workloads.endpoint import TEXT_ALPHABETS, Endpoint
from stallscope.harness.targets.server.workloads.portable.prompts import PlannedRequest
from stallscope.harness.targets.server.workloads.portable.request_format import RequestFormat
from stallscope.harness.targets.server.workloads.transport import (
    Batch,
    RequestFailedError,
    Transport,
)

_TRIAL_TOKENS = 16
_UNIT_COUNTS = (24, 88)
_UNSUPPORTED_STATUSES = (400, 422, 500, 501)


async def negotiate_format(endpoint: Endpoint, transport: Transport) -> RequestFormat:
    """Raises the first format's `RequestFailedError` if the server accepts none."""
    failures = []
    for request_format in endpoint.list_formats():
        try:
            await _count_tokens(transport, request_format, _TRIAL_TOKENS)
        except RequestFailedError as failure:
            result = failure.result
            if endpoint.adapter.get_retry_options(result.message):
                raise
            failures.append(failure)
            if result.kind != "stream_error" and result.status not in _UNSUPPORTED_STATUSES:
                break
        else:
            if request_format.text_units:
                return await _calibrate_text(endpoint, transport, request_format)
            return request_format
    raise failures[0]


async def _calibrate_text(
    endpoint: Endpoint, transport: Transport, base: RequestFormat
) -> RequestFormat:
    """Two usage counts give the tokens per unit of text, and what the chat template adds."""
    candidates = []
    for units in TEXT_ALPHABETS:
        trial = replace(base, text_units=units)
        short, long = [await _count_tokens(transport, trial, count) for count in _UNIT_COUNTS]
        if short is None or long is None or long <= short:
            continue
        tokens_per_unit = (long - short) / (_UNIT_COUNTS[1] - _UNIT_COUNTS[0])
        overhead = max(round(short - tokens_per_unit * _UNIT_COUNTS[0]), 0)
        candidates.append(replace(trial, tokens_per_unit=tokens_per_unit, overhead_tokens=overhead))
        if tokens_per_unit == 1:
            return candidates[-1]
    endpoint.has_exact_lengths = False
    return min(candidates, key=lambda each: abs(each.tokens_per_unit - 1), default=base)


async def _count_tokens(
    transport: Transport, request_format: RequestFormat, length: int
) -> int | None:
    (state,) = await transport.play_batch(Batch([PlannedRequest([(0, 0, length)])], request_format))
    return state.completion.get_count("prompt_tokens")
