"""Repeats requests alone, and compares their output within the server's own rounding noise."""

import itertools
import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stallscope.harness.targets.server.workloads.endpoint import Endpoint
from stallscope.harness.targets.server.workloads.portable.completion import (
    Completion,
    measure_distances,
)
from stallscope.harness.targets.server.workloads.portable.prompts import PlannedRequest
from stallscope.harness.targets.server.workloads.records import OutputComparison
from stallscope.harness.targets.server.workloads.transport import Batch, RequestState, Transport

_MAX_SUBJECTS = 8
_CALIBRATION_PROMPT_COUNT = 5
_CALIBRATION_PROMPT_TOKENS = 300
_CALIBRATION_OUTPUT_TOKENS = 4
_MIN_TOLERANCE = 0.02
_NOISE_FACTOR = 8
_CONTRAST_FRACTION = 0.25
_VARIANT_COUNT = 4
_VARIANT_FACTOR = 3
_VARIANT_STREAM = -1


async def compare_outputs(
    endpoint: Endpoint, transport: Transport, batch: Batch, allows_longer_cold: bool
) -> list[OutputComparison]:
    """Stops at the first comparison that exceeds its tolerance.

    A request that ran cold and alone is repeated from the cache. Any other is repeated cold, if the
    server has answered a cold prompt that long or `allows_longer_cold`: it could hang the server.
    """
    comparisons = []
    for state in _select_subjects(batch.states):
        request = state.request
        is_cached = len(batch.requests) == 1
        if not (
            is_cached or allows_longer_cold or request.prompt_tokens <= endpoint.longest_cold_prompt
        ):
            continue
        reference = await _repeat_request(transport, batch, state, is_cached)
        if not (distances := measure_distances(state.completion, reference)):
            continue
        distance, tolerance = max(distances), endpoint.tolerance or _MIN_TOLERANCE
        if distance > tolerance and endpoint.tolerance is None:
            tolerance = endpoint.tolerance = await _calibrate_tolerance(endpoint, transport)
        cold = state.completion if is_cached else reference
        for variant in _vary_request(request, max(len(cold.choices), 1)):
            if distance <= tolerance:
                break
            [other] = await _play_again(transport, batch, [variant], is_cached=False)
            tolerance = max(tolerance, _VARIANT_FACTOR * _get_distance(cold, other))
        comparisons.append(
            OutputComparison(
                request=state.index,
                prompt_tokens=request.prompt_tokens,
                is_cached=is_cached,
                was_batched=state.was_batched,
                position=distances.index(distance),
                distance=distance,
                tolerance=tolerance,
            )
        )
        if distance > tolerance:
            break
    return comparisons


def _select_subjects(states: Sequence[RequestState]) -> list[RequestState]:
    """The last request, then those that were batched, latest first."""
    with_output = [
        state
        for state in sorted(states, key=lambda state: -state.index)
        if not state.is_cancelled and (state.completion.choices or state.completion.embedding)
    ]
    return (with_output[:1] + [state for state in with_output[1:] if state.was_batched])[
        :_MAX_SUBJECTS
    ]


def _vary_request(request: PlannedRequest, output_tokens: int) -> Iterator[PlannedRequest]:
    """Yields the prompt with one token replaced, near its middle.

    A repeat often has the same rounding, bit for bit, and so shows no noise. One other token
    changes all later rounding, whichever path is faulty, and hardly changes a long prompt's output.
    """
    for offset in range(_VARIANT_COUNT):
        position = request.prompt_tokens // 2 - offset
        if position > 0:
            segments = [
                *((s, start, min(stop, position)) for s, start, stop in request.segments),
                (_VARIANT_STREAM, position, position + 1),
                *((s, max(start, position + 1), stop) for s, start, stop in request.segments),
            ]
            yield PlannedRequest(
                [(stream, start, stop) for stream, start, stop in segments if start < stop],
                output_tokens,
            )


async def _repeat_request(
    transport: Transport, batch: Batch, state: RequestState, is_cached: bool
) -> Completion:
    alone = PlannedRequest(state.request.segments, max(len(state.completion.choices), 1))
    return (await _play_again(transport, batch, [alone], is_cached))[0]


async def _play_again(
    transport: Transport, batch: Batch, requests: list[PlannedRequest], is_cached: bool
) -> list[Completion]:
    cache_salt = "" if is_cached else os.urandom(8).hex()
    again = replace(
        batch, requests=requests, reuses_cache=is_cached, cache_salt=cache_salt, states=[]
    )
    return [state.completion for state in await transport.play_batch(again)]


async def _calibrate_tolerance(endpoint: Endpoint, transport: Transport) -> float:
    """Runs short prompts cold, cached and batched. They differ in all but their last token."""
    length = min(_CALIBRATION_PROMPT_TOKENS, (endpoint.adapter.limit or 2**20) // 2)
    requests = [
        PlannedRequest(
            [(stream, 0, length - 1), (0, length - 1, length)], _CALIBRATION_OUTPUT_TOKENS
        )
        for stream in range(1, _CALIBRATION_PROMPT_COUNT + 1)
    ]
    batch, cold, cached = Batch(requests, endpoint.get_format()), [], []
    for request in requests:
        cold += await _play_again(transport, batch, [request], is_cached=True)
        cached += await _play_again(transport, batch, [request], is_cached=True)
    batched = await _play_again(transport, batch, requests, is_cached=False)
    contrast = statistics.median(itertools.starmap(_get_distance, itertools.combinations(cold, 2)))
    noises = [statistics.median(map(_get_distance, cold, repeats)) for repeats in (cached, batched)]
    # A path whose repeats differ like other prompts is faulty, and must not widen the tolerance.
    noise = max((each for each in noises if each < contrast / 2), default=max(noises))
    return max(_MIN_TOLERANCE, _CONTRAST_FRACTION * contrast, _NOISE_FACTOR * noise)


def _get_distance(first: Completion, second: Completion) -> float:
    return max(measure_distances(first, second), default=0)
