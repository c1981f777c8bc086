"""The command line, one file a command. Each imports its work late, so that --help is quick."""

import atexit
import gc
import io
import pkgutil
import signal
import sys
from typing import Annotated

import typer

from stallscope.harness.errors import TargetError
from stallscope.harness.process.standard_streams import fill_closed_streams
from stallscope.reports.schema.verdicts import ExitCode
from stallscope.scenarios.errors import InputError

_COMMANDS = {
    "run": "run:run",
    "watch": "watch:watch",
    "monitor": "monitor:monitor",
    "fuzz": "fuzz:fuzz",
    "probe": "probe:probe",
    "shrink": "shrink:shrink",
    "report": "report:report",
    "bundle": "bundle:bundle",
    "check": "check:check",
    "drill": "drill:drill",
    "compare": "compare:compare",
    "merge": "merge:merge",
    "list": "listing:list_scenarios",
}


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from stallscope.reports.environment import get_own_version

        print(get_own_version())
        raise typer.Exit


def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Reproduces long-context prefill hangs and turns each into a report."""


def build_app() -> typer.Typer:
    # Tracebacks stay plain, as typer's own would print local variables.
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        callback=_handle_global_options,
    )
    for name, reference in _COMMANDS.items():
        command = pkgutil.resolve_name(f"{__name__}.{reference}")
        app.command(name, context_settings=getattr(command, "context_settings", None))(command)
    return app


def main() -> None:
    # Collections during imports and at exit take a fifth of a short command's time.
    # A higher threshold would let `monitor` hold tens of megabytes of garbage.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    fill_closed_streams()
    for termination_signal in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(termination_signal) != signal.SIG_IGN:
            signal.signal(termination_signal, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if sys.argv[1:3] == ["watch", "--"]:
            from stallscope.harness.cli.watch import watch

            # There is nothing to parse, and typer would load pydantic before the command starts.
            watch(sys.argv[3:])
        build_app()(prog_name="stallscope")
    except InputError as error:
        _exit_with_error(str(error), ExitCode.BAD_INPUT)
    except (TargetError, OSError) as error:
        _exit_with_error(str(error), ExitCode.UNDECIDED)
    except Exception:
        import traceback

        # Python's own exit code for this would read as a finding.
        _exit_with_error(f"stallscope itself failed\n{traceback.format_exc()}", ExitCode.UNDECIDED)


def _exit_with_error(message: str, code: ExitCode) -> None:
    from stallscope.reports.redaction.text import redact

    print(f"error: {redact(message)}", file=sys.stderr)
    sys.exit(code)
