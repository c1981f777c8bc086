"""RMS norm, RoPE and the scattered write, in one pass over the rows."""

import triton
import triton.language as tl

from stallscope.kernels.triton_beacon import mark

TWO_PI = tl.constexpr(6.283185307179586)


@triton.jit
def _load_channels(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _square_channels(
    values: tl.tensor, channels: tl.tensor, NORM_DIM: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Returns the square of `values` in the channels below `NORM_DIM`, and 0 in the others."""
    if NORM_DIM < DIM:
        values = tl.where(channels < NORM_DIM, values, 0.0)
    return values * values


@triton.jit
def _normalize_channels(
    values: tl.tensor,
    channels: tl.tensor,
    inverse_rms: tl.tensor,
    norm_weight: tl.tensor,
    NORM_DIM: tl.constexpr,
) -> tl.tensor:
    """Scales the channels below `NORM_DIM`, and returns the others unchanged."""
    weight = tl.load(norm_weight + channels, mask=channels < NORM_DIM, other=0.0)
    return tl.where(channels < NORM_DIM, values * (inverse_rms * weight), values)


@triton.jit(do_not_specialize=["launch", "token_count"])
def norm_rope_write(
    source: tl.tensor,
    destination: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    norm_weight: tl.tensor,
    frequencies: tl.tensor,
    beacon: tl.tensor,
    launch: tl.tensor,
    token_count: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    DIM: tl.constexpr,
    NORM_DIM: tl.constexpr,
    PAIR_COUNT: tl.constexpr,
    PAIR_WIDTH: tl.constexpr,
    PREFIX_WIDTH: tl.constexpr,
    ROWS_PER_TILE: tl.constexpr,
    ROWS_PER_PROGRAM: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    """Writes token t of `source` to `destination[slots[t]]`. A row is one head of one token.

    A row's channels are an unrotated prefix, then the low and the high members of `PAIR_COUNT`
    pairs. `PREFIX_WIDTH` and `PAIR_WIDTH` are the sizes of those parts, padded to powers of two.
    """
    PREFIX_DIM: tl.constexpr = DIM - 2 * PAIR_COUNT
    start = tl.program_id(0).to(tl.int64) * ROWS_PER_PROGRAM
    stop = tl.minimum(start + ROWS_PER_PROGRAM, token_count.to(tl.int64) * HEAD_COUNT)
    first_token, last_token = start // HEAD_COUNT, (stop - 1) // HEAD_COUNT
    mark(beacon, launch, 0, 0, 0, first_token.to(tl.int32), last_token.to(tl.int32))
    pair = tl.arange(0, PAIR_WIDTH)[None, :]
    low_channels, high_channels = PREFIX_DIM + pair, PREFIX_DIM + PAIR_COUNT + pair
    for first_row in range(start, stop, ROWS_PER_TILE):
        row = (first_row + tl.arange(0, ROWS_PER_TILE))[:, None]
        pair_mask = (row < stop) & (pair < PAIR_COUNT)
        low = _load_channels(source + row * DIM + low_channels, pair_mask)
        high = _load_channels(source + row * DIM + high_channels, pair_mask)
        if PREFIX_DIM > 0:
            prefix_channels = tl.arange(0, PREFIX_WIDTH)[None, :]
            prefix_mask = (row < stop) & (prefix_channels < PREFIX_DIM)
            prefix = _load_channels(source + row * DIM + prefix_channels, prefix_mask)
        if norm_weight is not None:
            squares = _square_channels(low, low_channels, NORM_DIM, DIM)
            square_sum = tl.sum(squares + _square_channels(high, high_channels, NORM_DIM, DIM), 1)
            if PREFIX_DIM > 0:
                square_sum += tl.sum(_square_channels(prefix, prefix_channels, NORM_DIM, DIM), 1)
            inverse_rms = tl.rsqrt(square_sum / NORM_DIM + EPSILON)[:, None]
            low = _normalize_channels(low, low_channels, inverse_rms, norm_weight, NORM_DIM)
            high = _normalize_channels(high, high_channels, inverse_rms, norm_weight, NORM_DIM)
            if PREFIX_DIM > 0:
                prefix = _normalize_channels(
                    prefix, prefix_channels, inverse_rms, norm_weight, NORM_DIM
                )
        if frequencies is not None:
            # A float32 angle has an error of 0.01 radians at 256K, so it is reduced in float64.
            position = tl.load(positions + row // HEAD_COUNT, mask=row < stop, other=0)
            frequency = tl.load(frequencies + pair, mask=pair < PAIR_COUNT, other=0.0)
            cycles = position.to(tl.float64) * (frequency / tl.full([], TWO_PI, tl.float64))
            angle = (cycles - tl.floor(cycles)).to(tl.float32) * TWO_PI
            cos, sin = tl.cos(angle), tl.sin(angle)
            low, high = low * cos - high * sin, high * cos + low * sin
        slot = tl.load(slots + row // HEAD_COUNT, mask=row < stop, other=0)
        destination_rows = destination + (slot * HEAD_COUNT + row % HEAD_COUNT) * DIM
        tl.store(destination_rows + low_channels, low, mask=pair_mask)
        tl.store(destination_rows + high_channels, high, mask=pair_mask)
        if PREFIX_DIM > 0:
            tl.store(destination_rows + prefix_channels, prefix, mask=prefix_mask)
    mark(beacon, launch, 1)
