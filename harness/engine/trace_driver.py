"""Submits and cancels the requests of a trace, and steps the scheduler until all have ended.

The trace's times refer to a simulated clock. The schedule is therefore the same on every device,
with any back end, and with `admit_only`.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from stallscope.harness.engine.observer import Observer
from stallscope.harness.engine.planning import STEP_MICROSECONDS, TOKEN_MICROSECONDS
from stallscope.harness.engine.request import Chunk, Request
from stallscope.harness.engine.scheduler import Scheduler
from stallscope.scenarios.traces import TokenSegment, Trace

_DECODE_STEP_MICROSECONDS = STEP_MICROSECONDS + TOKEN_MICROSECONDS


class _Action(IntEnum):
    """Actions that are due at the same time run in this order."""

    SUBMIT = 0
    CANCEL = 1


@dataclass
class _Barrier:
    """The requests that share one `start_after` condition."""

    pending_count: int
    dependents: list[int] = field(default_factory=list)


class TraceDriver:
    def __init__(
        self,
        trace: Trace,
        segments: Sequence[tuple[TokenSegment, ...]],
        scheduler: Scheduler,
        observer: Observer,
    ) -> None:
        self.scheduler = scheduler
        self._trace, self._segments, self._observer = trace, segments, observer
        self._clock_microseconds = 0
        self._timers: list[tuple[int, _Action, int]] = []
        self._unfinished: dict[int, Request] = {}
        self._barriers: dict[tuple[int, str], list[_Barrier]] = defaultdict(list)
        """By the request index and the `start_on` event that they wait for."""
        conditions: dict[tuple[tuple[int, ...], str], _Barrier] = {}
        for index, entry in enumerate(trace):
            if not entry.start_after:
                self._add_timer(entry.start_seconds, _Action.SUBMIT, index)
                continue
            condition = (entry.start_after, entry.start_on)
            if condition not in conditions:
                conditions[condition] = _Barrier(len(entry.start_after))
                for dependency in entry.start_after:
                    self._barriers[dependency, entry.start_on].append(conditions[condition])
            conditions[condition].dependents.append(index)

    def run_trace(
        self, run_step: Callable[[list[Chunk]], None] | None, burst_tokens: int = 1
    ) -> None:
        """`run_step` is None to schedule without computing. Never returns on a scheduler stall."""
        scheduler, observer = self.scheduler, self._observer
        while True:
            self._fire_due_timers()
            if not self._unfinished and not self._timers:
                return
            chunks = []
            if self._unfinished:
                chunks = scheduler.schedule_step(self._limit_burst(burst_tokens))
                observer.record_schedule(scheduler, chunks)
            if chunks:
                scheduler.policy.prepare_step(max(chunk.stop for chunk in chunks))
                if run_step:
                    with observer.track_execution():
                        run_step(chunks)
                scheduler.commit_step(chunks)
                observer.record_commit(scheduler, chunks)
                self._finish_step(chunks)
            elif self._timers:
                self._clock_microseconds = self._timers[0][0]

    def _limit_burst(self, burst_tokens: int) -> int:
        """A burst must not delay a submission or a cancellation."""
        if len(self._unfinished) > 1:
            return 1
        (request,) = self._unfinished.values()
        end = self._clock_microseconds + burst_tokens * _DECODE_STEP_MICROSECONDS
        token_limit = self._trace[request.index].cancel_after_output_tokens
        if token_limit and request.generated_count + burst_tokens > token_limit:
            return 1
        return 1 if self._timers and self._timers[0][0] < end else burst_tokens

    def _finish_step(self, chunks: list[Chunk]) -> None:
        step_count = chunks[0].token_count if chunks[0].is_burst else 1
        token_count = sum(chunk.token_count for chunk in chunks)
        self._clock_microseconds += (
            step_count * STEP_MICROSECONDS + token_count * TOKEN_MICROSECONDS
        )
        for chunk in chunks:
            request = chunk.request
            if request.state == "finished":
                self._end_request(request)
            elif request.state == "decode":
                self._signal_event(request.index, "first_token")
                token_limit = self._trace[request.index].cancel_after_output_tokens
                if token_limit and request.generated_count >= token_limit:
                    self._add_timer(0, _Action.CANCEL, request.index)

    def _fire_due_timers(self) -> None:
        while self._timers and self._timers[0][0] <= self._clock_microseconds:
            due_microseconds, action, index = heapq.heappop(self._timers)
            if action == _Action.SUBMIT:
                self._submit_request(index, due_microseconds)
            elif request := self._unfinished.get(index):
                self._observer.record_cancellation(self.scheduler, request)
                self.scheduler.cancel_request(request)
                self._end_request(request)

    def _submit_request(self, index: int, due_microseconds: int) -> None:
        entry = self._trace[index]
        request = self._unfinished[index] = Request(index, entry.tokens, self._segments[index])
        self._observer.record_submission(request)
        self.scheduler.submit_request(request)
        if entry.cancel_after_seconds is not None:
            due_microseconds += _to_microseconds(entry.cancel_after_seconds)
            heapq.heappush(self._timers, (due_microseconds, _Action.CANCEL, index))

    def _end_request(self, request: Request) -> None:
        del self._unfinished[request.index]
        self._observer.record_end(request)
        self._signal_event(request.index, "first_token")
        self._signal_event(request.index, "end")

    def _signal_event(self, index: int, event: str) -> None:
        for barrier in self._barriers.pop((index, event), ()):
            barrier.pending_count -= 1
            if not barrier.pending_count:
                for dependent in barrier.dependents:
                    self._add_timer(self._trace[dependent].start_seconds, _Action.SUBMIT, dependent)

    def _add_timer(self, delay_seconds: float, action: _Action, index: int) -> None:
        due_microseconds = self._clock_microseconds + _to_microseconds(delay_seconds)
        heapq.heappush(self._timers, (due_microseconds, action, index))


def _to_microseconds(seconds: float) -> int:
    return round(seconds * 1e6)
