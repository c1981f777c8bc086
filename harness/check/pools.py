"""The block arithmetic of a KV pool that serves groups of layers."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from stallscope.harness.engine.sizing import count_blocks
from stallscope.scenarios.models.shapes import LayerKind


@dataclass(frozen=True)
class LayerGroups:
    """`count` groups of layers of one kind. A request takes blocks for each group."""

    kind: LayerKind
    count: int
    block_size: int
    span: int | None = None
    """The sliding window or the attention chunk. None if the layers release no block."""
    state_blocks: int = 0
    """For recurrent layers: the blocks that a request holds, whatever its length."""

    def count_uncapped_blocks(self, tokens: int) -> int:
        """The blocks of a cold prompt of `tokens` if none were released during its prefill."""
        return self.count * (1 if self.state_blocks else count_blocks(tokens, self.block_size))

    def count_reserved_blocks(self, tokens: int, in_flight_tokens: int) -> int:
        """vLLM's bound on what one request holds. A window may straddle one more block."""
        if self.state_blocks:
            return self.count * self.state_blocks
        is_sliding = self.kind == "sliding"
        held = min(tokens, self.span - is_sliding + in_flight_tokens) if self.span else tokens
        return self.count * (count_blocks(held, self.block_size) + is_sliding)

    def count_required_blocks(self, tokens: int, in_flight_tokens: int) -> int:
        """The most blocks that a request of `tokens` holds at once."""
        reserved = self.count_reserved_blocks(tokens, in_flight_tokens)
        return min(reserved, self.count_uncapped_blocks(tokens)) if self.span else reserved

    def format_uncapped_term(self, tokens: int) -> str:
        term = "1" if self.state_blocks else f"cdiv({tokens:,}, {self.block_size})"
        return self._multiply_term(term)

    def format_reserved_term(self, tokens: int, in_flight_tokens: int) -> str:
        if self.state_blocks:
            return self._multiply_term(f"{self.state_blocks} state blocks")
        is_sliding = self.kind == "sliding"
        held = f"{tokens:,}"
        if self.span and self.span - is_sliding + in_flight_tokens < tokens:
            held = f"{self.span:,}{' - 1' * is_sliding} + {in_flight_tokens:,}"
        term = f"cdiv({held}, {self.block_size})"
        return self._multiply_term(f"({term} + 1)" if is_sliding else term)

    def _multiply_term(self, term: str) -> str:
        return f"{self.count} * {term}" if self.count > 1 else term


@dataclass(frozen=True)
class PoolLayout:
    name: str
    """`shared`, or the kind of layer that has this pool to itself."""
    groups: tuple[LayerGroups, ...]
    in_flight_tokens: int
    block_bytes: int = 0
    null_blocks: int = 1
    """The blocks that the pool reserves and never allocates."""

    @property
    def label(self) -> str:
        return "one shared pool (vLLM)" if self.name == "shared" else f"a separate {self.name} pool"

    @property
    def recycles_blocks(self) -> bool:
        return any(groups.span for groups in self.groups)

    def count_uncapped_blocks(self, tokens: int) -> int:
        return sum(groups.count_uncapped_blocks(tokens) for groups in self.groups)

    def count_required_blocks(self, tokens: int) -> int:
        in_flight = self.in_flight_tokens
        return sum(groups.count_required_blocks(tokens, in_flight) for groups in self.groups)

    def count_sizing_blocks(self, tokens: int) -> int:
        """The usable blocks that a maximum length of `tokens` needs. vLLM checks its own bound."""
        if self.name != "shared":
            return self.count_required_blocks(tokens)
        in_flight = self.in_flight_tokens
        return sum(groups.count_reserved_blocks(tokens, in_flight) for groups in self.groups)

    def count_minimum_blocks(self, max_length: int) -> int:
        return self.count_sizing_blocks(max_length) + self.null_blocks

    def format_uncapped_sum(self, tokens: int) -> str:
        terms = " + ".join(groups.format_uncapped_term(tokens) for groups in self.groups)
        return f"{terms} = {self.count_uncapped_blocks(tokens):,}"

    def format_sizing_sum(self, tokens: int) -> str:
        in_flight = self.in_flight_tokens
        terms = " + ".join(
            groups.format_uncapped_term(tokens)
            if self.name != "shared"
            and groups.count_uncapped_blocks(tokens) == self.count_required_blocks(tokens)
            else groups.format_reserved_term(tokens, in_flight)
            for groups in self.groups
        )
        return f"{terms} = {self.count_sizing_blocks(tokens):,}"


def find_longest_length(compute_cost: Callable[[int], int], capacity: int, max_length: int) -> int:
    """The largest length up to `max_length` whose cost is within `capacity`, or 0."""
    return bisect_right(range(1, max_length + 1), capacity, key=compute_cost)
