"""`stallscope monitor` as a function."""

from contextlib import ExitStack, closing
from pathlib import Path
from threading import Event

from stallscope.harness.monitoring.incidents import open_incident_store
from stallscope.harness.monitoring.options import (
    DEFAULT_HOOK_TIMEOUT_SECONDS,
    DEFAULT_MAX_DISK_MB,
    MonitorOptions,
)
from stallscope.harness.monitoring.status import MonitorListener, MonitorStatus
from stallscope.harness.monitoring.supervisor import MonitorSupervisor
from stallscope.harness.process.tree import open_process_tree
from stallscope.harness.runner.saved_runs import Run, bundle
from stallscope.harness.targets.base import TargetConfig


def monitor(
    url: str,
    *,
    pid: int | None = None,
    serve: str | None = None,
    once: bool = False,
    duration: float | None = None,
    listen: str | None = None,
    on_hang: str | None = None,
    hook_timeout: float = DEFAULT_HOOK_TIMEOUT_SECONDS,
    stall_after: float | None = None,
    check_request: bool = True,
    max_disk_mb: int = DEFAULT_MAX_DISK_MB,
    api: str | None = None,
    served_model: str | None = None,
    out: str | Path | None = None,
    listener: MonitorListener | None = None,
    cancellation: Event | None = None,
) -> Run:
    """Observes a server until `duration` has passed or `cancellation` is set.

    Raises `InputError` for a bad option, and `TargetError` if the server was never reached.
    """
    options = MonitorOptions(
        TargetConfig(url=url, pid=pid, serve=serve, api=api, served_model=served_model),
        once=once,
        duration_seconds=duration,
        listen=listen,
        hook_command=on_hang,
        hook_timeout_seconds=hook_timeout,
        stall_after_seconds=stall_after,
        sends_check_requests=check_request,
        max_disk_mb=max_disk_mb,
        output_directory=None if out is None else Path(out),
    )
    if pid is not None:
        open_process_tree(pid)
    listener, status = listener or MonitorListener(), MonitorStatus()
    with ExitStack() as stack:
        if listen is not None:
            from stallscope.harness.monitoring.endpoints import StatusServer

            status_server = stack.enter_context(closing(StatusServer(listen, status)))
            listener.on_event(f"listening: {status_server.url}/healthz and /metrics")
        store = stack.enter_context(open_incident_store(options))
        report, directory = store.writer.report, store.directory
        # A `once` that ends without a case must not read as healthy.
        report.planned += once
        MonitorSupervisor(options, store, status, listener, cancellation or Event()).run()
    listener.on_event(f"{report.verdict_summary}; report: {directory.markdown_path}")
    if once and (report.findings or report.undecided):
        listener.on_event(f"bundle: {bundle(directory.path).path}")
    return Run(report, directory.path)
