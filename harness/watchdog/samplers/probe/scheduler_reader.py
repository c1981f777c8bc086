"""Decodes the scheduler's counters and requests from a segment."""

import heapq
import re
import time
from collections.abc import Iterator, Sequence
from typing import cast

from stallscope.harness.probe.payload.stallscope_probe import layout
from stallscope.harness.probe.payload.stallscope_probe.layout import RequestEntry
from stallscope.harness.watchdog.samplers.probe.samples import (
    AdmissionRefusal,
    RequestSample,
    RequestShape,
    RequestState,
    SchedulerSample,
)
from stallscope.harness.watchdog.samplers.probe.segment_file import SegmentFile

_SAMPLED_REQUEST_COUNT = 3
"""Of running requests, and again of the others."""
_ACTIVE_STATE = re.compile(b"[%c-%c]" % (layout.WAITING, layout.RUNNING))
_ANY_STATE = re.compile(b"[%c-%c]" % (layout.WAITING, layout.FAILED))


def get_age_seconds(event_time: int) -> float:
    """`event_time` is in monotonic nanoseconds; 0 means that the event has not occurred."""
    return max(time.monotonic_ns() - event_time, 0) / 1e9 if event_time else 0.0


def read_scheduler(segment: SegmentFile, header: Sequence[int], replica: int) -> SchedulerSample:
    entries = [
        entry for entry in _read_entries(segment, _ACTIVE_STATE) if entry.state <= layout.RUNNING
    ]
    running = [entry for entry in entries if entry.state == layout.RUNNING]
    queued = [entry for entry in entries if entry.state != layout.RUNNING]
    refusal = segment.read_document(layout.ADMISSION_OFFSET, AdmissionRefusal)
    if refusal and all(entry.request_index != refusal.request_index for entry in queued):
        refusal = None
    idle_iteration_count = header[layout.IDLE_ITERATION_COUNT]
    idle_nanoseconds = header[layout.ITERATION_TIME] - header[layout.IDLE_START_TIME]
    has_pool = header[layout.TOTAL_BLOCKS] > 0
    return SchedulerSample(
        pid=segment.pid,
        replica=replica,
        iteration_count=header[layout.ITERATION_COUNT],
        seconds_since_iteration=get_age_seconds(header[layout.ITERATION_TIME]),
        idle_iteration_count=idle_iteration_count,
        idle_seconds=max(idle_nanoseconds, 0) / 1e9 if idle_iteration_count else 0,
        finished_tokens=header[layout.FINISHED_TOKENS],
        stalled_seconds=get_age_seconds(header[layout.PROGRESS_TIME]) if entries else 0,
        running_count=header[layout.RUNNING_COUNT],
        waiting_count=header[layout.WAITING_COUNT],
        deferred_count=header[layout.DEFERRED_COUNT],
        free_blocks=header[layout.FREE_BLOCKS] if has_pool else None,
        total_blocks=header[layout.TOTAL_BLOCKS] if has_pool else None,
        requests=[*_sample_requests(running), *_sample_requests(queued)],
        refusal=refusal,
    )


def read_request_shapes(segment: SegmentFile, replica: int) -> Iterator[RequestShape]:
    for entry in _read_entries(segment, _ANY_STATE):
        has_ended = entry.state > layout.RUNNING
        duration_seconds = max(entry.progress_time - entry.arrival_time, 0) / 1e9
        yield RequestShape(
            index=entry.request_index,
            replica=replica,
            state=_get_state(entry),
            prompt_tokens=entry.prompt_tokens,
            max_output_tokens=entry.max_output_tokens,
            output_tokens=entry.output_tokens,
            computed_tokens=entry.computed_tokens,
            age_seconds=get_age_seconds(entry.arrival_time),
            duration_seconds=duration_seconds if has_ended else None,
            prefix_request_index=entry.prefix_request_index if entry.prefix_tokens else None,
            prefix_tokens=entry.prefix_tokens,
        )


def _read_entries(segment: SegmentFile, states: re.Pattern[bytes]) -> Iterator[RequestEntry]:
    state_bytes = segment.read_bytes(layout.REQUEST_STATES_OFFSET, layout.REQUEST_CAPACITY)
    for match in states.finditer(state_bytes):
        values = segment.read_entry(layout.REQUEST_ENTRY, layout.REQUESTS_OFFSET, match.start())
        entry = RequestEntry(*values)
        if layout.WAITING <= entry.state <= layout.FAILED:
            yield entry


def _sample_requests(entries: list[RequestEntry]) -> Iterator[RequestSample]:
    for entry in heapq.nsmallest(_SAMPLED_REQUEST_COUNT, entries, lambda e: e.progress_time):
        yield RequestSample(
            index=entry.request_index,
            state=_get_state(entry),
            prompt_tokens=entry.prompt_tokens,
            computed_tokens=entry.computed_tokens,
            output_tokens=entry.output_tokens,
            age_seconds=get_age_seconds(entry.arrival_time),
            stalled_seconds=get_age_seconds(entry.progress_time),
            preemption_count=entry.preemption_count,
            overtaken_count=entry.overtaken_count,
        )


def _get_state(entry: RequestEntry) -> RequestState:
    return cast(RequestState, layout.REQUEST_STATES[entry.state - layout.WAITING])
