"""Finds the probe's segments in a server's processes, and reads them. No call waits."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Self, cast

import psutil
from pydantic import BaseModel, JsonValue

from stallscope.harness.probe.payload.stallscope_probe import layout
from stallscope.harness.watchdog.samplers.probe.discovery import (
    find_listening_process,
    list_tree_pids,
)
from stallscope.harness.watchdog.samplers.probe.rank_reader import RankReader
from stallscope.harness.watchdog.samplers.probe.samples import (
    ActivePhase,
    DisabledHook,
    Phase,
    ProbeEnvironment,
    ProbeSample,
    RequestShape,
)
from stallscope.harness.watchdog.samplers.probe.scheduler_reader import (
    get_age_seconds,
    read_request_shapes,
    read_scheduler,
)
from stallscope.harness.watchdog.samplers.probe.segment_file import ProcessStatus, SegmentFile
from stallscope.reports.redaction.text import redact, register_command_secrets

_MIN_SCAN_INTERVAL_SECONDS = 0.5
_MAX_SCAN_INTERVAL_SECONDS = 10.0
_SCAN_CPU_FRACTION = 0.002
_UNATTACHED_REASON = "no live process of the server has run this hook"


class _RawEnvironment(BaseModel):
    """Not yet redacted, since the secrets in `command` must be known first."""

    server: str
    command: list[str] = []
    versions: dict[str, str] = {}
    model: dict[str, JsonValue] = {}
    settings: dict[str, JsonValue] = {}


class ProbeReader:
    """Reads the probe of one server. Keep it for the server's lifetime, on one thread at a time.

    `list_pids` returns the server's processes, parents first. It is called again periodically, so
    processes that start later are found.
    """

    def __init__(self, list_pids: Callable[[], Iterable[int]]) -> None:
        self._list_pids = list_pids
        self._segments: dict[int, SegmentFile] = {}
        self._rank_readers: dict[int, RankReader] = {}
        self._next_scan_time = 0.0

    @classmethod
    def from_pid(cls, pid: int) -> Self:
        """Reads `pid` and its descendants."""
        return cls(lambda: list_tree_pids(pid))

    @classmethod
    def from_url(cls, url: str) -> Self:
        """Reads the tree of whichever process listens at `url`, also after a restart."""
        listener: psutil.Process | None = None

        def list_pids() -> list[int]:
            nonlocal listener
            if not (listener and listener.is_running()):
                listener = find_listening_process(url)
            return list_tree_pids(listener.pid) if listener else []

        return cls(list_pids)

    def read_sample(self) -> ProbeSample | None:
        """Returns None if no process of the server has the probe."""
        statuses = list(self._read_statuses())
        if not statuses:
            return None
        sample = ProbeSample()
        for segment, header, status in statuses:
            sample.phases.extend(_get_phases(segment.pid, header))
            for hook in status.disabled_hooks:
                if hook not in sample.disabled_hooks:
                    sample.disabled_hooks.append(hook)
            if status.scheduler is not None:
                sample.schedulers.append(read_scheduler(segment, header, status.scheduler))
        # A rank also waits while a peer compiles. A KV transfer delays requests, not steps.
        has_phase = any(active.phase != "kv_transfer" for active in sample.phases)
        for segment, _, status in statuses:
            if status.steps:
                rank_reader = self._rank_readers[segment.pid]
                sample.ranks.append(rank_reader.read_rank(status.steps, status.layers, has_phase))
        sample.ranks.sort(key=lambda rank: (rank.replica, rank.rank))
        if not sample.disabled_hooks:
            for name, parts in (("scheduler", sample.schedulers), ("steps", sample.ranks)):
                if not parts:
                    sample.disabled_hooks.append(DisabledHook(name=name, reason=_UNATTACHED_REASON))
        return sample

    def read_requests(self) -> list[RequestShape]:
        """Returns up to 4,096 active and recent requests of each replica, in order of arrival."""
        shapes = [
            shape
            for segment, _, status in self._read_statuses()
            if status.scheduler is not None
            for shape in read_request_shapes(segment, status.scheduler)
        ]
        return sorted(shapes, key=lambda shape: (shape.replica, shape.index))

    def read_environment(self) -> ProbeEnvironment | None:
        """Merges all processes' documents. The command is that of the topmost process."""
        self._next_scan_time = 0
        documents = [
            document
            for segment, _, _ in self._read_statuses()
            if (document := segment.read_document(layout.ENVIRONMENT_OFFSET, _RawEnvironment))
        ]
        if not documents:
            return None
        merged = documents[0].model_copy(deep=True)
        register_command_secrets(merged.command)
        for document in documents[1:]:
            merged.versions |= document.versions
            merged.model |= document.model
            merged.settings |= document.settings
        return ProbeEnvironment.model_validate(_redact_strings(merged.model_dump()))

    def close(self) -> None:
        for pid in list(self._segments):
            self._close_segment(pid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read_statuses(self) -> Iterator[tuple[SegmentFile, tuple[int, ...], ProcessStatus]]:
        for pid, segment in list(self._segments.items()):
            if not segment.is_attached():
                self._close_segment(pid)
        if time.monotonic() >= self._next_scan_time:
            self._scan_processes()
        for segment in self._segments.values():
            header = segment.read_entry(layout.HEADER, layout.HEADER_OFFSET)
            if header[layout.MAGIC_WORD] != layout.MAGIC:
                yield segment, (0,) * len(header), _OTHER_VERSION_STATUS
            elif status := segment.read_document(layout.STATUS_OFFSET, ProcessStatus):
                yield segment, header, status

    def _scan_processes(self) -> None:
        start_cpu_seconds = time.thread_time()
        for pid in self._list_pids():
            if pid not in self._segments and (segment := SegmentFile.find(pid)):
                # Between fork and exec, a child still has its parent's descriptor.
                if segment.is_valid() and not any(map(segment.is_same, self._segments.values())):
                    self._segments[pid], self._rank_readers[pid] = segment, RankReader(segment)
                else:
                    segment.close()
        interval_seconds = (time.thread_time() - start_cpu_seconds) / _SCAN_CPU_FRACTION
        interval_seconds = min(interval_seconds, _MAX_SCAN_INTERVAL_SECONDS)
        self._next_scan_time = time.monotonic() + max(interval_seconds, _MIN_SCAN_INTERVAL_SECONDS)

    def _close_segment(self, pid: int) -> None:
        self._segments.pop(pid).close()
        del self._rank_readers[pid]


_OTHER_VERSION_STATUS = ProcessStatus.model_construct(
    disabled_hooks=[
        DisabledHook.model_construct(
            name="probe",
            reason="another version of stallscope wrote it; run `stallscope probe DIR` again",
        )
    ]
)


def _get_phases(pid: int, header: tuple[int, ...]) -> Iterator[ActivePhase]:
    start_times = header[layout.FIRST_PHASE_START_TIME :]
    for phase, start_time in zip(layout.PHASES, start_times, strict=True):
        if start_time:
            yield ActivePhase(
                phase=cast(Phase, phase), pid=pid, seconds=get_age_seconds(start_time)
            )


def _redact_strings(value: JsonValue) -> JsonValue:
    if isinstance(value, dict):
        return {key: _redact_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_strings(item) for item in value]
    return redact(value) if isinstance(value, str) else value
