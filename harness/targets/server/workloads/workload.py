"""The requests that a case sends to a server."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from stallscope.harness.targets.server.workloads.portable.prompts import PlannedRequest
from stallscope.scenarios.cases import Case
from stallscope.scenarios.traces import TokenSegment, TraceRequest, resolve_token_segments


@dataclass(frozen=True)
class Workload:
    requests: Sequence[PlannedRequest]
    seed: int = 0
    repeats: int = 1
    requires_reuse: bool = False
    """It tests nothing unless the server reuses a cached prefix."""
    compares_output: bool | None = False
    """Whether requests are repeated to compare their output. None repeats those that are safe."""

    @classmethod
    def create_cold(cls, tokens: int, output_tokens: int = 1) -> Self:
        return cls([PlannedRequest([(0, 0, tokens)], output_tokens)])

    @classmethod
    def from_case(cls, case: Case, compares_output: bool | None = None) -> Self:
        trace = case.build_trace()
        requests = list(map(_plan_request, trace, resolve_token_segments(trace)))
        return cls(requests, case.seed, case.repeats, case.mode == "incremental", compares_output)

    @property
    def longest_prompt(self) -> int:
        return max(request.prompt_tokens for request in self.requests)

    @property
    def is_sequential(self) -> bool:
        """Each request starts after the one before it has ended."""
        return all(
            index in request.start_after and request.start_on == "end"
            for index, request in enumerate(self.requests[1:])
        )


def _plan_request(request: TraceRequest, segments: Sequence[TokenSegment]) -> PlannedRequest:
    return PlannedRequest(
        [
            (stream, start, min(stop, request.tokens))
            for stream, start, stop in segments
            if start < request.tokens
        ],
        request.completion_tokens,
        request.prefix.tokens if request.prefix else 0,
        request.start_seconds,
        request.start_after,
        request.start_on,
        request.cancel_after_seconds,
        request.cancel_after_output_tokens,
    )
