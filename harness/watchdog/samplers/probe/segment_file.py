"""Reads one process's segment. The process may write anything to it, at any time.

The segment is read with pread and never mapped, so truncating it cannot raise SIGBUS here.
"""

import os
import struct
import zlib
from contextlib import suppress
from typing import Any, Self

from pydantic import BaseModel, Field

from stallscope.harness.probe.payload.stallscope_probe import layout
from stallscope.harness.watchdog.samplers.probe.samples import AttentionShape, DisabledHook
from stallscope.reports.schema.record import Label, Record

_LINK_TARGET = f"/memfd:{layout.SEGMENT_NAME} (deleted)"


class RankIdentity(Record):
    rank: int
    replica: int = 0
    pipeline_stage: int = 0
    gpu_uuid: Label | None = None


class ProcessStatus(Record):
    """Which parts of a segment are valid."""

    scheduler: int | None = None
    """The replica whose scheduler this process runs."""
    steps: RankIdentity | None = None
    layers: list[AttentionShape] = Field(default_factory=list)
    disabled_hooks: list[DisabledHook] = Field(default_factory=list, max_length=64)


class SegmentFile:
    def __init__(self, pid: int, path: str, descriptor: int) -> None:
        self.pid = pid
        self._path = path
        self._descriptor = descriptor
        self._documents: dict[int, tuple[int, Any]] = {}

    @classmethod
    def find(cls, pid: int) -> Self | None:
        """Opens the segment through /proc, which also reaches into another container."""
        directory = f"/proc/{pid}/fd"
        with suppress(OSError):
            for name in os.listdir(directory):  # noqa: PTH208
                path = f"{directory}/{name}"
                with suppress(OSError):
                    if os.readlink(path) == _LINK_TARGET:  # noqa: PTH115
                        flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
                        return cls(pid, path, os.open(path, flags))
        return None

    def is_attached(self) -> bool:
        """False once the process has exited or closed the segment."""
        try:
            return os.path.samestat(os.stat(self._path), os.fstat(self._descriptor))  # noqa: PTH116
        except OSError:
            return False

    def is_valid(self) -> bool:
        """False until the process has initialized the segment."""
        with suppress(OSError):
            return any(self.read_bytes(layout.HEADER_OFFSET, 8))
        return False

    def is_same(self, other: Self) -> bool:
        return os.path.sameopenfile(self._descriptor, other._descriptor)

    def read_bytes(self, offset: int, byte_count: int) -> bytes:
        return os.pread(self._descriptor, byte_count, offset).ljust(byte_count, b"\0")

    def read_entry(self, entry: struct.Struct, offset: int, index: int = 0) -> tuple[int, ...]:
        return entry.unpack(self.read_bytes(offset + index * entry.size, entry.size))

    def read_document[T: BaseModel](self, offset: int, model: type[T]) -> T | None:
        """Returns the last valid version of the document at `offset`, or None."""
        byte_count, checksum = self.read_entry(layout.DOCUMENT_HEADER, offset)
        cached_checksum, document = self._documents.get(offset, (0, None))
        if checksum != cached_checksum and byte_count < layout.REGION_BYTES:
            data = self.read_bytes(offset + layout.DOCUMENT_HEADER.size, byte_count)
            if zlib.crc32(data) == checksum:
                with suppress(ValueError):
                    document = model.model_validate_json(data)
                self._documents[offset] = (checksum, document)
        return document  # type: ignore[no-any-return]

    def close(self) -> None:
        os.close(self._descriptor)
