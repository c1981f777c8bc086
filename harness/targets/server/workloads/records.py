"""What a workload contributes to a server's timeline."""

from typing import Literal

from pydantic import AliasChoices, Field

from stallscope.reports.schema.record import Record, Text


class RequestProgress(Record):
    """Our own requests. `number` to `generated` describe the oldest open one, or else the last."""

    number: int = 0
    """From 1, in the order of sending."""
    prompt_tokens: int = 0
    begun: bool = False
    """Its stream has had an event, so it is not in a queue."""
    prefilled: int = 0
    generated: int = 0
    done: int = 0
    """Tokens that all streams of the case have reported as finished."""
    started_count: int = 0
    active_count: int | None = None
    """0 while a trace is between requests. None in timelines of version 0.1.0."""


class RequestUsage(Record):
    """One request as it was sent, and as the server counted it. None where it gave no count."""

    prompt_tokens: int
    max_tokens: int = Field(validation_alias=AliasChoices("max_tokens", "wanted_tokens"))
    shared_tokens: int
    """The longest prefix that the server may have cached."""
    length_tolerance: int = 1
    """A server may add a start token, and a text prompt's length may be approximate."""
    counted_prompt: int | None = None
    generated: int | None = None
    cached: int | None = None


class OutputDefect(Record):
    kind: Literal["non_finite", "overrun", "empty"]
    prompt_tokens: int
    max_tokens: int


class OutputComparison(Record):
    """One request's output against a repeat of that request alone."""

    request: int
    prompt_tokens: int
    is_cached: bool
    """The repeat took its prompt from the cache. Otherwise it was cold."""
    was_batched: bool
    position: int
    distance: float
    tolerance: float


class WorkloadResult(Record):
    kind: Literal["finished", "status", "stream_error", "broken", "unreachable", "nonsense"]
    status: int | None = None
    message: Text = ""
    server_gone: bool = False
    """Asked after the connection broke, it did not answer as a healthy server does."""
    returncode: int | None = None
    doubtful: RequestUsage | None = None
    """The first request that was not served as it was sent."""
    offered_tokens: int = 0
    """The longest prefix that had to be reused."""
    reused_tokens: int | None = None
    defect: OutputDefect | None = None
    comparison: OutputComparison | None = None
    """The one whose distance is highest."""
    compared_count: int = 0
    has_checked_output: bool = False
    """The server returned logprobs or an embedding."""
    reached_tokens: int | None = None
    """The longest prompt as the server counted it, where it was sent as text."""
