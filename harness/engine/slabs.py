"""Splits work on large tensors into slabs: row ranges that each take milliseconds."""

from collections.abc import Iterator

import torch


def get_slab_size(device: torch.device) -> int:
    """In tensor elements."""
    return 2**25 if device.type == "cuda" else 2**21


def split_into_slabs(rows: range, values_per_row: int, device: torch.device) -> Iterator[range]:
    rows_per_slab = max(get_slab_size(device) // values_per_row, 1)
    for start in range(rows.start, rows.stop, rows_per_slab):
        yield range(start, min(start + rows_per_slab, rows.stop))
