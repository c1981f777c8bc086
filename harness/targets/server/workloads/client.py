"""Sends one workload, and summarises its responses."""

import re
import statistics
import time
from typing import Any

from stallscope.harness.targets.server.workloads.endpoint import Endpoint
from stallscope.harness.targets.server.workloads.negotiation import negotiate_format
from stallscope.harness.targets.server.workloads.output_comparison import compare_outputs
from stallscope.harness.targets.server.workloads.output_diagnosis import find_usage_problem
from stallscope.harness.targets.server.workloads.records import (
    OutputDefect,
    RequestProgress,
    RequestUsage,
    WorkloadResult,
)
from stallscope.harness.targets.server.workloads.transport import (
    Batch,
    RequestFailedError,
    RequestState,
    Transport,
)
from stallscope.harness.targets.server.workloads.workload import Workload
from stallscope.reports.schema.report import CaseResult, Check
from stallscope.reports.schema.requests import Latency, RequestSpan

_MAX_SPANS = 512
_APPROXIMATE_LENGTH_FRACTION = 0.1
# Python's and Go's JSON encoders fail on NaN, so the server returns their error instead.
_NON_FINITE_ERROR = re.compile(r"not JSON compliant|json: unsupported value: (NaN|[+-]?Inf)")


class WorkloadClient:
    """`send` runs on the connection's thread; the other methods may be called from any."""

    def __init__(self, endpoint: Endpoint, workload: Workload) -> None:
        self.request_seconds = 0.0
        """From the first request to the last response, without the repeats that compare output."""
        self._endpoint, self._workload = endpoint, workload
        self._transport = Transport(endpoint)
        self._states: list[RequestState] = []
        self._result = WorkloadResult(kind="finished")
        self._created = time.monotonic()

    @property
    def saw_prefill_events(self) -> bool:
        return self._transport.has_prefill_events

    def get_progress(self) -> RequestProgress:
        return self._transport.get_progress()

    async def send(self) -> WorkloadResult:
        endpoint, result = self._endpoint, self._result
        endpoint.failed_comparison = None
        try:
            if not endpoint.request_format:
                endpoint.request_format = await negotiate_format(endpoint, self._transport)
            for _ in range(self._workload.repeats):
                await self._send_round()
                if result.defect or endpoint.failed_comparison:
                    break
        except RequestFailedError as failure:
            if endpoint.add_retry_options(failure.result.message):
                self._result, self.request_seconds = WorkloadResult(kind="finished"), 0
                return await self.send()
            if not _NON_FINITE_ERROR.search(failure.result.message):
                return failure.result
            length = self.get_progress().prompt_tokens
            result.defect = OutputDefect(kind="non_finite", prompt_tokens=length, max_tokens=1)
        return result

    def annotate_result(self, result: CaseResult) -> None:
        """Adds the latency, the output check and the ended requests."""
        result.ended_request_indices = frozenset(s.index for s in self._states if s.ended)
        finished = [state for state in self._states if state.completion.finish_reason]
        if result.verdict == "pass" and finished:
            result.latency = _measure_latency(finished)
        if comparison := self._result.comparison:
            result.check = Check(rows=self._result.compared_count, worst_error=comparison.distance)
        if result.verdict == "mismatch":
            result.check = result.check or Check(rows=0, worst_error=None)
            result.check.is_abrupt = (
                not comparison or comparison.distance > 2 * comparison.tolerance
            )

    def get_request_spans(self, is_stalled: bool) -> list[RequestSpan]:
        """The latest round's requests. With `is_stalled`, the open ones are marked as stuck."""
        states = self._states.copy()
        kept = sorted(states, key=lambda state: (state.ended is None, state.number))[-_MAX_SPANS:]
        return [self._make_span(state, is_stalled) for state in sorted(kept, key=lambda s: s.index)]

    async def _send_round(self) -> None:
        workload, endpoint, result = self._workload, self._endpoint, self._result
        reuses_cache = any(request.shared_tokens for request in workload.requests)
        batch = Batch(
            workload.requests, endpoint.get_format(), workload.seed, reuses_cache=reuses_cache
        )
        self._states = batch.states
        await self._transport.play_batch(batch)
        self.request_seconds += time.monotonic() - batch.states[0].started
        is_sequential = workload.is_sequential
        for state in batch.states:
            if not state.is_cancelled:
                self._check_response(state, is_sequential)
        if workload.compares_output is False or result.defect or result.doubtful:
            return
        for comparison in await compare_outputs(
            endpoint, self._transport, batch, bool(workload.compares_output)
        ):
            result.compared_count += 1
            is_failed = comparison.distance > comparison.tolerance
            if (
                is_failed
                or not result.comparison
                or comparison.distance > result.comparison.distance
            ):
                result.comparison = comparison
            endpoint.failed_comparison = comparison if is_failed else None

    def _check_response(self, state: RequestState, is_sequential: bool) -> None:
        endpoint, result = self._endpoint, self._result
        request, completion, request_format = state.request, state.completion, endpoint.get_format()
        usage = self._read_usage(state, is_sequential)
        defect: Any = completion.defect
        if usage.generated == 0 and request_format.cold_options.get("ignore_eos"):
            defect = defect or "empty"
        if defect and not result.defect:
            result.defect = OutputDefect(
                kind=defect, prompt_tokens=request.prompt_tokens, max_tokens=request.output_tokens
            )
        if not result.doubtful and find_usage_problem(usage):
            result.doubtful = usage
        if self._workload.requires_reuse:
            result.offered_tokens = max(result.offered_tokens, request.shared_tokens)
        if usage.cached is not None:
            result.reused_tokens = (result.reused_tokens or 0) + usage.cached
        if request_format.text_units and usage.counted_prompt:
            result.reached_tokens = max(result.reached_tokens or 0, usage.counted_prompt)
        result.has_checked_output |= bool(completion.choices or completion.embedding)
        if not request.shared_tokens:
            endpoint.longest_cold_prompt = max(endpoint.longest_cold_prompt, request.prompt_tokens)

    def _read_usage(self, state: RequestState, is_sequential: bool) -> RequestUsage:
        request, completion, endpoint = state.request, state.completion, self._endpoint
        overhead, length = endpoint.get_format().overhead_tokens, request.prompt_tokens
        generated = completion.get_count("completion_tokens")
        if (
            generated is None
            and not completion.has_content
            and completion.finish_reason != "length"
        ):
            generated = 0
        approximation = (
            0 if endpoint.has_exact_lengths else _APPROXIMATE_LENGTH_FRACTION * length + 4
        )
        return RequestUsage(
            prompt_tokens=max(length, overhead + 1),
            max_tokens=request.output_tokens,
            # A concurrent request may find a later one's prefix, or its own after a preemption.
            shared_tokens=overhead + (request.shared_tokens if is_sequential else length),
            length_tolerance=1 + int(approximation),
            counted_prompt=completion.get_count("prompt_tokens"),
            generated=None if completion.embedding else generated,
            cached=completion.get_count("cached_tokens"),
        )

    def _make_span(self, state: RequestState, is_stalled: bool) -> RequestSpan:
        def to_seconds(moment: float | None) -> float | None:
            return None if moment is None else moment - self._created

        span = RequestSpan(
            index=state.index,
            prompt_tokens=state.request.prompt_tokens,
            max_output_tokens=state.request.output_tokens,
            computed_tokens=state.prefilled or None,
            output_tokens=state.generated,
            state="running" if state.prefilled else "waiting",
            stuck=is_stalled and state.ended is None,
            start_seconds=state.started - self._created,
            first_token_seconds=to_seconds(state.first_token_at),
            end_seconds=to_seconds(state.ended),
            prefix_tokens=state.request.shared_tokens,
        )
        if state.ended is not None:
            is_finished = bool(state.completion.finish_reason)
            span.state = (
                "cancelled" if state.is_cancelled else "finished" if is_finished else "failed"
            )
        return span


def _measure_latency(states: list[RequestState]) -> Latency:
    waits = [state.first_token_at - state.started for state in states if state.first_token_at]
    decodes = [
        (state.generated - 1, state.ended - state.first_token_at)
        for state in states
        if state.generated > 1 and state.ended and state.first_token_at
    ]
    return Latency(
        first_token_seconds=statistics.median(waits) if waits else None,
        decode_tokens_per_second=statistics.median(n / seconds for n, seconds in decodes)
        if decodes
        else None,
        decode_tokens=sum(count for count, _ in decodes),
    )
