"""What the runner, the shrinker and the fuzzer require of a target."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any, Self

from stallscope.harness.watchdog.monitor import monitor_session
from stallscope.harness.watchdog.samples import TimeoutPolicy
from stallscope.harness.watchdog.session import Session
from stallscope.reports.schema.report import CaseResult, Environment
from stallscope.scenarios.cases import Case
from stallscope.scenarios.schema import Settings


@dataclass(frozen=True)
class TargetConfig:
    """As the user gave it, secrets included: it is never saved in this form."""

    device: str = "auto"
    url: str | None = None
    pid: int | None = None
    serve: str | None = None
    api: str | None = None
    """completions, chat or embeddings. By default it follows from the path of `url`."""
    served_model: str | None = None


@dataclass(frozen=True)
class TargetCapabilities:
    applies_engine_settings: bool = False
    """A case's geometry, pools, token budget and `cpu` section take effect, and can be varied."""
    needs_health_check: bool = False
    """A failure may have broken its device, which is then tested before the next case."""
    keeps_state: bool = False
    """A case can affect later ones, through caches and leaks."""
    can_restart: bool = False
    """`restart` is available, because stallscope started the server."""


@dataclass(frozen=True)
class TargetLimits:
    """In tokens. A limit that the target does not state is None or empty."""

    max_request_tokens: int | None = None
    """The greatest sum of prompt and output that it accepts."""
    block_tokens: int | None = None
    chunk_tokens: int | None = None
    """The token budget of one step."""
    window_tokens: tuple[int, ...] = ()
    pool_tokens: tuple[int, ...] = ()
    """The capacity of each KV pool."""
    max_running_requests: int | None = None
    max_running_tokens: int | None = None
    """If running requests exceed this in all, it may fail them by design, and not queue them."""


@dataclass(frozen=True)
class CaseContext:
    directory: Path
    """For the timeline."""
    report_activity: Callable[[str], None] = lambda text: None
    """Called at each sample with a short description for the user."""
    save_result: Callable[[CaseResult], None] = lambda result: None
    """Called with each provisional result, and with the final one before anything is killed."""
    collects_evidence: bool = True
    """False where only the verdict is needed."""
    compares_output: bool | None = None
    """Whether a server's requests are repeated to compare their output. None skips only a cold
    repeat that is longer than any cold prompt that the server has answered."""
    timeouts: TimeoutPolicy = field(default_factory=TimeoutPolicy)
    cancellation: Event = field(default_factory=Event)


class Target(ABC):
    environment: Environment
    capabilities: TargetCapabilities

    def adapt_cases(self, cases: list[Case]) -> list[Case]:
        """The cases to run in place of one scenario's `cases`, which share their settings."""
        return cases

    @abstractmethod
    def run_case(self, case: Case, context: CaseContext) -> CaseResult:
        """Leaves the target ready for another case, whatever this one did to it."""

    def read_limits(self, settings: Settings) -> TargetLimits:
        """The limits that apply to cases with `settings`."""
        return TargetLimits()

    def estimate_prefill_seconds(self, tokens: int) -> float:
        """For one prompt alone, on the clock of a trace's delays."""
        return tokens / 20_000

    def read_idle_kv_usage(self) -> float | None:
        """The fraction of KV blocks in use. None if it is unknown, or any request is open."""
        return None

    def reset_state(self, context: CaseContext) -> None:  # noqa: B027
        """Waits until our earlier requests have drained."""

    def restart(self, context: CaseContext, extra_flags: str = "") -> None:
        """Starts the server again, with `extra_flags` after its command. Raises `TargetError`."""
        raise NotImplementedError

    def list_flag_variations(self) -> list[str]:
        """The default values of `extra_flags`, for `shrink --vary`."""
        return []

    def predict_boundary(self) -> int | None:
        """The shortest prompt that is predicted to fail, after an admission stall."""
        return None

    def build_reproducer(self, case: Case, failure: CaseResult) -> str | None:
        """The text of a reproduce.py that sends `case`, and exits with 1 on `failure`."""
        return None

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def run_session(
    session_manager: AbstractContextManager[Session[Any]], context: CaseContext
) -> CaseResult:
    """Monitors one session to its final result."""
    with session_manager as session:
        for result in monitor_session(session, context.cancellation):
            if result.evidence:
                context.save_result(result)
    return result
