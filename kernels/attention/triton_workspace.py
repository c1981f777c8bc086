"""A workspace with one row per multiprocessor: a lock, then the buffer of the lock's holder."""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language.extra.cuda import smid

from stallscope.kernels import tiles

LOCK_WORDS = tl.constexpr(tiles.LOCK_WORDS)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def acquire_buffer(
    workspace: tl.tensor, ROW_COUNT: tl.constexpr, BUFFER_WORDS: tl.constexpr
) -> tl.tensor:
    """Locks a row and returns its buffer. The search starts at the multiprocessor's own row."""
    row = (tl.program_id(0) if _IS_INTERPRETED else smid()) % ROW_COUNT
    while tl.atomic_cas(workspace + row * (LOCK_WORDS + BUFFER_WORDS), 0, 1) != 0:
        row = (row + 1) % ROW_COUNT
    return workspace + row * (LOCK_WORDS + BUFFER_WORDS) + LOCK_WORDS


@triton.jit
def release_buffer(buffer: tl.tensor) -> None:
    tl.debug_barrier()
    tl.atomic_xchg(buffer - LOCK_WORDS, 0)
