"""`stallscope watch` as a function. It imports little until the command has started."""

import math
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, NamedTuple

from stallscope.harness.targets.command.launch import CommandLauncher
from stallscope.harness.targets.command.options import WatchOptions
from stallscope.scenarios.errors import InputError

if TYPE_CHECKING:
    from stallscope.reports.schema.report import Report

DEFAULT_SNAPSHOT_SECONDS = 10
DEFAULT_GRACE_SECONDS = 10


class WatchResult(NamedTuple):
    report: "Report | None"
    """None if the report could not be written. The command then ran on unwatched."""
    folder: Path | None
    returncode: int | None
    """Of the command, negative for a signal. None with `pid`."""
    exit_code: int
    """Of `stallscope watch`: 1 for a hang, else `returncode`, or the report's with `pid`."""


def watch(
    command: Sequence[str | os.PathLike[str]] | None = None,
    *,
    pid: int | None = None,
    progress: str | None = None,
    stall_after: float | None = None,
    snapshot_after: float = DEFAULT_SNAPSHOT_SECONDS,
    kill_after: float = DEFAULT_GRACE_SECONDS,
    out: str | Path | None = None,
    notify: Callable[[str], None] = lambda message: None,
    cancellation: Event | None = None,
    forward_signals: bool = False,
) -> WatchResult:
    """Runs `command`, or attaches to `pid`, until it exits or hangs. Raises `InputError`.

    `notify` gets each message for the user. Setting `cancellation` terminates `command`, or
    detaches from `pid`. `forward_signals` requires that this process has no other thread.
    """
    if isinstance(command, str):
        raise InputError("command: expected a list of arguments, not a string")
    arguments = [os.fspath(argument) for argument in command or ()]
    _validate_target(arguments, pid, progress)
    _validate_durations(
        stall_after=stall_after, snapshot_after=snapshot_after, kill_after=kill_after
    )
    output_directory = None if out is None else Path(out)
    _require_unused_directory(output_directory)
    rerun = _format_command_line(arguments, progress=progress, stall_after=stall_after, pid=pid)
    options = WatchOptions(
        rerun, output_directory, stall_after, snapshot_after, notify, cancellation or Event()
    )
    if pid is not None:
        from stallscope.harness.targets.command.recording import record_process

        attached_report, directory = record_process(pid, options)
        return WatchResult(attached_report, directory, None, attached_report.exit_code)

    is_output_progress = bool(progress or stall_after)
    launcher = CommandLauncher(arguments, progress, is_output_progress, kill_after, forward_signals)
    report, folder, terminate = None, None, True
    try:
        from stallscope.harness.targets.command.recording import record_command

        report, folder = record_command(launcher, options)
        terminate = report.cases[0].verdict == "hang"
    except Exception as error:
        # A full disk, or a bug in stallscope, must not terminate the user's program.
        terminate = False
        notify(f"the command is no longer watched: {type(error).__name__}: {error}")
    finally:
        returncode = launcher.close(terminate)
    return WatchResult(
        report, folder, returncode, 1 if terminate or returncode is None else returncode
    )


def _validate_target(arguments: list[str], pid: int | None, progress: str | None) -> None:
    if bool(arguments) == (pid is not None):
        raise InputError("watch takes either -- COMMAND or --pid PID")
    if arguments and not arguments[0]:
        raise InputError("the command's name is empty")
    if progress is not None and not arguments:
        raise InputError("--progress: the output of a running process cannot be read")


def _validate_durations(**durations: float | None) -> None:
    for name, seconds in durations.items():
        if seconds is not None and not 0 < seconds < math.inf:
            raise InputError(
                f"{_format_option(name)}: {seconds:g} is not a positive number of seconds"
            )


def _format_option(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def _format_command_line(arguments: list[str], **options: object) -> str:
    words = ["stallscope", "watch"]
    for name, value in options.items():
        words += [] if value is None else [_format_option(name), str(value)]
    return shlex.join(words + (["--", *arguments] if arguments else []))


def _require_unused_directory(output_directory: Path | None) -> None:
    """Skips the store's check, which is slow to import, for a new or empty writable directory."""
    path = (output_directory or Path("runs")).expanduser().absolute()
    ancestor = next(parent for parent in (path, *path.parents) if os.path.lexists(parent))
    is_writable = os.access(f"{ancestor}/.", os.R_OK | os.W_OK | os.X_OK)
    if not is_writable or (output_directory and ancestor == path and any(path.iterdir())):
        from stallscope.reports.store.run_directory import RunDirectory

        RunDirectory.require_unused(output_directory)
