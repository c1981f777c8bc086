"""The requests of a case, without their text or token ids."""

from typing import Literal

from pydantic import Field

from stallscope.reports.schema.record import Record, Seconds


class RequestSpan(Record):
    """Times are on the clock of `Evidence.series`, and negative before its first point."""

    index: int
    prompt_tokens: int
    max_output_tokens: int | None = None
    computed_tokens: int | None = None
    output_tokens: int = 0
    state: Literal["waiting", "running", "finished", "cancelled", "failed"]
    stuck: bool = Field(default=False, description="The diagnosis is about this request")
    start_seconds: Seconds
    admitted_seconds: Seconds | None = None
    first_token_seconds: Seconds | None = None
    end_seconds: Seconds | None = None
    prefix_request: int | None = Field(
        default=None, description="The index of an earlier request that shares `prefix_tokens`"
    )
    prefix_tokens: int = 0


class Latency(Record):
    """Medians over a case's requests, measured by the client."""

    first_token_seconds: Seconds | None = Field(default=None, description="From sending a request")
    decode_tokens_per_second: float | None = None
    decode_tokens: int = Field(default=0, description="The tokens that the rate was measured over")
