"""Prints the monitor's events, with a live status line on a terminal."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from stallscope.harness.monitoring.status import MonitorListener, MonitorStatus
from stallscope.reports.redaction.text import redact

if TYPE_CHECKING:
    from rich.live import Live


class LogDisplay(MonitorListener):
    """A closed pipe ends the output, but not the monitor."""

    def on_event(self, message: str) -> None:
        line = f"{time.strftime('%F %T')} {' '.join(redact(message).split())}"
        with contextlib.suppress(OSError):
            print(line, flush=True)

    def on_server_output(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            print(data.decode(errors="replace"), end="", file=sys.stderr, flush=True)


class _TerminalDisplay(LogDisplay):
    def __init__(self, live: "Live") -> None:
        self._live, self._text = live, ""

    def on_status(self, status: MonitorStatus) -> None:
        if (text := status.describe()) != self._text:
            self._text = text
            with contextlib.suppress(OSError):
                self._live.update(text, refresh=True)


@contextlib.contextmanager
def open_display() -> Iterator[MonitorListener]:
    if not (sys.stdout and sys.stdout.isatty()):
        yield LogDisplay()
        return
    from rich.console import Console
    from rich.live import Live

    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    is_shared = sys.stderr.isatty()
    with Live(
        console=console, auto_refresh=False, transient=True, redirect_stderr=is_shared
    ) as live:
        yield _TerminalDisplay(live)
