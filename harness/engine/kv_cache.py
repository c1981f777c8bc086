"""Block bookkeeping for paged KV pools: reference counts, the free list and the prefix cache."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stallscope.harness.engine.sizing import (
    NULL_BLOCK,
    PoolSpec,
    count_blocks,
    count_usable_blocks,
)
from stallscope.scenarios.traces import TokenSegment

Blocks = NDArray[np.int32]
_NO_CACHE_KEY = -1


class BlockPool:
    """A block's cache key is its table index and the token stream of its last position."""

    def __init__(self, spec: PoolSpec, block_count: int, block_size: int, step_tokens: int) -> None:
        self.spec = spec
        self.block_size = block_size
        self.step_tokens = step_tokens
        self.capacity = count_usable_blocks(block_count)
        self.free_count = self.capacity
        self._reference_counts = np.zeros(block_count, np.int32)
        self._release_numbers = np.zeros(block_count, np.int64)
        self._release_count = 0
        # Shuffled, as in a long-running server, so that a kernel cannot assume contiguous pages.
        shuffled = 1 + np.random.default_rng(block_count).permutation(self.capacity)
        self._free_list: deque[tuple[int, Blocks]] = deque([(0, shuffled.astype(np.int32))])
        """Release numbers and their blocks, oldest first. A block retained since then is stale."""
        self._cache_keys = np.full(block_count, _NO_CACHE_KEY, np.int64)
        self._stream_tables: dict[int, Blocks] = {}

    def count_peak_blocks(self, tokens: int) -> int:
        return self.spec.count_peak_blocks(tokens, self.step_tokens, self.block_size)

    def find_first_live_block(self, computed: int) -> int:
        return self.spec.find_first_live_block(computed, self.block_size)

    def allocate_blocks(self, count: int) -> Blocks:
        """Takes the least recently released blocks, and evicts them from the prefix cache."""
        if count > self.free_count:
            raise ValueError(
                f"{count} blocks requested from the {self.spec.kind} pool, {self.free_count} free"
            )
        parts = []
        while count:
            release_number, batch = self._free_list.popleft()
            if len(batch) > count:
                self._free_list.appendleft((release_number, batch[count:]))
                batch = batch[:count]
            is_free = self._reference_counts[batch] == 0
            parts.append(batch[is_free & (self._release_numbers[batch] == release_number)])
            count -= len(parts[-1])
        blocks = np.concatenate(parts)
        self._cache_keys[blocks] = _NO_CACHE_KEY
        self.retain_blocks(blocks)
        return blocks

    def retain_blocks(self, blocks: Blocks) -> None:
        self.free_count -= int(np.count_nonzero(self._reference_counts[blocks] == 0))
        self._reference_counts[blocks] += 1

    def release_blocks(self, blocks: Blocks) -> None:
        """Later blocks of a table are evicted first, because only a prefix can be reused."""
        self._reference_counts[blocks] -= 1
        freed = blocks[self._reference_counts[blocks] == 0]
        self.free_count += len(freed)
        self._release_count += 1
        self._release_numbers[freed] = self._release_count
        self._free_list.append((self._release_count, freed[::-1]))

    def cache_blocks(self, segments: Sequence[TokenSegment], table: Blocks, indices: range) -> None:
        """Adds the completed blocks at `indices` of `table` to the prefix cache."""
        for stream, span in self._split_by_stream(segments, indices):
            if stream not in self._stream_tables:
                self._stream_tables[stream] = np.zeros(len(table), np.int32)
            self._stream_tables[stream][span] = table[span]
            self._cache_keys[table[span]] = stream << 32 | np.arange(span.start, span.stop)

    def find_cached_blocks(self, segments: Sequence[TokenSegment], count: int) -> Blocks:
        """The first `count` blocks of `segments`, with the null block for each cache miss."""
        blocks = np.zeros(count, np.int32)
        for stream, span in self._split_by_stream(segments, range(count)):
            if stream in self._stream_tables:
                candidates = self._stream_tables[stream][span]
                keys = stream << 32 | np.arange(span.start, span.stop)
                blocks[span] = np.where(
                    self._cache_keys[candidates] == keys, candidates, NULL_BLOCK
                )
        return blocks

    def _split_by_stream(
        self, segments: Sequence[TokenSegment], indices: range
    ) -> Iterator[tuple[int, slice]]:
        for segment in segments:
            start = max(segment.start // self.block_size, indices.start)
            stop = min(segment.stop // self.block_size, indices.stop)
            if start < stop:
                yield segment.stream, slice(start, stop)


@dataclass
class BlockAllocation:
    """One request's blocks in one pool: the non-null entries in [start, stop) of `table`.

    A state pool stores one block per step, at the index of the step's last token.
    """

    pool: BlockPool
    table: Blocks
    start: int = 0
    stop: int = 0
    block_count: int = 0

    def get_blocks(self, stop: int | None = None) -> Blocks:
        entries = self.table[self.start : self.stop if stop is None else stop]
        blocks: Blocks = entries[entries != NULL_BLOCK]
        return blocks

    def count_missing_blocks(self, tokens: int) -> int:
        missing = max(count_blocks(tokens, self.pool.block_size) - self.stop, 0)
        return min(missing, 1) if self.pool.spec.kind == "state" else missing

    def attach_prefix(self, cached_blocks: Blocks) -> None:
        """Starts an empty allocation from those of `cached_blocks` that are still live."""
        self.stop = len(cached_blocks)
        self.start = self.pool.find_first_live_block(self.stop * self.pool.block_size)
        self.table[self.start : self.stop] = cached_blocks[self.start :]
        self.block_count = self.stop - self.start
        self.pool.retain_blocks(cached_blocks[self.start :])

    def grow_to(self, tokens: int) -> None:
        if count := self.count_missing_blocks(tokens):
            self.stop = count_blocks(tokens, self.pool.block_size)
            self.table[self.stop - count : self.stop] = self.pool.allocate_blocks(count)
            self.block_count += count

    def cache_step(self, segments: Sequence[TokenSegment], start: int, stop: int) -> None:
        """Caches the blocks that the step over the positions [start, stop) has completed."""
        block_size = self.pool.block_size
        indices = range(start // block_size, stop // block_size)
        if self.pool.spec.kind == "state":
            # A state can be resumed only at the exact position at which it was written.
            indices = range(0) if stop % block_size else indices[-1:]
        if indices:
            self.pool.cache_blocks(segments, self.table, indices)

    def release_before(self, index: int) -> None:
        if index > self.start:
            blocks = self.get_blocks(index)
            self.pool.release_blocks(blocks)
            self.block_count -= len(blocks)
            self.table[self.start : index] = NULL_BLOCK
            self.start = index


def find_cached_prefix(
    pools: Sequence[BlockPool], segments: Sequence[TokenSegment], max_blocks: int
) -> list[Blocks]:
    """For each pool, the table of the longest prefix whose live blocks are cached in every pool."""
    tables = [pool.find_cached_blocks(segments, max_blocks) for pool in pools]
    length, is_settled = max_blocks, False
    while length and not is_settled:
        is_settled = True
        for pool, table in zip(pools, tables, strict=True):
            # At least one block, or a window of 1 would find every prompt already computed.
            start = max(min(pool.find_first_live_block(length * pool.block_size), length - 1), 0)
            (misses,) = np.nonzero(table[start:length] == NULL_BLOCK)
            if len(misses):
                # The prefix must end in a cached block before the first miss.
                (hits,) = np.nonzero(table[: start + misses[0]])
                length, is_settled = int(hits[-1]) + 1 if len(hits) else 0, False
    return [table[:length] for table in tables]
