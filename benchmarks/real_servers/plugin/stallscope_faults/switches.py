"""One byte for each fault, in a file that the benchmark writes and the server maps."""

import mmap
import os
import sys
from enum import IntEnum
from pathlib import Path

PATH_VARIABLE = "STALLSCOPE_FAULT_SWITCHES"
MAX_SPIN_DECISECONDS = 250
MIN_FAULT_TOKENS = 4097
"""The shortest step that spins, and the shortest prompt that `CONCURRENCY` affects."""


class Switch(IntEnum):
    ADMISSION = 0
    SPIN_DECISECONDS = 1
    CONCURRENCY = 2
    CANCELLATION = 3
    PROBE_OFF = 4
    ABORT = 5
    WRONG_SLICE = 6


def open_switches(path: Path | None = None) -> mmap.mmap:
    """Maps `path`, by default the one in PATH_VARIABLE. A new file has every switch off."""
    with (path or Path(os.environ[PATH_VARIABLE])).open("a+b") as file:
        file.truncate(len(Switch))
        return mmap.mmap(file.fileno(), len(Switch))


class ProbeSwitch:
    """Removes and restores the probe's wrappers, to measure their cost within one server."""

    def __init__(self, switches: mmap.mmap) -> None:
        self._switches = switches
        self._is_off = False

    def apply_switch(self) -> None:
        """Call only between requests."""
        is_off = bool(self._switches[Switch.PROBE_OFF])
        if is_off != self._is_off and (hooks := sys.modules.get("stallscope_probe.hooks")):
            self._is_off = is_off
            for group in hooks.hook_groups:
                if is_off:
                    group.remove_wrappers()
                else:
                    group.restore_wrappers()
