"""A case is one length in one mode, or one trace."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import model_validator

from stallscope.scenarios.errors import InputError
from stallscope.scenarios.schema import Mode, Scenario, Settings
from stallscope.scenarios.strict import Length, validate_input
from stallscope.scenarios.traces import (
    SharedPrefix,
    Trace,
    TraceRequest,
    expand_counts,
    get_longest_prompt,
)

DEFAULT_CHUNK = 8192
MAX_INCREMENTAL_REQUESTS = 2**19


class Case(Settings):
    scenario: str
    mode: Mode
    tokens: Length
    """In the mode `trace`, the longest prompt."""

    @model_validator(mode="after")
    def _validate_tokens_or_requests(self) -> Self:
        self._validate_workload((self.tokens,), (self.mode,))
        return self

    @property
    def id(self) -> str:
        return f"{self.scenario}-{self.model.name}-{self.mode}-{self.tokens}"

    @property
    def skip_reason(self) -> str | None:
        """Why no device can run the case, or None."""
        is_one_pass = self.mode in ("single", "trace") and not any(
            request.output_tokens or request.prefix for request in self.requests
        )
        if not self.model.causal and not is_one_pass:
            return f"{self.model.name} is bidirectional, so it runs in one pass only"
        if self.engine.max_length and max(self.own_lengths) > self.engine.max_length:
            return f"longer than the scenario's max_length of {self.engine.max_length:,}"
        request_count = self.concurrency * self.tokens // self.engine.increment
        if self.mode == "incremental" and request_count > MAX_INCREMENTAL_REQUESTS:
            return (
                f"an increment of {self.engine.increment:,} makes {request_count:,} requests; "
                f"the limit is {MAX_INCREMENTAL_REQUESTS:,}"
            )
        return None

    @property
    def own_lengths(self) -> list[int]:
        """The final length of each request but the neighbours. An incremental chain counts once."""
        lengths = [request.final_length for request in self.requests for _ in range(request.count)]
        return (lengths or [self.tokens]) * self.concurrency

    @property
    def request_lengths(self) -> list[int]:
        """`own_lengths`, then the final length of each neighbour."""
        decodes = self.model.causal
        others = (each.tokens + each.decode_tokens * decodes for each in self.engine.neighbours)
        return [*self.own_lengths, *others]

    @property
    def block_size(self) -> int:
        """`engine.block_size`, enlarged if necessary for a block to hold a recurrent state."""
        return self.model.align_block_size(self.engine.block_size, self.engine.tensor_parallel)

    @property
    def first_query(self) -> int:
        """Positions below it are written to the cache, but their attention is not computed."""
        return max(self.tokens - self.engine.decode_tokens, 0) if self.mode == "decode" else 0

    @property
    def step_tokens(self) -> int:
        """The maximum number of tokens in one engine step."""
        total_tokens = sum(self.request_lengths)
        if not self.model.causal:
            return total_tokens
        budget = self.engine.token_budget
        if self.mode == "chunked":
            return min(budget or DEFAULT_CHUNK, -(-self.tokens // 2))
        if self.mode in ("decode", "trace"):
            return min(budget or DEFAULT_CHUNK, total_tokens)
        if self.mode == "incremental":
            # Only whole blocks are reused, so a request also recomputes the last partial one.
            block_size = self.block_size
            recomputed = block_size if self.engine.increment % block_size else 0
            extension = self.concurrency * (self.engine.increment + recomputed)
            extension += len(self.engine.neighbours)
            return min(budget or extension, total_tokens)
        return min(budget or total_tokens, total_tokens)

    def build_trace(self) -> Trace:
        """Every request, with `count` 1: the neighbours, then each concurrent copy of the case.

        The modes, `neighbours` and `concurrency` are short forms of this trace.
        """
        is_causal = self.model.causal
        trace = [
            TraceRequest(tokens=neighbour.tokens, output_tokens=neighbour.decode_tokens * is_causal)
            for neighbour in self.engine.neighbours
        ]
        after_neighbours = {"start_after": tuple(range(len(trace))), "start_on": "first_token"}
        waits_for_neighbours = is_causal and bool(trace)
        own_requests = self.requests or self._build_mode_requests()
        for _ in range(self.concurrency):
            trace += [
                request.model_copy(update=after_neighbours)
                if waits_for_neighbours and not request.start_after
                else request
                for request in expand_counts(own_requests, first_index=len(trace))
            ]
        return tuple(trace)

    def _build_mode_requests(self) -> Trace:
        if self.mode == "decode":
            prompt_length = max(self.first_query, 1)
            return (TraceRequest(tokens=prompt_length, output_tokens=self.tokens - prompt_length),)
        increment = self.engine.increment if self.mode == "incremental" else self.tokens
        lengths = [*range(increment, self.tokens, increment), self.tokens]
        extensions = (
            TraceRequest.model_construct(
                tokens=length,
                start_after=(index,),
                prefix=SharedPrefix.model_construct(request=index, tokens=lengths[index]),
            )
            for index, length in enumerate(lengths[1:])
        )
        return (TraceRequest(tokens=lengths[0]), *extensions)


_CASE_FIELDS = set(Case.model_fields)


def make_case(settings: Settings, scenario: str, mode: Mode, tokens: int) -> Case:
    """Skips validation and shares the field objects, because a scenario may have 40,000 cases."""
    shared = {name: getattr(settings, name) for name in Settings.model_fields}
    return Case.model_construct(_CASE_FIELDS, scenario=scenario, mode=mode, tokens=tokens, **shared)


def make_trace_case(
    settings: Settings, scenario: str, requests: Iterable[TraceRequest | Mapping[str, Any]]
) -> Case:
    """A case whose whole trace is `requests`. Raises `InputError` if they are invalid.

    `neighbours` and `concurrency` are reset, so `make_trace_case(case, name, case.build_trace())`
    sends the same requests as `case`.
    """
    fields = {name: getattr(settings, name) for name in Settings.model_fields}
    fields["engine"] = settings.engine.model_copy(update={"neighbours": ()})
    trace_settings = validate_input(
        Settings, fields | {"requests": tuple(requests), "concurrency": 1}, scenario
    )
    if not trace_settings.requests:
        raise InputError(f"{scenario}: requests: a trace needs at least one request")
    return make_case(trace_settings, scenario, "trace", get_longest_prompt(trace_settings.requests))


def expand_scenario(scenario: Scenario) -> list[Case]:
    """Ordered by length, with the modes of one length adjacent so that the oracle compares them."""
    return [
        make_case(scenario, scenario.name, mode, tokens)
        for tokens in sorted(set(scenario.tokens))
        for mode in dict.fromkeys(scenario.modes)
    ]
