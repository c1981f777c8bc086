"""Predicts a cold prefill's time from the nearest length that was measured."""

CALIBRATION_TOKENS = 2048
# The length at which attention costs as much as the other operations. Real models have a higher
# one, so the first gives an upper bound.
_MIN_CROSSOVER_TOKENS = 256
_TYPICAL_CROSSOVER_TOKENS = 16_384


class PrefillTimeEstimator:
    def __init__(self) -> None:
        self._measurements: dict[int, tuple[int, float]] = {}
        """For each power of two, the tokens and seconds of the latest request."""

    def add_measurement(self, tokens: int, seconds: float) -> None:
        self._measurements[tokens.bit_length()] = (tokens, seconds)

    @property
    def max_tokens(self) -> int:
        return max((tokens for tokens, _ in self._measurements.values()), default=0)

    def estimate_max_seconds(self, tokens: int) -> float:
        measured_tokens, seconds = self._find_nearest(tokens)
        return seconds * max(_get_cost_ratio(tokens, measured_tokens, _MIN_CROSSOVER_TOKENS), 1)

    def estimate_typical_seconds(self, tokens: int) -> float:
        measured_tokens, seconds = self._find_nearest(tokens)
        return seconds * _get_cost_ratio(tokens, measured_tokens, _TYPICAL_CROSSOVER_TOKENS)

    def estimate_linear_seconds(self, tokens: int) -> float:
        measured_tokens, seconds = self._find_nearest(tokens)
        return seconds * max(tokens / measured_tokens, 1)

    def _find_nearest(self, tokens: int) -> tuple[int, float]:
        key = min(self._measurements, key=lambda bits: abs(bits - tokens.bit_length()), default=0)
        return self._measurements.get(key, (1, 0.0))


def _get_cost_ratio(tokens: int, reference_tokens: int, crossover_tokens: int) -> float:
    cost, reference_cost = (
        count * (1 + count / 2 / crossover_tokens) for count in (tokens, reference_tokens)
    )
    return cost / reference_cost
