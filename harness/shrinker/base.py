"""What the length shrinker and the trace shrinker have in common."""

from abc import ABC, abstractmethod

from stallscope.harness.shrinker.trials import TrialRunner
from stallscope.reports.schema.report import CaseResult
from stallscope.reports.schema.shrinking import Minimal
from stallscope.scenarios.cases import Case

CONFIRMATION_COUNT = 2
MAX_REPRODUCTION_ATTEMPTS = 10
FAILURE_RATE_ATTEMPTS = 30


class Shrinker(ABC):
    def __init__(self, case: Case, runner: TrialRunner) -> None:
        # One round a trial, because repeats would hide the failure rate.
        self._case = case.model_copy(update={"repeats": 1})
        self._is_repeated = case.repeats > 1
        self._max_attempts = (
            FAILURE_RATE_ATTEMPTS if self._is_repeated else MAX_REPRODUCTION_ATTEMPTS
        )
        self._runner = runner

    @abstractmethod
    def run_search(self) -> None:
        """Raises `ShrinkAbortedError` or `RunCancelledError` if it ends early."""

    @abstractmethod
    def build_result(self) -> tuple[Minimal, Case | None]:
        """The result so far, and the smallest failing case. Valid after any exception."""


def is_gradual_mismatch(failure: CaseResult) -> bool:
    """Whether a shorter length may also be wrong, by less than the tolerance."""
    check = failure.check
    if failure.verdict != "mismatch" or not check or check.worst_error is None:
        return False
    return not check.is_abrupt


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
