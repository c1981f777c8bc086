"""The validated options of one `watch`."""

from collections.abc import Callable
from pathlib import Path
from threading import Event
from typing import NamedTuple


class WatchOptions(NamedTuple):
    rerun: str
    output_directory: Path | None
    stall_seconds: float | None
    snapshot_seconds: float
    notify: Callable[[str], None]
    cancellation: Event
