"""Faulty replacements for the members of `KernelComponents`."""

import secrets
import time
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from stallscope.kernels.tiles import Gpu, HeadShape, Tiles, get_padded_width

SPIN_TIMEOUT_SECONDS = 25
"""An injected spin ends after this timeout, even if nothing kills the process."""
_ROWS_PER_FLAG = 128
_SPIN_TIMEOUT_NANOSECONDS = tl.constexpr(SPIN_TIMEOUT_SECONDS * 10**9)
_KERNEL_ROWS_PER_FLAG = tl.constexpr(_ROWS_PER_FLAG)


@triton.jit
def wait_for_rows(state: tl.tensor, row: tl.tensor) -> None:
    """Spins until the flag of `row` is set. `state[0]` records a timeout, which ends all waits."""
    flag = state + 1 + row // _KERNEL_ROWS_PER_FLAG
    deadline = globaltimer() + _SPIN_TIMEOUT_NANOSECONDS
    while (tl.load(flag, volatile=True) | tl.load(state, volatile=True)) == 0:
        if globaltimer() > deadline:
            tl.store(state, 1)


class Barrier:
    """A `TileWait` with one flag per 128 query rows, which `set_flags(flags, row_count)` sets."""

    wait_on_gpu = wait_for_rows

    def __init__(self, set_flags: Callable[[torch.Tensor, int], None]) -> None:
        self._set_flags = set_flags
        self._state: torch.Tensor | None = None

    def create_state(self, row_count: int, device: torch.device) -> torch.Tensor:
        state = torch.zeros(1 + -(-row_count // _ROWS_PER_FLAG), dtype=torch.int32, device=device)
        if self._state is not None:
            # A timeout carries over, so that later layers do not spin again.
            state[:1] = self._state[:1]
        self._set_flags(state[1:], row_count)
        self._state = state
        return state

    def wait_on_cpu(self, state: torch.Tensor, row: int) -> None:
        deadline = time.monotonic() + SPIN_TIMEOUT_SECONDS
        while not (state[1 + row // _ROWS_PER_FLAG] or state[0]):
            state[0] = time.monotonic() > deadline


def signal_first_4k_rows(flags: torch.Tensor, row_count: int) -> None:
    """Sets the flags of the first 4,096 rows, regardless of `row_count`."""
    flags[: 4096 // _ROWS_PER_FLAG].fill_(1)


def signal_whole_tiles(flags: torch.Tensor, row_count: int) -> None:
    """Omits the last flag unless `row_count` is a multiple of 128."""
    flags[: row_count // _ROWS_PER_FLAG].fill_(1)


def signal_with_late_reset(flags: torch.Tensor, row_count: int) -> None:
    """Sets all flags, then clears the last with a probability of 1/5, as a racing reset would."""
    flags.fill_(1)
    if not secrets.randbelow(5):
        flags[-1:].zero_()


def choose_128_tiles(shape: HeadShape, gpu: Gpu, is_decode: bool) -> Tiles:
    """Returns a 128 by 128 tile, regardless of the shared memory that `shape` needs on `gpu`."""
    value_width = get_padded_width(shape.value_dim)
    return Tiles(row_count=128, key_count=128, value_width=value_width, warp_count=8, stage_count=1)


@triton.jit
def compute_wrapped_offset(row: tl.tensor, stride: tl.constexpr) -> tl.tensor:
    """Computes the offset in 32 bits. It clears the sign bit, so the address stays inside Q."""
    return (row * stride) & 0x7FFFFFFF
