"""The errors that are not caused by the user's input."""

from threading import Event


class TargetError(Exception):
    """A target could not be started. The CLI prints the message and exits with 3."""


class RunCancelledError(Exception):
    """The run ends with cases left, which `--resume` can run."""


def raise_if_cancelled(cancellation: Event) -> None:
    if cancellation.is_set():
        raise RunCancelledError
