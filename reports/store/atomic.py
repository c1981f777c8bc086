"""Atomic writes: if the process dies, either the old or the new file remains."""

import os
from pathlib import Path

from pydantic import BaseModel


def write_atomically(path: Path, content: str | bytes, durable: bool = True) -> None:
    """A file that is not `durable` may be empty after a reboot, and is quicker to write."""
    temporary_path = path.with_name(f".{path.name}.part")
    # Left by a killed writer, or a symbolic link in an untrusted directory.
    temporary_path.unlink(missing_ok=True)
    try:
        with temporary_path.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, record: BaseModel) -> None:
    write_atomically(path, record.model_dump_json(indent=1) + "\n")
