"""The messages between the supervisor and the worker.

A fork server imports torch once and forks a worker on each `START`, so that continuing after a
hang takes milliseconds. It sends nothing while the worker runs, and reports the worker's exit.
"""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import Field

from stallscope.harness.targets.engine.samples import CaseOutcome, WorkerExit
from stallscope.kernels.tiles import Gpu
from stallscope.reports.schema.record import Record
from stallscope.scenarios.cases import Case

START = b"start"
"""Followed by a JSON object of environment variables to set in the worker."""
RUN_CASE = b"run"
"""The case is in `case_file`, because a trace can exceed the socket's message size."""
MAX_MESSAGE_BYTES = 2**18
CACHE_VARIABLE = "TRITON_CACHE_DIR"


class ForkServerConfig(Record):
    """The fork server's command-line argument. Fields from `channel` on are file descriptors."""

    device: str
    backends: list[str]
    supervisor_pid: int
    scratch: Path
    may_use_gpu: bool
    """The compile server runs only if this is set."""
    channel: int
    compile_client: int
    compile_server: int
    case_file: int
    status_ring: int
    step_ring: int
    request_table: int
    beacon: int
    stack_dumps: int


class WorkerInfo(Record):
    pid: int
    device_name: str
    versions: dict[str, str]
    gpu_uuid: str | None = None
    gpu: Gpu | None = None
    gpu_count: int = 0


class Message(Record):
    """From the worker or the fork server to the supervisor."""

    worker_info: WorkerInfo | None = None
    input_error: str | None = None
    outcome: CaseOutcome | None = None
    coverage: list[str] = Field(default_factory=list)
    """Accompanies `outcome`, and is not saved in the timeline."""
    worker_exit: WorkerExit | None = None


class CompileRequest(Record):
    gpu: Gpu
    cases: list[Case]
    cache_directory: str | None


def send_compile_request(channel: socket.socket, gpu: Gpu, cases: Sequence[Case]) -> BinaryIO:
    """Returns a pipe that reaches its end when the compile server has finished or failed."""
    request = CompileRequest(
        gpu=gpu, cases=list(cases), cache_directory=os.environ.get(CACHE_VARIABLE)
    )
    read_end, write_end = os.pipe()
    # Without the server, the worker compiles each kernel at its first launch.
    with suppress(OSError):
        socket.send_fds(channel, [request.model_dump_json().encode()], [write_end])
    os.close(write_end)
    return os.fdopen(read_end, "rb")
