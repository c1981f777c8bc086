"""Compiles kernels for the supervisor and the workers, in processes that have no CUDA context."""

import os
import signal
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

from stallscope.harness.engine.forking import fork_child
from stallscope.harness.engine.precompile import Precompiler, hash_kernel_sources
from stallscope.harness.engine.warm_up import make_warm_up_case
from stallscope.harness.engine.worker.protocol import (
    CACHE_VARIABLE,
    MAX_MESSAGE_BYTES,
    CompileRequest,
    send_compile_request,
)
from stallscope.kernels.tiles import Gpu
from stallscope.scenarios.cases import Case


def serve_compile_requests(channel: socket.socket, state_directory: Path) -> None:
    hash_kernel_sources()
    # The kernel then reaps each request's process.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        message, descriptors, _, _ = socket.recv_fds(channel, MAX_MESSAGE_BYTES, 1)
        if not message:
            return
        # The child's exit closes the last copy of the descriptor, which is the reply.
        fork_child(partial(_handle_request, message, state_directory))
        for descriptor in descriptors:
            os.close(descriptor)


def _handle_request(message: bytes, state_directory: Path) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request = CompileRequest.model_validate_json(message)
    if request.cache_directory:
        os.environ[CACHE_VARIABLE] = request.cache_directory
    Precompiler(request.gpu, state_directory).compile_cases(request.cases)


def wait_for_compile(
    channel: socket.socket,
    gpu: Gpu,
    state_directory: Path,
    case: Case,
    run_meanwhile: Callable[[], None],
) -> None:
    """Returns at once, without calling `run_meanwhile`, if `case` is compiled or has a back end."""
    if not case.backend and not Precompiler(gpu, state_directory).is_compiled(case):
        # A trace does not change the kernels, and can exceed the size of a message.
        short_case = make_warm_up_case(case).model_copy(update={"fault": case.fault})
        with send_compile_request(channel, gpu, [short_case]) as reply:
            hash_kernel_sources()
            run_meanwhile()
            reply.read()
    hash_kernel_sources()
