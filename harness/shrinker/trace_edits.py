"""Edits that make an expanded trace smaller and keep it valid."""

from collections.abc import Collection, Iterable
from typing import Any

from stallscope.scenarios.traces import SharedPrefix, Trace, TraceRequest


def keep_requests(trace: Trace, indices: Iterable[int]) -> Trace:
    """Removes every other request. The rest keep their order and the prefixes that they share."""
    new_indices = {old: new for new, old in enumerate(sorted(set(indices)))}
    dependencies: list[frozenset[int]] = []
    substitutes: dict[int, SharedPrefix] = {}
    """For a removed request, a kept one that shares some of its prompt."""
    kept: list[TraceRequest] = []
    for index, request in enumerate(trace):
        dependencies.append(
            frozenset().union(
                *(
                    {new_indices[earlier]} if earlier in new_indices else dependencies[earlier]
                    for earlier in request.start_after
                )
            )
        )
        if index not in new_indices:
            continue
        update: dict[str, Any] = {"start_after": tuple(sorted(dependencies[index])), "prefix": None}
        if not update["start_after"]:
            update["start_on"] = "end"
        source, shared_tokens = request.prefix, request.tokens
        while source and not update["prefix"]:
            shared_tokens = min(shared_tokens, source.tokens)
            if source.request in new_indices:
                owner = new_indices[source.request]
                update["prefix"] = SharedPrefix(request=owner, tokens=shared_tokens)
            elif substitute := substitutes.get(source.request):
                tokens = min(shared_tokens, substitute.tokens)
                update["prefix"] = SharedPrefix(request=substitute.request, tokens=tokens)
            else:
                substitutes[source.request] = SharedPrefix(request=len(kept), tokens=shared_tokens)
                source = trace[source.request].prefix
        kept.append(request.model_copy(update=update))
    return _remove_initial_delay(kept)


def remove_requests(trace: Trace, indices: Collection[int]) -> Trace:
    return keep_requests(trace, set(range(len(trace))).difference(indices))


def _remove_initial_delay(requests: list[TraceRequest]) -> Trace:
    delay = min((each.start_seconds for each in requests if not each.start_after), default=0)
    return tuple(
        each.model_copy(update={"start_seconds": round(each.start_seconds - delay, 6)})
        if delay and not each.start_after
        else each
        for each in requests
    )


def update_requests(trace: Trace, indices: Collection[int], **changes: Any) -> Trace:
    """Applies `changes`, then shortens the prefixes and cancellations that no longer fit."""
    selected = set(indices)
    updated: list[TraceRequest] = []
    for index, original in enumerate(trace):
        request = original.model_copy(update=changes) if index in selected else original
        if prefix := request.prefix:
            tokens = min(prefix.tokens, request.tokens, updated[prefix.request].tokens)
            if tokens < prefix.tokens:
                prefix = SharedPrefix(request=prefix.request, tokens=tokens)
                request = request.model_copy(update={"prefix": prefix})
        if (request.cancel_after_output_tokens or -1) >= request.output_tokens:
            limit = max(request.output_tokens - 1, 0) or None
            request = request.model_copy(update={"cancel_after_output_tokens": limit})
        updated.append(request)
    return tuple(updated)


def bypass_request(trace: Trace, removed_index: int, substitute_index: int) -> Trace:
    """Removes a request. Those that waited for it wait for the earlier `substitute_index`."""
    waiting = [index for index, each in enumerate(trace) if removed_index in each.start_after]
    redirected = update_requests(trace, waiting, start_after=(substitute_index,))
    return remove_requests(redirected, [removed_index])


def merge_requests(trace: Trace, removed_index: int, kept_index: int) -> Trace:
    """Replaces two requests with one that has the prompt tokens of both."""
    tokens = trace[removed_index].tokens + trace[kept_index].tokens
    return remove_requests(update_requests(trace, [kept_index], tokens=tokens), [removed_index])


def collapse_copies(trace: Trace) -> Trace:
    """The inverse of `expand_counts`, for evenly spaced requests that no other refers to."""
    referenced = {index for request in trace for index in request.start_after}
    referenced |= {request.prefix.request for request in trace if request.prefix}
    # Collapsing renumbers the later entries, so it starts after the last one that is referred to.
    first_index = max(referenced, default=-1) + 1
    entries = list(trace[:first_index])
    for request in trace[first_index:]:
        if len(entries) > first_index and (entry := _append_copy(entries[-1], request)):
            entries[-1] = entry
        else:
            entries.append(request)
    return tuple(entries)


def _append_copy(entry: TraceRequest, request: TraceRequest) -> TraceRequest | None:
    interval = round((request.start_seconds - entry.start_seconds) / entry.count, 9)
    timing = entry.model_dump(include={"start_seconds", "count", "interval_seconds"})
    is_evenly_spaced = interval >= 0 if entry.count == 1 else interval == entry.interval_seconds
    if not is_evenly_spaced or request.model_copy(update=timing) != entry:
        return None
    return entry.model_copy(update={"count": entry.count + 1, "interval_seconds": interval})
