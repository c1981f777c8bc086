"""What shrinking learned about a failing case."""

from typing import Literal

from pydantic import Field, JsonValue

from stallscope.reports.schema.record import Label, Record, Seconds, Text
from stallscope.reports.schema.verdicts import Cause, Verdict


class Trial(Record):
    tokens: int
    request_count: int | None = Field(default=None, description="For a trace")
    change: Label = Field(default="", description="What differs from the case, besides length")
    verdict: Verdict
    cause: Cause | None = None
    same_failure: bool
    seconds: Seconds


class Factor(Record):
    change: Label
    avoids_failure: bool


class Minimal(Record):
    outcome: Literal["exact", "approximate", "flaky", "not_reproduced"]
    summary: Text
    tokens: int | None = Field(default=None, description="The first length that fails")
    passes_at: int | None = None
    failure_rate: float | None = None
    monotonic: bool | None = Field(default=None, description="Whether longer trials all failed")
    sits_on: list[Text] = Field(default_factory=list, description="Limits at the boundary")
    factors: list[Factor] = Field(default_factory=list)
    trials: list[Trial] = Field(default_factory=list)
    scenario: Label | None = Field(default=None, description="A path within the run directory")
    requests: list[dict[str, JsonValue]] | None = Field(
        default=None, description="The shrunk trace, in the form of a scenario's `requests`"
    )
