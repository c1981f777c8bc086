"""Greedy reduction of a failing trace, given only a predicate on traces."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from stallscope.harness.shrinker import trace_edits
from stallscope.scenarios.traces import Trace, get_longest_prompt

Edit = Callable[[Trace, Sequence[int]], Trace]

_MAX_INDIVIDUAL_REQUESTS = 6
"""In a longer trace, requests with equal values are edited together."""
_MAX_VALUE_GROUPS = 8
_MIN_CAP_TOKENS = 64
_MILLISECOND = 0.001
_UNITS = {
    "output_tokens": 1,
    "cancel_after_output_tokens": 1,
    "tokens": 1,
    "start_seconds": _MILLISECOND,
    "cancel_after_seconds": _MILLISECOND,
}


class TraceReducer:
    """`trace` is the smallest failing trace so far, so an interrupted search has a result."""

    def __init__(
        self, trace: Trace, fails: Callable[[Trace], bool], max_request_tokens: int | None = None
    ) -> None:
        self.trace = trace
        self.longer_trace = trace
        """The last failing trace that had more requests than `trace`."""
        self._fails = fails
        self._max_request_tokens = max_request_tokens or max(each.final_length for each in trace)
        self._passing_traces: set[Trace] = set()

    def try_trace(self, candidate: Trace) -> bool:
        """Adopts `candidate` if it fails."""
        if candidate == self.trace:
            return True
        if not candidate or candidate in self._passing_traces:
            return False
        if self._fails(candidate):
            if len(candidate) < len(self.trace):
                self.longer_trace = self.trace
            self.trace = candidate
            return True
        self._passing_traces.add(candidate)
        return False

    def cap_lengths(self) -> None:
        """Tries short prompts first, because a passing trial of long ones can take minutes."""
        limit = _MIN_CAP_TOKENS
        while 4 * limit <= get_longest_prompt(self.trace):
            if self._try_limit("tokens", range(len(self.trace)), limit):
                return
            limit *= 4

    def reduce_structure(self) -> None:
        """Removes requests, then cancellations, prefixes and ordering, until none can be."""
        while True:
            before = self.trace
            self._edit_ranges(trace_edits.remove_requests)
            for changes in (
                {"cancel_after_seconds": None, "cancel_after_output_tokens": None},
                {"prefix": None},
                {"start_after": (), "start_on": "end"},
            ):
                self._edit_ranges(partial(trace_edits.update_requests, **changes))
            self._bypass_requests()
            self._merge_requests()
            if self.trace == before:
                return

    def reduce_values(self, *field_names: str) -> None:
        """Lowers each length and delay to a power of two, or to zero."""
        for name in field_names or _UNITS:
            for indices in self._group_requests(name):
                self._lower_value(name, indices)

    def _edit_ranges(self, edit: Edit) -> None:
        """Applies `edit` to all requests, then to halves, and so on down to single requests."""
        size = len(self.trace)
        while size:
            # From the end, so that a removal leaves the remaining ranges' indices unchanged.
            for stop in range(len(self.trace), 0, -size):
                self.try_trace(edit(self.trace, range(max(stop - size, 0), stop)))
            size = 0 if size == 1 else min(-(-size // 2), len(self.trace))

    def _bypass_requests(self) -> None:
        """A request may be needed only to delay another, which an earlier request can also do."""
        trace = self.trace
        if len(trace) > _MAX_INDIVIDUAL_REQUESTS:
            return
        for index in sorted({index for request in trace for index in request.start_after}):
            for substitute_index in range(index):
                if self.try_trace(trace_edits.bypass_request(trace, index, substitute_index)):
                    return

    def _merge_requests(self) -> None:
        """A failure that needs a total length may need fewer requests if they are longer."""
        trace = self.trace
        if not 2 < len(trace) <= 2 * _MAX_INDIVIDUAL_REQUESTS:
            return
        pairs = sorted(
            itertools.permutations(range(len(trace)), 2),
            key=lambda pair: trace[pair[0]].tokens + trace[pair[1]].tokens,
        )
        for removed_index, kept_index in pairs[: 2 * len(trace)]:
            length = trace[removed_index].tokens + trace[kept_index].final_length
            if length < self._max_request_tokens and self.try_trace(
                trace_edits.merge_requests(trace, removed_index, kept_index)
            ):
                return

    def _group_requests(self, field_name: str) -> list[list[int]]:
        """All requests that have a value, and then its smaller groups."""
        groups: defaultdict[float, list[int]] = defaultdict(list)
        is_short = len(self.trace) <= _MAX_INDIVIDUAL_REQUESTS
        for index, request in enumerate(self.trace):
            # With few output tokens left, the end of a request would race with its cancellation.
            if field_name == "output_tokens" and request.cancel_after_output_tokens:
                continue
            if value := getattr(request, field_name):
                groups[index if is_short else value].append(index)
        all_indices = [index for indices in groups.values() for index in indices]
        return [all_indices, *(groups.values() if 1 < len(groups) <= _MAX_VALUE_GROUPS else ())]

    def _try_limit(self, field_name: str, indices: Sequence[int], limit: float) -> bool:
        """Lowers `field_name` to `limit` in the requests at `indices` that exceed it."""
        higher = [
            index for index in indices if (getattr(self.trace[index], field_name) or 0) > limit
        ]
        changes = {field_name: limit}
        return self.try_trace(trace_edits.update_requests(self.trace, higher, **changes))

    def _lower_value(self, field_name: str, indices: list[int]) -> None:
        """Tries limits in ascending order, because a failing trial waits for its verdict."""
        unit = _UNITS[field_name]
        try_limit = partial(self._try_limit, field_name, indices)
        if field_name not in ("tokens", "cancel_after_output_tokens") and try_limit(0):
            return
        # The last limit is at or above every value, so it changes nothing and ends the search.
        multiple = next(4**power for power in itertools.count() if try_limit(unit * 4**power))
        if multiple > 1:
            try_limit(unit * (multiple // 2))
