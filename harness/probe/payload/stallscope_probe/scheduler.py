"""Publishes a scheduler's counters and requests, whichever server it belongs to."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from time import monotonic_ns
from typing import Any

from . import layout
from .hooks import HookGroup
from .prefixes import PrefixIndex
from .segment import get_segment

_MIN_REFRESH_INTERVAL_NANOSECONDS = 100_000_000
_REFRESH_INTERVAL_RATIO = 1000
"""The interval between refreshes of all requests is this many times the duration of one."""
_MAX_OVERTAKEN_REQUESTS = 16
_COUNT_WORDS = {
    layout.WAITING: layout.WAITING_COUNT,
    layout.PREEMPTED: layout.WAITING_COUNT,
    layout.DEFERRED: layout.DEFERRED_COUNT,
    layout.RUNNING: layout.RUNNING_COUNT,
}
_STATE, _COMPUTED, _OUTPUT, _PREEMPTIONS, _OVERTAKEN, _PROGRESS_TIME = map(
    layout.RequestEntry._fields.index,
    (
        "state",
        "computed_tokens",
        "output_tokens",
        "preemption_count",
        "overtaken_count",
        "progress_time",
    ),
)


class TrackedRequest:
    """`fields` is the request's entry in the segment, or a private copy if it has no slot."""

    __slots__ = ("fields", "index", "request", "slot", "state")

    def __init__(self, request: Any, index: int, slot: int | None, fields: memoryview) -> None:
        self.request = request
        self.index = index
        self.slot = slot
        self.fields = fields
        self.state = layout.WAITING


class SchedulerTracker:
    def __init__(self, replica: int) -> None:
        self.segment = get_segment()
        self.words = self.segment.words
        self.requests: dict[Hashable, TrackedRequest] = {}
        self._queue: dict[int, TrackedRequest] = {}
        """Requests that have never run, in order of arrival."""
        self._states = self.segment.get_region(layout.REQUEST_STATES_OFFSET)
        self._entries = self.segment.get_region(layout.REQUESTS_OFFSET)
        self._states[: layout.REQUEST_CAPACITY] = bytes(layout.REQUEST_CAPACITY)
        for word in _COUNT_WORDS.values():
            self.words[word] = 0
        self._slots = itertools.cycle(range(layout.REQUEST_CAPACITY))
        self._indices = itertools.count()
        self._prefix_group = HookGroup("shared prefixes")
        self._prefixes = PrefixIndex()
        self._refusal: object = None
        self._next_refresh_time = 0
        self.segment.update_status(scheduler=replica)

    def add_request(
        self,
        key: Hashable,
        request: Any,
        prompt_tokens: int,
        max_output_tokens: int,
        token_ids: Sequence[int],
        salt: str | None,
    ) -> TrackedRequest:
        now, index = monotonic_ns(), next(self._indices)
        prefix = self._prefix_group.run(self._prefixes.add_prompt, index, token_ids, salt) or (0, 0)
        entry = layout.REQUEST_ENTRY.pack(
            index, layout.WAITING, prompt_tokens, max_output_tokens, 0, 0, 0, 0, *prefix, now, now
        )
        slot = None
        memory = memoryview(bytearray(entry))
        if len(self.requests) < layout.REQUEST_CAPACITY:
            slot = next(s for s in self._slots if not 0 < self._states[s] <= layout.RUNNING)
            memory = self._entries[slot * len(entry) : (slot + 1) * len(entry)]
            memory[:] = entry
            self._states[slot] = layout.WAITING
        if not (self.words[layout.RUNNING_COUNT] or self.words[layout.WAITING_COUNT]):
            self.words[layout.PROGRESS_TIME] = now
            self.words[layout.IDLE_ITERATION_COUNT] = 0
        tracked = TrackedRequest(request, index, slot, memory.cast("q"))
        self.requests[key] = self._queue[index] = tracked
        self.words[layout.WAITING_COUNT] += 1
        return tracked

    def update_request(
        self,
        tracked: TrackedRequest,
        state: int,
        computed_tokens: int,
        output_tokens: int,
        preemption_count: int,
    ) -> None:
        fields = tracked.fields
        if fields[_COMPUTED] != computed_tokens:
            fields[_COMPUTED] = computed_tokens
            fields[_PROGRESS_TIME] = monotonic_ns()
        fields[_OUTPUT] = output_tokens
        fields[_PREEMPTIONS] = preemption_count
        if state != tracked.state:
            self._set_state(tracked, state)

    def end_request(self, key: Hashable, state: int, output_tokens: int) -> None:
        if tracked := self.requests.pop(key, None):
            tracked.fields[_OUTPUT] = output_tokens
            tracked.fields[_PROGRESS_TIME] = monotonic_ns()
            self._queue.pop(tracked.index, None)
            self._set_state(tracked, state)
            if not self.requests:
                self.words[layout.IDLE_ITERATION_COUNT] = 0
                self.segment.set_phase("kv_transfer", False)

    def record_iteration(self, has_tokens: bool) -> bool:
        """Returns whether a refresh of all requests is due."""
        words, now = self.words, monotonic_ns()
        words[layout.ITERATION_COUNT] += 1
        words[layout.ITERATION_TIME] = now
        if has_tokens or not (words[layout.RUNNING_COUNT] or words[layout.WAITING_COUNT]):
            words[layout.IDLE_ITERATION_COUNT] = 0
        else:
            if not words[layout.IDLE_ITERATION_COUNT]:
                words[layout.IDLE_START_TIME] = now
            words[layout.IDLE_ITERATION_COUNT] += 1
        return now >= self._next_refresh_time

    def run_refresh(self, refresh: Callable[[], None]) -> None:
        start_time = monotonic_ns()
        refresh()
        interval = (monotonic_ns() - start_time) * _REFRESH_INTERVAL_RATIO
        interval = min(interval, 10 * _MIN_REFRESH_INTERVAL_NANOSECONDS)
        self._next_refresh_time = start_time + max(interval, _MIN_REFRESH_INTERVAL_NANOSECONDS)

    def record_finished_step(self, token_count: int) -> None:
        words = self.words
        words[layout.FINISHED_TOKENS] += token_count
        words[layout.PROGRESS_TIME] = monotonic_ns()
        words[layout.IDLE_ITERATION_COUNT] = 0

    def record_refusal(
        self, tracked: TrackedRequest, prompt_tokens: int, pools: list[dict[str, Any]]
    ) -> None:
        refusal = {"request_index": tracked.index, "prompt_tokens": prompt_tokens, "pools": pools}
        if refusal != self._refusal:
            self._refusal = refusal
            self.segment.write_document(layout.ADMISSION_OFFSET, refusal)

    def _set_state(self, tracked: TrackedRequest, state: int) -> None:
        if state <= layout.RUNNING:
            self.words[_COUNT_WORDS[state]] += 1
        self.words[_COUNT_WORDS[tracked.state]] -= 1
        tracked.state = tracked.fields[_STATE] = state
        if tracked.slot is not None:
            self._states[tracked.slot] = state
        if state == layout.RUNNING and tracked.index in self._queue:
            del self._queue[tracked.index]
            for earlier in itertools.islice(self._queue.values(), _MAX_OVERTAKEN_REQUESTS):
                if earlier.index > tracked.index:
                    break
                earlier.fields[_OVERTAKEN] += earlier.state == layout.WAITING
