"""The layout of beacon memory. The watchdog reads it too, so this imports no torch or triton.

The file is a ring of launch records, written by the host, then one slot for each program of the
running launch, written by that program. Launches run in order, so slot 0 names the current one.
"""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stallscope.kernels import anonymous_file

LAUNCH_RING_SIZE = 4096
LAUNCH_DTYPE = np.dtype(
    [("id", "i4"), ("layer", "i4"), ("programs", "i4"), ("keys_per_tile", "i4"), ("kernel", "S48")]
)
SLOT_FIELDS = (
    "launch",
    "done",
    "sequence",
    "head",
    "first_query",
    "last_query",
    "first_key",
    "last_key",
)
SLOT_DTYPE = np.dtype([(name, "i4") for name in SLOT_FIELDS])
SLOTS_OFFSET = LAUNCH_RING_SIZE * LAUNCH_DTYPE.itemsize


def compute_file_size(slot_count: int) -> int:
    page_count = -(-(SLOTS_OFFSET + slot_count * SLOT_DTYPE.itemsize) // mmap.PAGESIZE)
    return page_count * mmap.PAGESIZE


def create_beacon_file() -> int:
    return anonymous_file.create_anonymous_file("stallscope-beacon", compute_file_size(1))


def map_beacon_file(descriptor: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the launch records and the slots, for the file's current size."""
    memory = mmap.mmap(descriptor, 0)
    return np.frombuffer(memory, LAUNCH_DTYPE, LAUNCH_RING_SIZE), np.frombuffer(
        memory, SLOT_DTYPE, offset=SLOTS_OFFSET
    )
