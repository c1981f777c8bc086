"""The requests of a trace, and the tokens of their prompts."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass

# Every vocabulary has ids 128 to 255. A higher id can kill the engine, and low ids are special.
_TO_TOKEN_ID = bytes(128 + value % 128 for value in range(256))
_UNIQUE_TOKEN_COUNT = 32


@dataclass(frozen=True)
class PlannedRequest:
    segments: Sequence[tuple[int, int, int]]
    """The prompt: for each (stream, start, stop), those positions of that token stream."""
    output_tokens: int = 1
    shared_tokens: int = 0
    """The length of the prefix that it shares with an earlier request."""
    start_seconds: float = 0
    start_after: Sequence[int] = ()
    start_on: str = "end"
    cancel_after_seconds: float | None = None
    cancel_after_output_tokens: int | None = None

    @property
    def prompt_tokens(self) -> int:
        return self.segments[-1][2]


def generate_prompt(request: PlannedRequest, seed: int, salt: str) -> bytes:
    """One token id per byte. A new `salt` changes the first tokens, so that no cache has them."""
    parts = []
    for stream, start, stop in request.segments:
        unique = random.Random(f"{salt}/{stream}").randbytes(_UNIQUE_TOKEN_COUNT)
        # randbytes extends a shorter result only for multiples of 4.
        seeded = random.Random(f"{seed}/{stream}").randbytes(stop + -stop % 4)
        parts.append((unique + seeded)[start:stop])
    return b"".join(parts).translate(_TO_TOKEN_ID)
