"""Checks the limits of attention kernels: block table width, tile size and 32-bit offsets."""

from collections.abc import Iterable

from stallscope.harness.check.results import CheckResult, Figures
from stallscope.harness.engine import sizing
from stallscope.kernels.tiles import (
    SHARED_MEMORY,
    WIDEST_KV_TILE,
    get_padded_width,
)

INT32_OFFSETS = 2**31


def check_table_width(max_length: int, block_size: int) -> CheckResult:
    width = sizing.count_blocks(max_length, block_size)
    # A block that does not divide the tile is split into kernel blocks, which this does not model.
    multiple = 1 if WIDEST_KV_TILE % block_size else WIDEST_KV_TILE // block_size
    aligned_width = sizing.align_table_width(width, multiple)
    aligned_length = aligned_width * block_size
    arithmetic = (
        f"cdiv({max_length:,}, {block_size}) = {width:,}; "
        f"{width:,} % {multiple} = {width % multiple}"
    )
    if width == aligned_width:
        summary = f"The block table's width of {width:,} is a multiple of {multiple}."
        return CheckResult(
            "table-width", summary, arithmetic, {"width": width, "multiple": multiple}
        )
    return CheckResult(
        "table-width",
        f"The block table's width of {width:,} is not a multiple of {multiple}, which crashes a "
        f"back end that reads {WIDEST_KV_TILE} keys at a time.",
        arithmetic,
        {
            "width": width,
            "multiple": multiple,
            "good_width": aligned_width,
            "next_good_length": aligned_length,
        },
        fix=f"Use a maximum length of {aligned_length:,}, or pad the table, "
        f"to reach {aligned_width:,}.",
    )


def _compute_tile_bytes(tile: int, width: int) -> int:
    """Two operand tiles and one of scores, at two bytes an element."""
    return 2 * tile * (2 * width + tile)


def check_tile_size(head_dim: int, capabilities: Iterable[int]) -> CheckResult:
    tile, width = WIDEST_KV_TILE, get_padded_width(head_dim)
    required = _compute_tile_bytes(tile, width)
    limits = {f"sm_{capability}": SHARED_MEMORY[capability] for capability in capabilities}
    exceeded = {name: limit for name, limit in limits.items() if limit < required}
    smallest_limit = min(limits.values())
    demand = f"A {tile} tile at head size {head_dim} needs {required:,} bytes of shared memory"
    arithmetic = f"2 * {tile} * (2 * {width} + {tile}) = {required:,}"
    figures: Figures = {"head_dim": head_dim, "needed_bytes": required}
    if not exceeded:
        summary = f"{demand}, and at least {smallest_limit:,} are available."
        return CheckResult("tile-overflow", summary, arithmetic, figures | {"limits": limits})
    while _compute_tile_bytes(tile, width) > smallest_limit:
        tile //= 2
    available = ", ".join(f"{name} has {limit:,}" for name, limit in exceeded.items())
    return CheckResult(
        "tile-overflow",
        f"{demand}; {available}.",
        arithmetic,
        figures | {"limits": exceeded, "fitting_tile": tile},
        fix=f"Choose the tile from the head size and the device: {tile} needs "
        f"{_compute_tile_bytes(tile, width):,} bytes.",
    )


def count_int32_rows(stride: int) -> int:
    return INT32_OFFSETS // stride


def check_int32_offsets(tensor: str, rows: int, stride: int, setting: str) -> CheckResult:
    """`setting` names what the user lowers to reduce `rows`."""
    safe_rows = count_int32_rows(stride)
    arithmetic = f"2^31 / {stride:,} values a row = {safe_rows:,} rows"
    figures: Figures = {
        "tensor": tensor,
        "rows": rows,
        "stride": stride,
        "first_wrapped_row": safe_rows,
    }
    if rows <= safe_rows:
        summary = f"32-bit offsets reach all {rows:,} rows of {tensor}."
        return CheckResult("int32-wrap", summary, arithmetic, figures)
    return CheckResult(
        "int32-wrap",
        f"32-bit offsets into {tensor} wrap at row {safe_rows:,} of {rows:,}, which gives wrong "
        "output or a crash.",
        arithmetic,
        figures,
        fix=f"Compute offsets in 64 bits, or keep {setting} to {safe_rows:,} tokens.",
    )
