"""Searches for the shortest failing length, given only a predicate on lengths."""

from collections.abc import Callable
from dataclasses import dataclass

# One past round numbers, because many failures spare round lengths and few spare the others.
_ASCENDING_LENGTHS = (1, 17, 129, 1025, 4097, 16_385, 65_537, 262_145, 1_048_577, 4_194_305)
_NARROW_WIDTH = 128
_PREDICTION_ERRORS = (0, 16, 256)


@dataclass
class Bracket:
    """Both bounds are valid after every trial, so an interrupted search still has a result."""

    failing_tokens: int
    passing_tokens: int = 0

    @property
    def is_exact(self) -> bool:
        return self.failing_tokens == self.passing_tokens + 1

    def narrow(self, fails_at: Callable[[int], bool], predicted_tokens: int | None = None) -> None:
        """Makes the bracket exact. A correct `predicted_tokens` needs two calls of `fails_at`."""

        def try_length(tokens: int) -> None:
            if self.passing_tokens < tokens < self.failing_tokens:
                if fails_at(tokens):
                    self.failing_tokens = tokens
                else:
                    self.passing_tokens = tokens

        if predicted_tokens:
            for error in _PREDICTION_ERRORS:
                for offset in (error, error - 1, -error, -error - 1):
                    try_length(predicted_tokens + offset)
        # In ascending order, because short trials are cheap.
        for tokens in _ASCENDING_LENGTHS:
            try_length(tokens)
        try_length(self.failing_tokens - 1)
        while self.failing_tokens - self.passing_tokens > _NARROW_WIDTH:
            try_length(self._get_aligned_midpoint())
        try_length(self.passing_tokens + 1)
        while not self.is_exact:
            try_length(self._get_aligned_midpoint())

    def _get_aligned_midpoint(self) -> int:
        """The length in the bracket with the most trailing zero bits, as limits tend to have."""
        low, high = self.passing_tokens, self.failing_tokens - 1
        zero_bit_count = (low ^ high).bit_length() - 1
        return high >> zero_bit_count << zero_bit_count
