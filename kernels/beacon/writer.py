"""The writer of a beacon file, which kernels mark and another process reads."""

import os

import numpy as np
import torch

from stallscope.kernels.beacon import beacon_file

# cudaHostRegisterPortable | cudaHostRegisterMapped
_HOST_REGISTER_FLAGS = 3
_INITIAL_SLOT_COUNT = 2**17


class Beacon:
    def __init__(self, descriptor: int, device: torch.device) -> None:
        self.descriptor = descriptor
        self.device = device
        self.layer = -1
        """The layer index that is recorded with each launch."""
        self._launch_id = 0
        self._map_file(_INITIAL_SLOT_COUNT)

    def begin_launch(self, kernel_name: str, program_count: int, keys_per_tile: int = 0) -> int:
        """Records a launch, and returns the id that its programs mark their slots with."""
        if program_count > len(self._slots):
            self.close()
            self._map_file(2 * program_count)
        self._launch_id = self._launch_id % (2**31 - 1) + 1
        record = (self._launch_id, self.layer, program_count, keys_per_tile, kernel_name.encode())
        self._launch_records[self._launch_id % beacon_file.LAUNCH_RING_SIZE] = record
        return self._launch_id

    def mark_program(
        self, program: int, sequence: int, head: int, queries: range, keys: range = range(0)
    ) -> None:
        """The CPU equivalent of `triton_beacon.mark`."""
        location = (sequence, head, queries.start, queries.stop - 1, keys.start, keys.stop - 1)
        self._slots[program] = (self._launch_id, False, *location)

    def finish_program(self, program: int) -> None:
        self._slots["done"][program] = True

    def close(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(self.tensor.data_ptr()))  # type: ignore[no-untyped-call]

    def _map_file(self, slot_count: int) -> None:
        os.ftruncate(self.descriptor, beacon_file.compute_file_size(slot_count))
        self._launch_records, self._slots = beacon_file.map_beacon_file(self.descriptor)
        self.tensor = torch.from_numpy(self._slots.view(np.int32))
        if self.device.type == "cuda":
            region = (self.tensor.data_ptr(), self.tensor.nbytes, _HOST_REGISTER_FLAGS)
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(*region))  # type: ignore[no-untyped-call]
