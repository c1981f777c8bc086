"""A ring of recent messages in shared memory. Neither side ever waits for the other."""

import mmap
import os
import struct
import zlib
from typing import Self

from stallscope.kernels import anonymous_file

SLOT_COUNT = 32
_SLOT_BYTES = 4096
_COUNT = struct.Struct("Q")
_HEADER = struct.Struct("II")


class SharedRingBuffer:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, 0)

    @classmethod
    def create(cls) -> Self:
        return cls(
            anonymous_file.create_anonymous_file("stallscope-ring", (SLOT_COUNT + 1) * _SLOT_BYTES)
        )

    def append_message(self, message: bytes) -> None:
        """A writer that stops half way leaves the earlier messages intact."""
        (count,) = _COUNT.unpack_from(self._memory)
        framed = _HEADER.pack(len(message), zlib.crc32(message)) + message
        if len(framed) > _SLOT_BYTES:
            raise ValueError(
                f"a message of {len(message)} bytes exceeds the slot size of {_SLOT_BYTES}"
            )
        start = _get_slot_offset(count)
        self._memory[start : start + len(framed)] = framed
        self._memory[: _COUNT.size] = _COUNT.pack(count + 1)

    def read_messages(self, max_count: int = SLOT_COUNT - 1) -> list[bytes]:
        """Oldest first, without any that is being overwritten."""
        (count,) = _COUNT.unpack_from(self._memory)
        messages = []
        for start in map(_get_slot_offset, range(max(count - max_count, 0), count)):
            slot = self._memory[start : start + _SLOT_BYTES]
            length, checksum = _HEADER.unpack_from(slot)
            message = slot[_HEADER.size : _HEADER.size + length]
            if message and zlib.crc32(message) == checksum:
                messages.append(message)
        return messages

    def clear(self) -> None:
        """Only while the writer is idle."""
        self._memory[: _COUNT.size] = _COUNT.pack(0)

    def close(self) -> None:
        self._memory.close()
        os.close(self.descriptor)


def _get_slot_offset(index: int) -> int:
    return (1 + index % SLOT_COUNT) * _SLOT_BYTES
