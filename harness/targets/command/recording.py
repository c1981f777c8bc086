"""Writes the report of one `watch`, and notifies the user of each result."""

import contextlib
import time
from pathlib import Path

import psutil

from stallscope.harness.targets.command.launch import CommandLauncher
from stallscope.harness.targets.command.options import WatchOptions
from stallscope.harness.targets.command.processes import (
    AttachedProcess,
    LaunchedProcess,
    MonitoredProcess,
    find_server_process,
)
from stallscope.harness.targets.command.samples import CommandDetectorConfig
from stallscope.harness.targets.command.target import CommandTarget, format_diagnosis
from stallscope.reports.redaction.text import register_command_secrets
from stallscope.reports.schema.report import CaseIdentity, CaseResult, Report
from stallscope.reports.store.writer import ReportWriter
from stallscope.scenarios.errors import InputError

_CASE_ID = "watch"
_PATTERN_NOTE = (
    "--progress: the pattern took too long to match, so any output after that counted as progress. "
    "Remove nested repetition, such as (a+)+."
)


def record_command(launcher: CommandLauncher, options: WatchOptions) -> tuple[Report, Path]:
    """Returns when the command exits, or at a hang, whose evidence is then on disk."""
    register_command_secrets(launcher.command)
    config = CommandDetectorConfig(
        has_pattern=bool(launcher.matchers),
        stall_seconds=options.stall_seconds,
        snapshot_seconds=options.snapshot_seconds,
    )
    process = LaunchedProcess(launcher, options.cancellation)
    writer = _record_case(process, config, launcher.start_time, options)
    if any(matcher.has_timed_out for matcher in launcher.matchers):
        writer.add_note(_PATTERN_NOTE)
        options.notify(_PATTERN_NOTE)
    return writer.report, writer.directory.path


def record_process(pid: int, options: WatchOptions) -> tuple[Report, Path]:
    process = AttachedProcess(pid, options.cancellation)
    config = CommandDetectorConfig(
        is_attached=True,
        stall_seconds=options.stall_seconds,
        snapshot_seconds=options.snapshot_seconds,
    )
    if server := find_server_process(process.tree):
        options.notify(_recommend_monitor(server, pid))
        config.snapshot_seconds = min(options.stall_seconds or 10**9, options.snapshot_seconds)
        config.stall_seconds = None
    elif options.stall_seconds and not process.has_io_counters:
        raise InputError(f"--stall-after: what process {pid} writes cannot be counted")
    writer = _record_case(process, config, time.monotonic(), options)
    return writer.report, writer.directory.path


def _record_case(
    process: MonitoredProcess,
    config: CommandDetectorConfig,
    start_time: float,
    options: WatchOptions,
) -> ReportWriter:
    identity = CaseIdentity(id=_CASE_ID, scenario="watch", rerun=options.rerun)
    announced: CaseResult | None = None

    def announce_result(result: CaseResult, action: str) -> None:
        report_path = writer.directory.markdown_path
        options.notify(f"{format_diagnosis(result)}\n  {action}Report: {report_path}")

    def save_result(result: CaseResult) -> None:
        nonlocal announced
        writer.save_result(identity, result)
        if result.provisional and result is not announced:
            announce_result(announced := result, "It is left running. ")

    with (
        contextlib.closing(CommandTarget(process)) as target,
        ReportWriter.create(
            options.output_directory, options.rerun, target.environment, planned=1
        ) as writer,
    ):
        case_directory = writer.directory.open_case(_CASE_ID)
        result, has_ended = target.run_case(config, case_directory.path, start_time, save_result)
        if has_ended:
            # Closing the writer saves it, and a second save would delay the command's exit.
            writer.report.cases[:] = [case_directory.save_result(identity, result)]
    if not has_ended:
        announce_result(result, "Terminating it. " if process.is_owned else "It is left running. ")
    elif announced or not process.is_owned:
        announce_result(result, "")
    return writer


def _recommend_monitor(server: psutil.Process, pid: int) -> str:
    url = "URL"
    with contextlib.suppress(psutil.Error):
        ports = {each.laddr.port for each in server.net_connections() if each.status == "LISTEN"}
        url = f"http://localhost:{ports.pop()}" if len(ports) == 1 else url
    return (
        f"process {server.pid} is an LLM server. `watch` cannot distinguish an idle server from a "
        "stalled one, so silence only gives snapshots. For a verdict, run:\n"
        f"  stallscope monitor --once --url {url} --pid {pid}"
    )
