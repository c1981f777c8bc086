"""Block, pool and table arithmetic."""

from dataclasses import dataclass
from typing import Literal, Self

from stallscope.scenarios.models.shapes import Attention

NULL_BLOCK = 0
_STATE_BLOCKS_PER_REQUEST = 2
"""The state that a step reads, and the state that it writes."""


@dataclass(frozen=True)
class PoolSpec:
    """Identifies a KV pool. All layers that retain the same positions share one."""

    kind: Literal["full", "sliding", "chunked", "state"]
    span: int | None = None
    """The window of a sliding pool, or the attention chunk size of a chunked pool."""

    @classmethod
    def from_attention(cls, shape: Attention) -> Self:
        if shape.window:
            return cls("sliding", shape.window)
        return cls("chunked", shape.chunk) if shape.chunk else cls("full")

    def count_peak_blocks(self, tokens: int, step_tokens: int, block_size: int) -> int:
        peak = count_peak_blocks(tokens, self.span, step_tokens, block_size)
        return min(peak, _STATE_BLOCKS_PER_REQUEST) if self.kind == "state" else peak

    def find_first_live_block(self, computed: int, block_size: int) -> int:
        """The index of the oldest block that the token at position `computed` depends on."""
        if self.kind == "state":
            return max(computed - 1, 0) // block_size
        if self.kind == "chunked" and self.span:
            return (computed - computed % self.span) // block_size
        return find_first_live_block(computed, self.span, block_size)


def count_blocks(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def count_peak_blocks(tokens: int, window: int | None, step_tokens: int, block_size: int) -> int:
    """The maximum that one request holds at once. An unaligned window spans one more block."""
    total = count_blocks(tokens, block_size)
    if window is None:
        return total
    return min(total, count_blocks(window - 1 + step_tokens, block_size) + 1)


def find_first_live_block(computed: int, window: int | None, block_size: int) -> int:
    """The block index of the oldest key that the token at position `computed` attends to."""
    return 0 if window is None else max(computed - window + 1, 0) // block_size


def count_unrecycled_blocks(tokens: int, cached: int, window: int | None, block_size: int) -> int:
    """The blocks that a prompt holds if its prefill, which starts at `cached`, recycles none."""
    return count_blocks(tokens, block_size) - find_first_live_block(cached, window, block_size)


def count_pool_blocks(usable: int) -> int:
    """Adds the null block, which every pool reserves."""
    return usable + 1


def count_usable_blocks(blocks: int) -> int:
    return blocks - 1


def align_table_width(blocks: int, alignment: int) -> int:
    return -(-blocks // alignment) * alignment
