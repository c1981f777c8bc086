"""The device side of the beacon. beacon/beacon_file.py defines the memory layout."""

import triton
import triton.language as tl


@triton.jit
def mark(
    beacon: tl.tensor,
    launch: tl.tensor,
    done: tl.tensor,
    sequence: tl.tensor = 0,
    head: tl.tensor = 0,
    first_query: tl.tensor = 0,
    last_query: tl.tensor = -1,
    first_key: tl.tensor = 0,
    last_key: tl.tensor = -1,
    field_indices: tl.tensor = None,
) -> None:
    """Writes this program's slot with one write-through store to host memory.

    A Gluon kernel passes `field_indices`, the range 0 to 7 with an explicit layout.
    """
    if beacon is not None:
        if field_indices is None:
            field_indices = tl.arange(0, 8)
        slot = tl.where(field_indices == 0, launch, done)
        slot = tl.where(field_indices == 2, sequence, slot)
        slot = tl.where(field_indices == 3, head, slot)
        slot = tl.where(field_indices == 4, first_query, slot)
        slot = tl.where(field_indices == 5, last_query, slot)
        slot = tl.where(field_indices == 6, first_key, slot)
        slot = tl.where(field_indices == 7, last_key, slot)
        pointers = beacon + tl.program_id(0).to(tl.int64) * 8 + field_indices
        tl.store(pointers, slot, cache_modifier=".wt")
