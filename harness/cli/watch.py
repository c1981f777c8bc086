"""stallscope watch"""

import contextlib
import os
import resource
import signal
import sys
from threading import Event
from typing import Annotated, NoReturn

import typer

from stallscope.harness.cli.options import Out, make_option


def watch(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="The command to run.")
    ] = None,
    pid: Annotated[int | None, make_option("PID", "A running process; it is never killed.")] = None,
    progress: Annotated[str | None, make_option("REGEX", "Output that means progress.")] = None,
    stall_after: Annotated[
        float | None, make_option("SECONDS", "The timeout for progress, or else for any output.")
    ] = None,
    snapshot_after: Annotated[
        float, make_option("SECONDS", "The pause before the first snapshot; 10 by default.")
    ] = 10,
    kill_after: Annotated[
        float, make_option("SECONDS", "The time from SIGTERM to SIGKILL; 10 by default.")
    ] = 10,
    out: Out = None,
) -> None:
    """Watch any command or process, and report it if it hangs."""
    from stallscope.harness.targets.command.watch import watch as run_watch

    cancellation = Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL if command else lambda *_: cancellation.set())
    result = run_watch(
        command,
        pid=pid,
        progress=progress,
        stall_after=stall_after,
        snapshot_after=snapshot_after,
        kill_after=kill_after,
        out=out,
        notify=_print_message,
        cancellation=cancellation,
        forward_signals=True,
    )
    _exit_process(result.exit_code)


# What follows the command's name is the command's own, even without `--`.
watch.context_settings = {"allow_interspersed_args": False}  # type: ignore[attr-defined]


def _print_message(message: str) -> None:
    from stallscope.reports.redaction.text import redact

    with contextlib.suppress(OSError):
        print(f"stallscope: {redact(message)}", file=sys.stderr, flush=True)


def _exit_process(exit_code: int) -> NoReturn:
    """A negative code is raised as a signal, since a shell stops its script only on that."""
    if exit_code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-exit_code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.raise_signal(-exit_code)
    # The interpreter's shutdown would only add to the command's run time.
    os._exit(exit_code if exit_code >= 0 else 128 - exit_code)
