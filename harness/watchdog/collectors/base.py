"""What an evidence collector is given, and the timeout under which it reads."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from stallscope.harness.process.tree import ProcessTree
from stallscope.harness.watchdog.samplers.gpu import GpuSampler
from stallscope.harness.watchdog.samples import Rank
from stallscope.harness.watchdog.stall_window import StallWindow
from stallscope.reports.schema.evidence import Evidence, StackSample
from stallscope.reports.schema.report import Diagnosis

Impact = Literal["read_only", "pauses", "terminates"]
StackReader = Callable[[float], StackSample]
"""Takes one sample within the given timeout in seconds."""

GRACE_SECONDS = 0.2
"""Added to a reader's own timeout, so that the reader reports its failure first."""


class EvidenceUnavailableError(Exception):
    """A collector cannot read its evidence here. The message gives the reason."""


@dataclass(frozen=True)
class ProcessAccess:
    """A target's processes on this machine, and what may be done to them."""

    tree: ProcessTree
    is_owned: bool = False
    """We started them, so they may be paused or ended after a final diagnosis."""
    gpu: GpuSampler | None = None
    core_dump_directory: Path | None = None
    request_stack_dump: StackReader | None = None
    """Signals the root process, for when py-spy cannot read it."""


@dataclass
class CollectionContext:
    evidence: Evidence
    """Collectors add to it."""
    window: StallWindow[Any]
    access: ProcessAccess | None
    diagnosis: Diagnosis | None
    """None while the detector waits for the evidence."""
    ranks: list[Rank] = field(default_factory=list)

    @property
    def may_pause(self) -> bool:
        is_final = self.diagnosis is not None and not self.diagnosis.provisional
        return is_final and self.access is not None and self.access.is_owned


@dataclass(frozen=True)
class EvidenceCollector:
    name: str
    impact: Impact
    collect_evidence: Callable[[CollectionContext], None]
    """Reads that can block go through `run_with_timeout`."""

    def run(self, context: CollectionContext) -> None:
        try:
            self.collect_evidence(context)
        except Exception as error:
            context.evidence.missing |= {self.name: _describe_error(error)}


def run_with_timeout[T](
    readers: Mapping[str, Callable[[], T]], timeout_seconds: float, evidence: Evidence
) -> list[T]:
    """Runs `readers` concurrently. Those that fail or time out go in `evidence.missing`."""
    results: dict[str, T] = {}
    errors: dict[str, str] = {}

    def run_reader(name: str) -> None:
        try:
            results[name] = readers[name]()
        except Exception as error:
            errors[name] = _describe_error(error)

    # Daemons, because a read of /proc can block for as long as its process is stuck.
    threads = [threading.Thread(target=run_reader, args=(name,), daemon=True) for name in readers]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + timeout_seconds
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    finished = {name: results[name] for name in readers if name in results}
    timed_out = f"no answer within {timeout_seconds:g} s"
    evidence.missing |= {n: errors.get(n, timed_out) for n in readers if n not in finished}
    return list(finished.values())


def _describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, EvidenceUnavailableError) else repr(error)
