"""stallscope monitor"""

import signal
from pathlib import Path
from threading import Event
from typing import Annotated

import typer

from stallscope.harness.cli.options import Api, Pid, ServedModel, StallAfter, make_option


def monitor(
    url: Annotated[str, make_option("URL", "The OpenAI-compatible server to observe.")],
    pid: Pid = None,
    serve: Annotated[
        str | None, make_option("COMMAND", "Start the server, and restart it if it crashes.")
    ] = None,
    once: Annotated[
        bool, typer.Option("--once", help="Diagnose and exit: 0 healthy, 1 hung, 3 undecided.")
    ] = False,
    duration: Annotated[str | None, make_option("SECONDS", "Exit after this long.")] = None,
    listen: Annotated[
        str | None, make_option("[HOST:]PORT", "Serve /healthz and /metrics; loopback by default.")
    ] = None,
    on_hang: Annotated[
        str | None, make_option("COMMAND", "A shell command to run once for each hang.")
    ] = None,
    hook_timeout: Annotated[str, make_option("SECONDS", "For --on-hang; 60 by default.")] = "60",
    stall_after: StallAfter = None,
    no_check_request: Annotated[
        bool, typer.Option("--no-check-request", help="Never send a single-token request.")
    ] = False,
    max_disk_mb: Annotated[int, make_option("MB", "For incidents; 500 by default.")] = 500,
    api: Api = None,
    served_model: ServedModel = None,
    out: Annotated[
        Path | None, make_option("DIR", "The run directory; an earlier monitor's is continued.")
    ] = None,
) -> None:
    """Diagnose a running server without sending load, and record each hang."""
    from stallscope.harness.monitoring.api import monitor as run_monitor
    from stallscope.harness.monitoring.display import open_display

    cancellation = Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: cancellation.set())
    with open_display() as display:
        run = run_monitor(
            url,
            pid=pid,
            serve=serve,
            once=once,
            duration=None if duration is None else _parse_duration("--duration", duration),
            listen=listen,
            on_hang=on_hang,
            hook_timeout=_parse_duration("--hook-timeout", hook_timeout),
            stall_after=None
            if stall_after is None
            else _parse_duration("--stall-after", stall_after),
            check_request=not no_check_request,
            max_disk_mb=max_disk_mb,
            api=api,
            served_model=served_model,
            out=out,
            listener=display,
            cancellation=cancellation,
        )
    raise typer.Exit(run.report.exit_code)


def _parse_duration(option: str, text: str) -> float:
    from stallscope.scenarios.errors import InputError
    from stallscope.scenarios.units import parse_seconds

    try:
        return parse_seconds(text)
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None
