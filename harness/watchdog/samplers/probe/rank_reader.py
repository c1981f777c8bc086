"""Decodes a rank's stream counters from a segment, and times its attention calls."""

import time
from collections.abc import Sequence

from stallscope.harness.probe.payload.stallscope_probe import layout
from stallscope.harness.probe.payload.stallscope_probe.layout import StepEntry
from stallscope.harness.watchdog.samplers.probe.samples import (
    AttentionShape,
    CallTiming,
    PendingOperation,
    Position,
    RankSample,
)
from stallscope.harness.watchdog.samplers.probe.scheduler_reader import get_age_seconds
from stallscope.harness.watchdog.samplers.probe.segment_file import RankIdentity, SegmentFile

_TIMED_STEP_COUNT = 4
"""Of the steps that advance between two readings, only this many of the last are timed."""


class RankReader:
    def __init__(self, segment: SegmentFile) -> None:
        self._segment = segment
        self._counters: tuple[int, ...] = ()
        self._change_time = 0
        self._read_time = 0
        self._timed_call_count = 0
        self._call_start_time = 0
        """The first incomplete call of the last reading did not start before this time."""
        self._timings: dict[int, CallTiming] = {}

    def read_rank(
        self, identity: RankIdentity, layers: Sequence[AttentionShape], has_phase: bool
    ) -> RankSample:
        # The markers are read first, so that they are never ahead of the host's counters.
        now = time.monotonic_ns()
        markers = self._segment.read_entry(layout.MARKERS, layout.MARKERS_OFFSET)
        header = self._segment.read_entry(layout.HEADER, layout.HEADER_OFFSET)
        steps_started, calls_started = header[layout.STEPS_STARTED], header[layout.CALLS_STARTED]
        steps_completed = _extend_marker(markers[layout.STEPS_COMPLETED], steps_started)
        step = self._read_step(steps_completed + 1) if steps_completed < steps_started else None
        calls_completed = _extend_marker(markers[layout.CALLS_COMPLETED], calls_started)
        # A completed step implies its calls, whichever stream or graph ran them.
        calls_completed = max(calls_completed, step.previous_call_count if step else calls_started)
        calls_completed = min(calls_completed, calls_started)
        self._time_calls(steps_completed, calls_completed, calls_started, now)

        counters = (*markers, *header[layout.STEPS_STARTED : layout.PHASE_END_TIME + 1])
        if counters != self._counters or has_phase:
            self._counters, self._change_time = counters, time.monotonic_ns()
        last_step = step or self._read_step(steps_completed)
        last_layer = None
        if last_step and calls_completed > last_step.previous_call_count:
            last_layer = self._read_shape(calls_completed, layers).layer
        pending = None
        if step:
            calls_reached = _extend_marker(markers[layout.CALLS_REACHED], calls_started)
            pending = self._locate_pending(step, header, calls_reached, calls_completed, layers)
        return RankSample(
            pid=self._segment.pid,
            **identity.model_dump(),
            steps_started=steps_started,
            steps_completed=steps_completed,
            calls_started=calls_started,
            calls_completed=calls_completed,
            last_completed_layer=last_layer,
            pending=pending,
            stalled_seconds=max(now - self._change_time, 0) / 1e9 if pending else 0,
        )

    def _locate_pending(
        self,
        step: StepEntry,
        header: Sequence[int],
        calls_reached: int,
        calls_completed: int,
        layers: Sequence[AttentionShape],
    ) -> PendingOperation:
        position: Position = "step"
        shape, earlier_call = AttentionShape(), None
        is_enqueued = header[layout.STEPS_ENQUEUED] >= step.step
        if calls_completed < self._get_last_call(step, header[layout.CALLS_STARTED]):
            call = calls_completed + 1
            shape = self._read_shape(call, layers)
            earlier_call = self._timings.get(self._read_layer_index(call))
            is_enqueued = header[layout.CALLS_ENQUEUED] >= call
            if calls_reached >= call:
                position = "attention"
            elif step.mark_level == layout.MARK_CALL_STARTS_AND_ENDS:
                position, is_enqueued = "before_attention", True
            else:
                position = "attention_or_before"
        elif calls_completed > step.previous_call_count:
            position, shape = "after_attention", self._read_shape(calls_completed, layers)
        return PendingOperation(
            step=step.step,
            position=position,
            shape=shape,
            is_enqueued=is_enqueued,
            request_count=step.request_count,
            query_tokens=step.query_tokens,
            context_tokens=step.context_tokens,
            step_seconds=get_age_seconds(step.start_time),
            earlier_call=earlier_call,
        )

    def _time_calls(
        self, steps_completed: int, calls_completed: int, calls_started: int, now: int
    ) -> None:
        """Bounds the duration of each call that has completed since the last reading."""
        if calls_completed != self._timed_call_count:
            first_call = max(self._timed_call_count, calls_completed - layout.CALL_CAPACITY) + 1
            for number in range(steps_completed + 2 - _TIMED_STEP_COUNT, steps_completed + 2):
                if step := self._read_step(number):
                    last_call = min(self._get_last_call(step, calls_started), calls_completed)
                    for call in range(max(first_call, step.previous_call_count + 1), last_call + 1):
                        is_first = call == self._timed_call_count + 1
                        start_time = self._call_start_time if is_first else self._read_time
                        self._record_timing(call, step, max(start_time, step.start_time))
            self._timed_call_count, self._call_start_time = calls_completed, self._read_time
        self._read_time = now

    def _record_timing(self, call: int, step: StepEntry, start_time: int) -> None:
        layer_index = self._read_layer_index(call)
        seconds = get_age_seconds(start_time)
        known = self._timings.get(layer_index)
        if not known or (step.query_tokens * step.context_tokens, -seconds) > (
            known.query_tokens * known.context_tokens,
            -known.max_seconds,
        ):
            self._timings[layer_index] = CallTiming(
                query_tokens=step.query_tokens,
                context_tokens=step.context_tokens,
                max_seconds=seconds,
            )

    def _get_last_call(self, step: StepEntry, calls_started: int) -> int:
        next_step = self._read_step(step.step + 1)
        return min(next_step.previous_call_count, calls_started) if next_step else calls_started

    def _read_step(self, number: int) -> StepEntry | None:
        index = number % layout.STEP_CAPACITY
        step = StepEntry(*self._segment.read_entry(layout.STEP_ENTRY, layout.STEPS_OFFSET, index))
        return step if number > 0 and step.step == number else None

    def _read_layer_index(self, call: int) -> int:
        index = call % layout.CALL_CAPACITY
        return self._segment.read_entry(layout.CALL_ENTRY, layout.CALLS_OFFSET, index)[0]

    def _read_shape(self, call: int, layers: Sequence[AttentionShape]) -> AttentionShape:
        layer_index = self._read_layer_index(call)
        return layers[layer_index] if layer_index < len(layers) else AttentionShape()


def _extend_marker(marker: int, started_count: int) -> int:
    """Returns the latest sequence number up to `started_count` whose low 32 bits are `marker`."""
    return max(started_count - ((started_count - marker) & layout.MARKER_MASK), 0)
