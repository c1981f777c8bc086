"""A case's samples, saved as JSON lines before the detector sees them."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple, Self

from stallscope.harness.watchdog.detector import EvidenceRequest, HangDetector
from stallscope.harness.watchdog.samples import GpuSample, QueueLoad, Sample
from stallscope.reports.schema.evidence import Evidence, Point
from stallscope.reports.schema.report import Diagnosis
from stallscope.reports.store.atomic import write_atomically
from stallscope.reports.store.case_directory import CaseDirectory

MAX_SAMPLES = 6000
CHECKPOINT_PREFIX = '{"checkpoint":'
_MAX_POINTS = 240


class _Entry(NamedTuple):
    line: str
    seconds: float
    progress: float
    cpu_seconds: float | None
    gpu: GpuSample | None
    load: QueueLoad


class Timeline[SampleT: Sample]:
    """Past `max_samples` the older half is thinned, and a checkpoint of the detector is appended.

    A replay starts from that checkpoint, since thinned samples would give another diagnosis.
    """

    def __init__(
        self,
        directory: Path,
        detector: HangDetector[Any, SampleT, Any],
        max_samples: int = MAX_SAMPLES,
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._detector, self._max_samples = detector, max_samples
        self._path = CaseDirectory(directory).timeline_path
        self._header = detector.config.model_dump_json() + "\n"
        self._entries: list[_Entry] = []
        self._file = self._path.open("w", encoding="utf-8", buffering=1)
        self._file.write(self._header)

    def add_sample(self, sample: SampleT) -> Diagnosis | EvidenceRequest | None:
        if len(self._entries) >= self._max_samples:
            self._thin_entries()
        line = sample.model_dump_json(exclude_defaults=True) + "\n"
        self._file.write(line)
        cpu_seconds = sample.process.cpu_seconds if sample.process else None
        self._entries.append(
            _Entry(
                line, sample.seconds, sample.progress, cpu_seconds, sample.gpu, sample.queue_load
            )
        )
        return self._detector.process_sample(sample)

    def build_evidence(self) -> Evidence:
        """The series for a report: the end in full, and the rest evenly thinned."""
        tail_count = _MAX_POINTS // 4
        early, late = self._entries[:-tail_count], self._entries[-tail_count:]
        entries = early[:: len(early) // (_MAX_POINTS - tail_count) + 1] + late
        series = [_make_point(*pair) for pair in itertools.pairwise(entries[:1] + entries)]
        window = self._detector.window
        return Evidence(series=series, last_progress_at=window.first.seconds if window else None)

    def _thin_entries(self) -> None:
        half = self._max_samples // 2
        self._entries = self._entries[:half:2] + self._entries[half:]
        lines = [self._header, *(entry.line for entry in self._entries)]
        if checkpoint := self._detector.create_checkpoint():
            lines.append(f"{CHECKPOINT_PREFIX}{checkpoint.model_dump_json()}}}\n")
        self._file.close()
        write_atomically(self._path, "".join(lines))
        self._file = self._path.open("a", encoding="utf-8", buffering=1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


def _make_point(before: _Entry, entry: _Entry) -> Point:
    cpu_percent, gpu = None, entry.gpu or GpuSample()
    elapsed = entry.seconds - before.seconds
    if elapsed > 0 and before.cpu_seconds is not None and entry.cpu_seconds is not None:
        cpu_percent = round(100 * max(entry.cpu_seconds - before.cpu_seconds, 0) / elapsed)
    return Point(
        seconds=entry.seconds,
        progress=entry.progress,
        cpu_percent=cpu_percent,
        gpu_percent=gpu.utilisation,
        sm_percent=gpu.sm_percent,
        watts=gpu.watts,
        **entry.load._asdict(),
    )
