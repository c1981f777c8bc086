"""Generators of traces. Each aims at one kind of scheduler defect."""

from collections.abc import Callable
from typing import Any

from stallscope.harness.trace_generator.values import ValueSource

Entry = dict[str, Any]
"""The fields of a `TraceRequest`. `fit_entries` makes its lengths valid."""
Strategy = Callable[[ValueSource], list[Entry]]

MAX_BURST_REQUESTS = 96
_LONG_OUTPUT_TOKENS = 64
_ROUNDING_TOKENS = 2
"""A request has at least one prompt token and one output token."""


def generate_limit_request(values: ValueSource) -> list[Entry]:
    """One request at a block, chunk, window or pool limit, which decoding may cross."""
    return [{"tokens": values.draw_length(), "output_tokens": values.draw_output_length()}]


def generate_long_request(values: ValueSource) -> list[Entry]:
    return [{"tokens": values.draw_long_length(maximum_probability=0.75)}]


def generate_mixed_batch(values: ValueSource) -> list[Entry]:
    """Prefills that arrive while other requests decode."""
    random = values.random
    decoders: list[Entry] = [
        {"tokens": values.draw_short_length(), "output_tokens": _LONG_OUTPUT_TOKENS}
        for _ in range(random.randint(1, 3))
    ]
    return decoders + [
        generate_limit_request(values)[0]
        | {"start_after": [random.randrange(len(decoders))], "start_on": "first_token"}
        for _ in range(random.randint(1, 3))
    ]


def generate_full_pool(values: ValueSource) -> list[Entry]:
    """Concurrent requests whose total is near the capacity of a pool, or above it."""
    random, capacity = values.random, values.draw_capacity()
    total_tokens = capacity * random.choice((0.98, 1, 1.02, 1.5))
    count = max(random.randint(2, 4), -(-capacity // values.max_tokens))
    weights = [random.choice((1, 1, 2)) for _ in range(count)]
    return [
        {
            "tokens": total_tokens * weight / sum(weights),
            "output_tokens": values.draw_output_length(),
        }
        for weight in weights
    ]


def generate_resumed_prompts(values: ValueSource) -> list[Entry]:
    """Prompts that end, and are then extended at the same time from their cached prefixes."""
    random, capacity = values.random, values.draw_capacity()
    root_count = random.randint(1, 2)
    entries: list[Entry] = [
        {"tokens": min(capacity, values.max_tokens) * random.uniform(0.1, 0.45)}
        for _ in range(root_count)
    ]
    for index in range(random.randint(2, 3)):
        entry: Entry = {"tokens": values.draw_long_length(), "start_after": [*range(root_count)]}
        if random.random() < 0.8:
            root = index % root_count
            entry["prefix"] = {"request": root, "tokens": entries[root]["tokens"]}
        entries.append(entry)
    return entries


def generate_shared_prefix(values: ValueSource) -> list[Entry]:
    """Requests that share a prefix during its prefill, some with no token of their own."""
    random, root_tokens = values.random, values.draw_length()
    entries: list[Entry] = [{"tokens": root_tokens, "output_tokens": values.draw_output_length()}]
    for _ in range(random.randint(1, 4)):
        shared_tokens = random.choice((root_tokens, min(values.draw_length(), root_tokens)))
        entries.append(
            {
                "tokens": shared_tokens + random.choice((0, 1, values.draw_length())),
                "output_tokens": values.draw_output_length(),
                "start_seconds": random.choice((0, values.draw_prefill_delay(root_tokens))),
                "prefix": {"request": 0, "tokens": shared_tokens},
            }
        )
    return entries


def generate_cancellations(values: ValueSource) -> list[Entry]:
    """Cancellations while queued, in prefill and in decode, around a chunked prefill."""
    random, long_tokens = values.random, values.draw_long_length()
    decoder: Entry = {"tokens": values.draw_short_length(), "output_tokens": _LONG_OUTPUT_TOKENS}
    prefill: Entry = {"tokens": long_tokens, "start_after": [0], "start_on": "first_token"}
    queued = prefill | {"tokens": values.draw_length()}
    decoder["cancel_after_output_tokens"] = random.choice((None, 1, 2, 3, 8))
    for entry in (prefill, queued):
        if random.random() < 0.5:
            entry["cancel_after_seconds"] = values.draw_prefill_delay(long_tokens)
    return [decoder, prefill, queued, {"tokens": values.draw_length(), "start_after": [0, 1, 2]}]


def generate_burst(values: ValueSource) -> list[Entry]:
    """More simultaneous requests than can run, then one that needs the drained pool."""
    random = values.random
    count = (values.limits.max_running_requests or 16) + random.randint(1, 16)
    burst: Entry = {
        "tokens": values.draw_short_length(),
        "output_tokens": values.draw_output_length(),
        "count": min(count, MAX_BURST_REQUESTS),
        "cancel_after_seconds": random.choice((None, None, values.draw_prefill_delay(count * 64))),
    }
    return [burst, {"tokens": values.draw_long_length(), "start_after": [0]}]


def generate_overtaking_stream(values: ValueSource) -> list[Entry]:
    """A steady stream of short requests, and a long one that arrives within it."""
    random, short_tokens = values.random, values.draw_short_length()
    interval_seconds = random.choice((0.01, 0.02, 0.04))
    stream: Entry = {
        "tokens": short_tokens,
        "output_tokens": random.choice((4, 8, 17)),
        "count": random.choice((24, 48)),
        "interval_seconds": interval_seconds,
    }
    return [stream, generate_long_request(values)[0] | {"start_seconds": interval_seconds / 2}]


def fit_entries(entries: list[Entry], values: ValueSource) -> list[Entry]:
    """Clamps lengths to the limit, and prefixes and cancellations to their requests."""
    fitted: list[Entry] = []
    for entry in _fit_running_tokens(entries, values):
        output_tokens = min(entry.get("output_tokens", 0), values.max_tokens - 1)
        # A server generates at least one token.
        max_prompt_tokens = values.max_tokens - max(output_tokens, 1)
        tokens = values.clamp_length(min(entry["tokens"], max_prompt_tokens))
        changes: Entry = {"tokens": tokens, "output_tokens": output_tokens}
        if prefix := entry.get("prefix"):
            available_tokens = min(tokens, fitted[prefix["request"]]["tokens"])
            shared_tokens = min(values.clamp_length(prefix["tokens"]), available_tokens)
            changes["prefix"] = prefix | {"tokens": shared_tokens}
        if (entry.get("cancel_after_output_tokens") or 0) >= output_tokens:
            changes["cancel_after_output_tokens"] = None
        fitted.append(entry | changes)
    return fitted


def _fit_running_tokens(entries: list[Entry], values: ValueSource) -> list[Entry]:
    """Scales all lengths, so that the longest requests can run together."""
    limits = values.limits
    final_lengths = sorted(
        (
            entry["tokens"] + entry.get("output_tokens", 0)
            for entry in entries
            for _ in range(entry.get("count", 1))
        ),
        reverse=True,
    )[: limits.max_running_requests]
    if not limits.max_running_tokens or len(final_lengths) == 1:
        return entries
    available_tokens = limits.max_running_tokens - _ROUNDING_TOKENS * len(final_lengths)
    factor = max(0, min(available_tokens / sum(final_lengths), 1))
    return [
        entry | {key: int(factor * entry.get(key, 0)) for key in ("tokens", "output_tokens")}
        for entry in entries
    ]


CONCURRENT_STRATEGIES: tuple[Strategy, ...] = (
    generate_mixed_batch,
    generate_cancellations,
    generate_shared_prefix,
    generate_resumed_prompts,
    generate_full_pool,
    generate_overtaking_stream,
    generate_burst,
)
STRATEGIES = (generate_limit_request, generate_long_request, *CONCURRENT_STRATEGIES)
