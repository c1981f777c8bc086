"""Reads the beacon of another process. It copies and never maps, as the file changes size."""

import os
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stallscope.harness.watchdog.samplers.tile_sample import TileSample
from stallscope.kernels.beacon import beacon_file
from stallscope.reports.schema.evidence import Tile, TileMap

_SLOTS_PER_READ = 4096
_MAX_CELLS = 1536
_MAX_OPEN_TILES = 8


class BeaconReader:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._launch = 0
        self._finished_prefix_length = 0
        """Programs below this are all done, and are not read again."""

    def read_sample(self) -> TileSample | None:
        """Programs start in order, so only the range that is running is read."""
        if (launch := self._read_current_launch()) is None:
            return None
        if launch["id"] != self._launch:
            self._launch, self._finished_prefix_length = int(launch["id"]), 0
        done_count, open_count, digest, first_open = self._finished_prefix_length, 0, 0, None
        for first in range(self._finished_prefix_length, launch["programs"], _SLOTS_PER_READ):
            slots = self._read_slots(first, min(_SLOTS_PER_READ, launch["programs"] - first))
            is_done, is_open = _get_slot_states(slots, launch)
            if not (is_done | is_open).any():
                break
            done_count += int(is_done.sum())
            open_count += int(is_open.sum())
            if done_count == first + len(slots):
                self._finished_prefix_length = done_count
                continue
            digest = zlib.crc32(slots.tobytes(), digest)
            if first_open is None and is_open.any():
                index = int(is_open.argmax())
                first_open = _make_tile(first + index, slots[index], launch)
        return TileSample(
            launch=self._launch,
            digest=digest,
            done=done_count,
            open=open_count,
            first_open=first_open,
            **_describe_launch(launch),
        )

    def read_tile_map(self) -> TileMap | None:
        if (launch := self._read_current_launch()) is None:
            return None
        slots = self._read_slots(0, launch["programs"])
        is_done, is_open = _get_slot_states(slots, launch)
        per_cell = -(-len(slots) // _MAX_CELLS)
        starts = np.arange(0, len(slots), per_cell)
        closed_cells = np.where(np.logical_and.reduceat(is_done, starts), "#", ".")
        open_programs = np.flatnonzero(is_open)[:_MAX_OPEN_TILES]
        return TileMap(
            done=int(is_done.sum()),
            open=int(is_open.sum()),
            open_tiles=[
                _make_tile(int(program), slots[program], launch) for program in open_programs
            ],
            programs_per_cell=per_cell,
            cells="".join(np.where(np.logical_or.reduceat(is_open, starts), "!", closed_cells)),
            **_describe_launch(launch),
        )

    def _read_current_launch(self) -> np.void | None:
        first = self._read_slots(0, 1)
        if not len(first) or not (launch_id := int(first["launch"][0])):
            return None
        size = beacon_file.LAUNCH_DTYPE.itemsize
        record = os.pread(self._descriptor, size, launch_id % beacon_file.LAUNCH_RING_SIZE * size)
        launch: np.void = np.frombuffer(record, beacon_file.LAUNCH_DTYPE)[0]
        return launch if launch["id"] == launch_id else None

    def _read_slots(self, first: int, count: int) -> NDArray[Any]:
        size = beacon_file.SLOT_DTYPE.itemsize
        start = beacon_file.SLOTS_OFFSET + first * size
        return np.frombuffer(
            os.pread(self._descriptor, int(count) * size, start), beacon_file.SLOT_DTYPE
        )


def _get_slot_states(slots: NDArray[Any], launch: np.void) -> tuple[NDArray[Any], NDArray[Any]]:
    """Which slots are done, and which are open."""
    started, done = slots["launch"] == launch["id"], slots["done"] != 0
    return started & done, started & ~done


def _describe_launch(launch: np.void) -> dict[str, Any]:
    return {
        "kernel": launch["kernel"].decode(errors="replace"),
        "layer": int(launch["layer"]) if launch["layer"] >= 0 else None,
        "programs": int(launch["programs"]),
    }


def _make_tile(program: int, slot: np.void, launch: np.void) -> Tile:
    first, last, width = int(slot["first_key"]), int(slot["last_key"]), int(launch["keys_per_tile"])
    return Tile(
        program=program,
        sequence=int(slot["sequence"]),
        head=int(slot["head"]),
        queries=(int(slot["first_query"]), int(slot["last_query"])),
        keys=(first, last) if last >= first else None,
        kv_tiles=(first // width, last // width) if last >= first and width else None,
    )
