"""Keeps the traces that reached new scheduler states, and mutates them."""

from collections import Counter
from collections.abc import Set

from stallscope.harness.trace_generator.strategies import STRATEGIES, Entry
from stallscope.harness.trace_generator.values import ValueSource

_MAX_ENTRIES = 12
_MAX_MUTATIONS = 3


class Corpus:
    def __init__(self) -> None:
        self.state_counts: Counter[str] = Counter()
        """For each scheduler state, the number of traces that reached it."""
        self._traces: list[tuple[list[Entry], Set[str]]] = []

    def add_trace(self, entries: list[Entry], states: Set[str]) -> None:
        if any(state not in self.state_counts for state in states):
            self._traces.append((entries, states))
        self.state_counts.update(states)

    def generate_mutant(self, values: ValueSource) -> list[Entry]:
        """Mutates a kept trace, chosen by how rare its rarest state is."""
        random = values.random
        if self._traces:
            weights = [
                1 / min(self.state_counts[state] for state in states) for _, states in self._traces
            ]
            original = random.choices(self._traces, weights)[0][0]
        else:
            original = random.choice(STRATEGIES)(values)
        entries = [dict(entry) for entry in original]
        for _ in range(random.randint(1, _MAX_MUTATIONS)):
            _mutate_entries(entries, values)
        return entries


def _mutate_entries(entries: list[Entry], values: ValueSource) -> None:
    random = values.random
    if len(entries) < _MAX_ENTRIES and random.random() < 0.3:
        entries.append(random.choice(entries) | {"count": 1})
        return
    index = random.randrange(len(entries))
    entry = entries[index]
    delay = values.draw_prefill_delay(values.clamp_length(random.choice(entries)["tokens"]))
    changes: list[Entry] = [
        {"output_tokens": values.draw_output_length()},
        {"start_seconds": delay},
        {"cancel_after_seconds": random.choice((delay, None))},
        {"cancel_after_output_tokens": random.randint(1, 4), "output_tokens": 17},
    ]
    # A long prompt in each copy of a burst would take the whole budget.
    if entry.get("count", 1) == 1:
        changes += [{"tokens": values.draw_length()}, {"tokens": values.draw_long_length()}]
    if index:
        earlier = random.randrange(index)
        changes += [
            {"prefix": {"request": earlier, "tokens": values.draw_length()}},
            {"start_after": [earlier], "start_on": random.choice(("end", "first_token"))},
            {"start_after": []},
        ]
    entry.update(random.choice(changes))
