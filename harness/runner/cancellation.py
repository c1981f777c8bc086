"""The time limit of a whole run, as a cancellation event."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Cancellation:
    event: threading.Event
    reason: str = "the run was cancelled"


@contextmanager
def cancel_after(budget_seconds: float | None, event: threading.Event) -> Iterator[Cancellation]:
    """Sets `event` after `budget_seconds`, unless the block has ended."""
    cancellation = Cancellation(event)
    if budget_seconds is None:
        yield cancellation
        return

    def expire_budget() -> None:
        cancellation.reason = f"the budget of {budget_seconds:g} s ran out"
        event.set()

    timer = threading.Timer(min(budget_seconds, threading.TIMEOUT_MAX), expire_budget)
    timer.daemon = True
    timer.start()
    try:
        yield cancellation
    finally:
        timer.cancel()
