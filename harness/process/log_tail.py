"""The end of a process's output, in bounded memory."""

import os
import threading

MAX_TAIL_BYTES = 32 * 1024
_COMPACTION_BYTES = 4 * MAX_TAIL_BYTES
_TRUNCATED_LINE = b"[the start of the output is omitted]"


class LogTail:
    """Keeps only the last update of a line that a progress bar redraws with carriage returns."""

    def __init__(self) -> None:
        self._buffer = b""
        self._is_truncated = False

    def add_output(self, data: bytes) -> None:
        buffer = self._buffer + data
        if len(buffer) > _COMPACTION_BYTES:
            buffer, self._is_truncated = self._compact(buffer)
        self._buffer = buffer

    def clear(self) -> None:
        self._buffer, self._is_truncated = b"", False

    def get_text(self) -> str:
        tail, is_truncated = self._compact(self._buffer)
        if is_truncated:
            # The first line may be cut within a secret, which redaction would not recognize.
            tail = tail.partition(b"\n")[2] or _TRUNCATED_LINE
        return tail.decode(errors="replace")

    def open_pipe(self) -> int:
        """Returns a descriptor to pass to a child and then close. Its output is added."""
        read_end, write_end = os.pipe()
        threading.Thread(target=self._drain_pipe, args=(read_end,), daemon=True).start()
        return write_end

    def _drain_pipe(self, read_end: int) -> None:
        while data := os.read(read_end, 2**16):
            self.add_output(data)
        os.close(read_end)

    def _compact(self, buffer: bytes) -> tuple[bytes, bool]:
        """Returns the tail of `buffer`, and whether its first line is incomplete."""
        is_truncated = self._is_truncated
        if b"\r" in buffer[-MAX_TAIL_BYTES:]:
            lines = buffer.split(b"\n")
            starts = [line.rstrip(b"\r").rfind(b"\r") + 1 for line in lines]
            buffer = b"\n".join(line[start:] for line, start in zip(lines, starts, strict=True))
            is_truncated &= not starts[0]
        return buffer[-MAX_TAIL_BYTES:], is_truncated or len(buffer) > MAX_TAIL_BYTES
