"""Request traces: the schema of a scenario's `requests`, its limits, and its expansion."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, field_serializer, model_validator

from stallscope.scenarios.lengths import K, format_length, parse_length, split_list
from stallscope.scenarios.strict import Length, StrictModel

MAX_REQUESTS = 4096
MAX_TRACE_TOKENS = 64 * K * K
MAX_DELAY_SECONDS = 86_400

Seconds = Annotated[float, Field(ge=0, le=MAX_DELAY_SECONDS)]
TokenCount = Annotated[int, BeforeValidator(lambda value: parse_length(value, minimum=0))]
RequestIndices = Annotated[
    tuple[NonNegativeInt, ...], BeforeValidator(split_list), Field(max_length=MAX_REQUESTS)
]


class SharedPrefix(StrictModel):
    """The first `tokens` tokens of the prompt are those of the prompt of `request`."""

    request: NonNegativeInt
    tokens: Length


class TraceRequest(StrictModel):
    """One entry of `requests`. Indices are zero-based and refer to earlier entries."""

    tokens: Length
    """The prompt length, including any shared prefix."""
    output_tokens: TokenCount = 0
    """Decode steps after the prefill."""
    start_seconds: Seconds = 0
    """The delay from the start of the trace, or from the moment that `start_after` is met."""
    start_after: RequestIndices = Field(default=(), exclude_if=lambda indices: not indices)
    start_on: Literal["end", "first_token"] = "end"
    """What every request in `start_after` must have reached. An end also meets `first_token`."""
    prefix: SharedPrefix | None = None
    cancel_after_seconds: Seconds | None = None
    """Measured from the start of this request."""
    cancel_after_output_tokens: Length | None = None
    count: int = Field(default=1, ge=1, le=MAX_REQUESTS)
    interval_seconds: Seconds = 0
    """The delay between the starts of consecutive copies."""

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        if self.prefix and self.prefix.tokens > self.tokens:
            raise ValueError(
                f"prefix.tokens ({self.prefix.tokens:,}) exceeds tokens ({self.tokens:,})"
            )
        if (limit := self.cancel_after_output_tokens) and limit >= self.output_tokens:
            raise ValueError(
                f"cancel_after_output_tokens ({limit:,}) must be less than "
                f"output_tokens ({self.output_tokens:,})"
            )
        if self.start_seconds + (self.count - 1) * self.interval_seconds > MAX_DELAY_SECONDS:
            raise ValueError(f"the last copy starts after the limit of {MAX_DELAY_SECONDS:,} s")
        return self

    @field_serializer("start_after")
    def _serialize_start_after(self, indices: tuple[int, ...]) -> int | list[int]:
        return indices[0] if len(indices) == 1 else list(indices)

    @property
    def final_length(self) -> int:
        return self.tokens + self.output_tokens

    @property
    def completion_tokens(self) -> int:
        """The `max_tokens` to send to a server, which generates at least one token."""
        return max(self.output_tokens, 1)


Trace = tuple[TraceRequest, ...]


class TokenSegment(NamedTuple):
    """Positions [start, stop) of a request hold the same positions of token stream `stream`."""

    stream: int
    start: int
    stop: int


def get_longest_prompt(requests: Iterable[TraceRequest]) -> int:
    return max(request.tokens for request in requests)


def validate_trace_size(request_count: int, token_count: int) -> None:
    if request_count > MAX_REQUESTS:
        raise ValueError(f"{request_count:,} requests exceed the limit of {MAX_REQUESTS:,}")
    if token_count > MAX_TRACE_TOKENS:
        raise ValueError(
            f"{token_count:,} prompt and output tokens exceed the limit of {MAX_TRACE_TOKENS:,}"
        )


def validate_trace(requests: Sequence[TraceRequest]) -> None:
    """Raises `ValueError` for an invalid reference between entries, or an exceeded limit."""
    validate_trace_size(
        sum(request.count for request in requests),
        sum(request.count * request.final_length for request in requests),
    )
    for index, request in enumerate(requests):
        prefix = request.prefix
        references = {"start_after": max(request.start_after, default=-1)}
        references["prefix.request"] = prefix.request if prefix else -1
        for key, target in references.items():
            if target >= index:
                raise ValueError(
                    f"request {index} has {key}: {target}, which is not an earlier request "
                    "(indices start at 0)"
                )
        if prefix and prefix.tokens > (available := requests[prefix.request].tokens):
            raise ValueError(
                f"request {index} has prefix.tokens: {format_length(prefix.tokens)}, but the "
                f"prompt of request {prefix.request} has {format_length(available)} tokens"
            )


def expand_counts(requests: Iterable[TraceRequest], first_index: int = 0) -> Trace:
    """One entry for each request, with references renumbered from `first_index`.

    `start_after` waits for every copy of an entry, and `prefix` is taken from its first copy.
    """
    expanded: list[TraceRequest] = []
    copies: list[range] = []
    for request in requests:
        start = first_index + len(expanded)
        copies.append(range(start, start + request.count))
        prefix = request.prefix
        shared_fields = {
            "count": 1,
            "interval_seconds": 0.0,
            "start_after": tuple(
                index for entry in sorted(set(request.start_after)) for index in copies[entry]
            ),
            "prefix": prefix and prefix.model_copy(update={"request": copies[prefix.request][0]}),
        }
        for copy_index in range(request.count):
            delay = round(request.start_seconds + copy_index * request.interval_seconds, 9)
            expanded.append(request.model_copy(update=shared_fields | {"start_seconds": delay}))
    return tuple(expanded)


def resolve_token_segments(trace: Trace) -> list[tuple[TokenSegment, ...]]:
    """For each request of an expanded trace, the segments that cover [0, final_length).

    Two requests have the same token at a position if and only if they have the same stream there,
    and then they also share every earlier position. Streams are numbered from 0 in order of first
    use. A prompt that extends the whole of a stream continues it, so a chain of growing prompts
    has one segment each.
    """
    resolved: list[tuple[TokenSegment, ...]] = []
    stream_lengths: list[int] = []
    for request in trace:
        shared_length = request.prefix.tokens if request.prefix else 0
        segments = [
            segment if segment.stop <= shared_length else segment._replace(stop=shared_length)
            for segment in (resolved[request.prefix.request] if request.prefix else ())
            if segment.start < shared_length
        ]
        if segments and stream_lengths[segments[-1].stream] == shared_length:
            segments[-1] = segments[-1]._replace(stop=request.final_length)
            stream_lengths[segments[-1].stream] = request.final_length
        elif request.final_length > shared_length:
            segments.append(TokenSegment(len(stream_lengths), shared_length, request.final_length))
            stream_lengths.append(request.final_length)
        resolved.append(tuple(segments))
    return resolved
