"""What `monitor_session` needs from a target: a sampler, a detector and the processes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stallscope.harness.watchdog.advice import get_next_steps
from stallscope.harness.watchdog.collectors.base import EvidenceCollector, ProcessAccess
from stallscope.harness.watchdog.detector import HangDetector
from stallscope.harness.watchdog.samples import Sample
from stallscope.harness.watchdog.timeline import MAX_SAMPLES
from stallscope.reports.schema.report import CaseResult, Diagnosis


class Session[SampleT: Sample](ABC):
    directory: Path
    """For the timeline."""
    detector: HangDetector[Any, SampleT, Any]
    access: ProcessAccess | None = None
    """None where the target's processes are not on this machine."""
    collectors: Sequence[EvidenceCollector] = ()
    """The target's own. They run after the registered ones, and check their own conditions."""
    collects_evidence: bool = True
    max_samples: int = MAX_SAMPLES

    @abstractmethod
    def read_sample(self, timeout_seconds: float) -> SampleT:
        """Returns at the next sampling interval, the end of the work, or `timeout_seconds`."""

    def report_activity(self, sample: SampleT) -> None:  # noqa: B027
        """Called with each sample that decided nothing."""

    def build_result(self, diagnosis: Diagnosis, sample: SampleT) -> CaseResult:
        return CaseResult(
            **dict(diagnosis), seconds=sample.seconds, next_steps=get_next_steps(diagnosis)
        )

    def confirm_termination(self, result: CaseResult) -> bool:
        """Asked once `result` is saved, before the collectors that end an owned process run."""
        return True
