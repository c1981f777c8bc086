"""Describes this machine for a report."""

import os
import platform
from importlib import metadata
from typing import Literal

from stallscope.reports.redaction.text import get_shareable_variables
from stallscope.reports.schema.report import Environment
from stallscope.reports.schema.server import ServerEnvironment


def get_own_version() -> str:
    try:
        return metadata.version("stallscope")
    except metadata.PackageNotFoundError:
        return "not installed"


def describe_environment(
    target: Literal["engine", "server", "command"],
    device: Literal["cpu", "cuda"] | None = None,
    device_name: str | None = None,
    versions: dict[str, str] | None = None,
    server: ServerEnvironment | None = None,
) -> Environment:
    """Omits this process's Python version and variables for a server, which has its own."""
    is_server = target == "server"
    python_version = {} if is_server else {"python": platform.python_version()}
    return Environment(
        target=target,
        device=device,
        device_name=device_name,
        platform=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpu_cores=len(os.sched_getaffinity(0)),
        versions={"stallscope": get_own_version()} | python_version | (versions or {}),
        variables={} if is_server else get_shareable_variables(),
        server=server,
    )
