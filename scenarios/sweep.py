"""Seeded random lengths, identical on every machine."""

from random import Random
from typing import Self

from pydantic import Field, model_validator

from stallscope.scenarios.strict import Length, StrictModel

MAX_LENGTHS = 10_000


class Sweep(StrictModel):
    random: int = Field(ge=1, le=MAX_LENGTHS)
    """The number of lengths."""
    shortest: Length = 1
    longest: Length
    seed: int = 0

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.shortest > self.longest:
            raise ValueError("shortest is more than longest")
        return self

    def generate_lengths(self) -> list[int]:
        """Log-uniform. It uses only `random()`, which is stable across Python versions."""
        draw_uniform, ratio = Random(self.seed).random, self.longest / self.shortest
        return [round(self.shortest * ratio ** draw_uniform()) for _ in range(self.random)]
