"""Decides whether a trial failed in the same way as the case that is being shrunk."""

from stallscope.reports.fingerprints import compute_fingerprint, is_same_failure
from stallscope.reports.schema.report import CaseIdentity, CaseReport, CaseResult
from stallscope.reports.store.case_directory import build_case_report

# Every result gets one identity, because the fingerprint of a case with no length includes its id.
_IDENTITY = CaseIdentity(id="trial", scenario="trial", tokens=1, rerun="")


def compute_result_fingerprint(result: CaseResult) -> str:
    return compute_fingerprint(_build_report(result))


def _build_report(result: CaseResult) -> CaseReport:
    return build_case_report(_IDENTITY, result)


class FailureMatcher:
    """The first trial that reproduces `failure` fixes the fingerprint that later ones must have.

    The saved fingerprint cannot serve: it may come from another version of stallscope, from
    passive monitoring, or from a core dump, which trials do not take.
    """

    def __init__(self, failure: CaseResult) -> None:
        self._failure = _build_report(failure)
        self._fingerprint: str | None = None

    @property
    def needs_evidence(self) -> bool:
        """Only their stacks distinguish two deadlocks."""
        return self._failure.cause == "host_deadlock"

    def match_result(self, result: CaseResult) -> bool:
        trial = _build_report(result)
        if self._fingerprint is None and self._is_reproduction(trial):
            self._fingerprint = compute_fingerprint(trial)
        return compute_fingerprint(trial) == self._fingerprint

    def _is_reproduction(self, trial: CaseReport) -> bool:
        failure = self._failure
        return (
            compute_fingerprint(trial) == compute_fingerprint(failure)
            or is_same_failure(failure, trial)
            or (failure.verdict == trial.verdict == "hang" and failure.cause == "unknown")
        )
