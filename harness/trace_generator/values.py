"""Draws lengths and delays near the limits of a target."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from random import Random

from stallscope.harness.targets.base import TargetLimits

_DEFAULT_MAX_REQUEST_TOKENS = 8192
_SMALL_CHUNK_COUNT = 4
_DEFAULT_BLOCK_TOKENS = 16
_DEFAULT_CHUNK_TOKENS = 2048
_OUTPUT_LENGTHS = (0, 0, 1, 4, 17, 64)
_LIMIT_PROBABILITY = 0.7


def list_scales(limits: TargetLimits, max_tokens: int) -> list[int]:
    """The values of `ValueSource.max_tokens`: a few chunks, and then the context limit."""
    large = min(limits.max_request_tokens or _DEFAULT_MAX_REQUEST_TOKENS, max_tokens)
    # Room for one prompt token past the last chunk, and for one output token.
    small = _SMALL_CHUNK_COUNT * (limits.chunk_tokens or _DEFAULT_CHUNK_TOKENS) + 2
    return [small, large] if 1.5 * small < large else [large]


@dataclass(frozen=True)
class ValueSource:
    random: Random
    limits: TargetLimits
    estimate_prefill_seconds: Callable[[int], float]
    max_tokens: int
    """The greatest prompt + output length to draw."""

    @property
    def block_tokens(self) -> int:
        return self.limits.block_tokens or _DEFAULT_BLOCK_TOKENS

    @property
    def chunk_tokens(self) -> int:
        return self.limits.chunk_tokens or _DEFAULT_CHUNK_TOKENS

    @cached_property
    def limit_lengths(self) -> list[int]:
        """The lengths at which a request first needs another block, chunk, window or pool."""
        chunk, limits = self.chunk_tokens, self.limits
        lengths = {self.block_tokens, chunk, 2 * chunk, 3 * chunk, self.max_tokens}
        lengths |= {window + count * chunk for window in limits.window_tokens for count in range(3)}
        lengths |= {pool // divisor for pool in limits.pool_tokens for divisor in (1, 2, 3)}
        return sorted(length for length in lengths if 0 < length <= self.max_tokens)

    def clamp_length(self, tokens: float) -> int:
        return max(1, min(round(tokens), self.max_tokens))

    def draw_length(self) -> int:
        random = self.random
        if random.random() > _LIMIT_PROBABILITY:
            return self.clamp_length(math.exp(random.uniform(0, math.log(self.max_tokens))))
        offset = random.choice((-self.block_tokens, -1, 0, 1, 1, self.block_tokens))
        return self.clamp_length(random.choice(self.limit_lengths) + offset)

    def draw_short_length(self) -> int:
        return self.clamp_length(self.random.randint(1, min(8 * self.block_tokens, 512)))

    def draw_long_length(self, maximum_probability: float = 1 / 3) -> int:
        """`max_tokens`, or a length in the upper half of the range."""
        is_maximum = self.random.random() < maximum_probability
        return self.clamp_length(
            self.max_tokens * (1 if is_maximum else self.random.uniform(0.5, 1))
        )

    def draw_output_length(self) -> int:
        return self.random.choice(_OUTPUT_LENGTHS)

    def draw_capacity(self) -> int:
        """The size of one KV pool, limited to what a few requests can fill."""
        capacity = self.random.choice(self.limits.pool_tokens or (self.max_tokens,))
        return min(capacity, 8 * self.max_tokens)

    def draw_prefill_delay(self, tokens: int) -> float:
        """A time within the prefill of a prompt of `tokens`."""
        return round(self.estimate_prefill_seconds(tokens) * self.random.uniform(0.05, 0.8), 3)
