"""report.json. docs/report.schema.json is generated from this file."""

from collections import Counter
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from stallscope.reports.schema.errors import ErrorDetail
from stallscope.reports.schema.evidence import Evidence
from stallscope.reports.schema.record import CaseId, Label, Record, Seconds, Text, Version
from stallscope.reports.schema.requests import Latency
from stallscope.reports.schema.server import ServerEnvironment
from stallscope.reports.schema.shrinking import Minimal
from stallscope.reports.schema.verdicts import (
    FINDINGS,
    UNDECIDED,
    Cause,
    ExitCode,
    Verdict,
    get_exit_code,
)

SCHEMA_VERSION = 1
Origin = Literal["planned", "monitor", "fuzz"]
_EMPTY_SUMMARIES = {"planned": "no cases", "monitor": "no incidents", "fuzz": "no findings"}


class Location(Record):
    summary: Text
    layer: int | None = None
    kernel: Text | None = None
    query_rows: tuple[int, int] | None = Field(default=None, description="First and last")
    kv_tiles: tuple[int, int] | None = Field(default=None, description="First and last")
    source: Text | None = Field(default=None, description="A function, file and line")
    rank: int | None = None


class Slowdown(Record):
    """The longest interval without progress that missed its prediction and then ended."""

    seconds: Seconds
    predicted_seconds: Seconds

    @property
    def description(self) -> str:
        return (
            f"one step took {self.seconds:.1f} s, against {self.predicted_seconds:.2g} s predicted"
        )


class Diagnosis(Record):
    """What a detector concludes from a timeline alone."""

    verdict: Verdict
    cause: Cause | None = None
    summary: Text
    location: Location | None = None
    detect_seconds: Seconds | None = Field(default=None, description="Last progress to verdict")
    why: list[Text] = Field(default_factory=list, description="Why this cause")
    not_slow: list[Text] = Field(default_factory=list, description="What ruled out slow work")
    provisional: bool = Field(
        default=False, description="A snapshot of work that was still running"
    )
    by_timeout: bool = Field(default=False, description="A hang that rests on a timeout alone")
    slowdown: Slowdown | None = None
    error: ErrorDetail | None = Field(default=None, description="Of a crash or a rejection")

    @property
    def label(self) -> str:
        return f"{self.verdict} ({self.cause})" if self.cause else self.verdict


class Check(Record):
    """Errors are relative, and null where the output was not a number."""

    rows: int
    worst_error: float | None
    compared_with: Label | None = None
    worst_mode_difference: float | None = None
    last_accurate_row: int | None = Field(
        default=None,
        description="The last checked row before the first wrong one with only rounding error",
    )
    is_abrupt: bool | None = Field(
        default=None,
        description="Whether the error jumps at the first wrong row, or grows gradually",
    )


class CaseResult(Diagnosis):
    """A target's result for one case."""

    seconds: Seconds = 0
    phase_seconds: dict[Label, Seconds] = Field(
        default_factory=dict, description="`step` is the work itself, without compiles or checks"
    )
    longest_silence: Seconds | None = Field(default=None, description="While stepping")
    excused_seconds: Seconds = Field(default=0, description="When the target could not run")
    cpu_wait_seconds: Seconds | None = Field(
        default=None, description="When its main thread was ready to run and had no core"
    )
    shared_gpu: bool = Field(default=False, description="Another process was seen on its GPU")
    release_seconds: Seconds | None = Field(
        default=None, description="From the verdict to saved evidence and a free device"
    )
    device: Text | None = Field(default=None, description="Its model name")
    check: Check | None = None
    attention_kernels: list[Label] = Field(default_factory=list, description="Those that ran")
    coverage: SkipJsonSchema[frozenset[str]] = Field(default=frozenset(), exclude=True)
    """Scheduler states that the case reached. They guide the fuzzer, and are not saved."""
    ended_request_indices: SkipJsonSchema[frozenset[int] | None] = Field(default=None, exclude=True)
    """A server's requests that ended before the verdict. They shape reproduce.py."""
    reused_tokens: int | None = None
    latency: Latency | None = Field(default=None, description="On a server")
    next_steps: list[Text] = Field(default_factory=list)
    evidence: Evidence | None = None


class CaseIdentity(Record):
    id: CaseId = Field(description="Stable across runs")
    scenario: Label
    model: Label | None = None
    mode: Label | None = None
    tokens: int | None = None
    rerun: Text
    origin: Origin = Field(default="planned", description="Only a planned case recurs under its id")


class CaseReport(CaseResult, CaseIdentity):
    minimal: Minimal | None = None


class Environment(Record):
    target: Literal["engine", "server", "command"]
    device: Literal["cpu", "cuda"] | None = Field(default=None, description="Null if not known")
    device_name: Text | None = None
    platform: Text
    cpu_cores: int
    versions: dict[Label, Version]
    variables: dict[Label, Text]
    server: ServerEnvironment | None = None


class Report(Record):
    schema_version: Literal[1] = 1
    state: Literal["running", "finished", "interrupted"] = "running"
    started: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    seconds: Seconds = 0
    command: Text
    origin: Origin = "planned"
    notes: list[Text] = Field(default_factory=list)
    shard: tuple[int, int] | None = Field(default=None, description="I of N, from 1")
    plan_id: Label | None = Field(default=None, description="The same for all shards of a run")
    missing_shards: list[int] = Field(
        default_factory=list, description="Of a merged run; `planned` does not count their cases"
    )
    planned: int = Field(description="The number of cases in the finished run")
    environment: Environment
    cases: list[CaseReport] = Field(default_factory=list)

    @property
    def findings(self) -> list[CaseReport]:
        return [case for case in self.cases if case.verdict in FINDINGS]

    @property
    def undecided(self) -> list[CaseReport]:
        return [case for case in self.cases if case.verdict in UNDECIDED]

    @property
    def has_all_cases(self) -> bool:
        return len(self.cases) >= self.planned and not self.missing_shards

    @property
    def exit_code(self) -> ExitCode:
        if self.origin != "planned" and not self.cases and self.is_complete:
            return ExitCode.NOTHING_FOUND
        return get_exit_code((case.verdict for case in self.cases), self.has_all_cases)

    @property
    def is_complete(self) -> bool:
        """A monitor has no planned end, so its report is complete in any state."""
        return self.has_all_cases and (self.state == "finished" or self.origin == "monitor")

    @property
    def verdict_summary(self) -> str:
        counts = Counter(case.verdict for case in self.cases)
        parts = [f"{count:,} {verdict}" for verdict, count in counts.most_common()]
        if self.planned > len(self.cases):
            parts.append(f"{self.planned - len(self.cases):,} not run")
        if missing := len(self.missing_shards):
            parts.append(f"{missing:,} shard{'s' * (missing > 1)} missing")
        return ", ".join(parts) or _EMPTY_SUMMARIES[self.origin]
