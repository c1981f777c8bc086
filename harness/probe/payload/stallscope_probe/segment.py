"""This process's shared-memory segment: a memfd, which has no path and ends with the process."""

import ctypes
import json
import mmap
import os
import time
import zlib
from contextlib import suppress
from typing import Any

from . import layout

_MFD_CLOEXEC = 1


class Segment:
    def __init__(self) -> None:
        # Portable builds of Python lack os.memfd_create, and the mmap module would unmap at exit
        # a page that the GPU may still write.
        libc = ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_ssize_t
        libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
        self._descriptor = _check_result(
            libc.memfd_create(layout.SEGMENT_NAME.encode(), _MFD_CLOEXEC)
        )
        os.ftruncate(self._descriptor, layout.SEGMENT_BYTES)
        self._file_status = os.fstat(self._descriptor)
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        self.address = _check_result(
            libc.mmap(None, layout.SEGMENT_BYTES, protection, mmap.MAP_SHARED, self._descriptor, 0)
        )
        array = (ctypes.c_char * layout.SEGMENT_BYTES).from_address(self.address)
        self._memory = memoryview(array).cast("B")
        self.words = self.get_region(layout.HEADER_OFFSET).cast("q")
        self.status: dict[str, Any] = {"disabled_hooks": []}
        self.environment: dict[str, Any] = {}
        self._phase_depths = dict.fromkeys(layout.PHASES, 0)
        self.update_status()
        self.words[layout.MAGIC_WORD] = layout.MAGIC

    def get_region(self, offset: int) -> memoryview:
        return self._memory[offset : offset + layout.REGION_BYTES]

    def write_document(self, offset: int, document: object) -> None:
        data = json.dumps(document, default=str).encode()
        framed = layout.DOCUMENT_HEADER.pack(len(data), zlib.crc32(data)) + data
        if len(framed) > layout.REGION_BYTES:
            raise UnsupportedError(f"a document of {len(data)} bytes does not fit the segment")
        self._memory[offset : offset + len(framed)] = framed

    def update_status(self, **fields: object) -> None:
        self.status.update(fields)
        self.write_document(layout.STATUS_OFFSET, self.status)

    def update_environment(self, **fields: object) -> None:
        self.write_document(layout.ENVIRONMENT_OFFSET, self.environment | fields)
        self.environment.update(fields)

    def set_phase(self, phase: str, is_active: bool) -> None:
        index = layout.FIRST_PHASE_START_TIME + layout.PHASES.index(phase)
        if is_active != bool(self.words[index]):
            now = time.monotonic_ns()
            self.words[index] = now if is_active else 0
            if not is_active:
                self.words[layout.PHASE_END_TIME] = now
                self.words[layout.IDLE_ITERATION_COUNT] = 0

    def add_phase_depth(self, phase: str, increment: int) -> None:
        """For a phase that can be nested, or entered by several threads."""
        self._phase_depths[phase] = max(self._phase_depths[phase] + increment, 0)
        self.set_phase(phase, self._phase_depths[phase] > 0)

    def close_descriptor(self) -> None:
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._descriptor), self._file_status):
                os.close(self._descriptor)


class UnsupportedError(Exception):
    """The probe's own reason for disabling a hook. Its message holds none of the server's data."""


def _check_result(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


_segment: Segment | None = None


def get_segment() -> Segment:
    global _segment
    if _segment is None:
        _segment = Segment()
    return _segment


def _forget_parent_segment() -> None:
    global _segment
    if _segment is not None:
        _segment.close_descriptor()
        _segment = None


os.register_at_fork(after_in_child=_forget_parent_segment)
