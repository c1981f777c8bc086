"""Finds the earlier request that shares a prompt's prefix. Its hashes never leave the process."""

from array import array
from collections.abc import Sequence

_MIN_PREFIX_TOKENS = 16
_CHUNK_TOKENS = 256
_GENERATION_CAPACITY = 1 << 15


class PrefixIndex:
    """Remembers at least the last _GENERATION_CAPACITY chunks: 8 million tokens of long prompts."""

    def __init__(self) -> None:
        self._current: dict[int, int] = {}
        self._previous: dict[int, int] = {}

    def add_prompt(
        self, request_index: int, token_ids: Sequence[int], salt: str | None
    ) -> tuple[int, int]:
        """Returns the latest request with the longest shared prefix, and that length."""
        if len(self._current) > _GENERATION_CAPACITY:
            self._current, self._previous = {}, self._current
        match = (0, 0)
        prefix_hash, start, end = hash(salt), 0, _MIN_PREFIX_TOKENS
        # An array's bytes hash faster than its elements.
        view = memoryview(token_ids) if isinstance(token_ids, array) else None
        while end <= len(token_ids):
            chunk = view[start:end].tobytes() if view else tuple(token_ids[start:end])
            prefix_hash = hash((prefix_hash, chunk))
            if match[1] == start:
                earlier_index = self._current.get(prefix_hash, self._previous.get(prefix_hash))
                if earlier_index is not None:
                    match = (earlier_index, end)
            self._current[prefix_hash] = request_index
            start, end = end, end + min(end, _CHUNK_TOKENS)
        return match
