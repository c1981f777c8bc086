"""The monitor's current state, which the terminal and the HTTP endpoints display."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

MonitorState = Literal[
    "idle", "busy", "suspected", "stalled", "suspended", "unreachable", "unknown"
]


@dataclass
class MonitorStatus:
    """One thread writes it. Each field is replaced whole, so other threads may read it."""

    state: MonitorState = "unknown"
    """`stalled` is set only once the incident's evidence is on disk."""
    running_count: int | None = None
    waiting_count: int | None = None
    kv_usage: float | None = None
    stall_seconds: float = 0
    incident_counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By verdict and cause, since this monitor started."""
    restart_count: int = 0
    update_time: float = field(default_factory=time.time)

    def describe(self) -> str:
        parts = [str(self.state)]
        if self.running_count is not None:
            parts.append(f"{self.running_count} running, {self.waiting_count} waiting")
        if self.kv_usage is not None:
            parts.append(f"KV cache {self.kv_usage:.0%}")
        if self.stall_seconds >= 1:
            parts.append(f"no progress for {self.stall_seconds:.0f} s")
        if count := self.incident_counts.total():
            parts.append(f"{count} incident{'s' * (count > 1)}")
        return ", ".join(parts)


class MonitorListener:
    """Receives what the monitor reports. By default it ignores everything."""

    def on_event(self, message: str) -> None:
        """A change of state, an incident or a hook's result, as one line. From any thread."""

    def on_status(self, status: MonitorStatus) -> None:
        """Called at each sample."""

    def on_server_output(self, data: bytes) -> None:
        """The output of a `serve` command, from another thread."""
