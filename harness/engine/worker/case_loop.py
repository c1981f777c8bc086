"""The worker's main loop: opens the device, then runs each case that the supervisor sends."""

import faulthandler
import math
import os
import platform
import socket
import traceback
from functools import partial

import torch
import triton

from stallscope.harness.engine.backends.external import import_backend
from stallscope.harness.engine.core import Engine, EngineResult
from stallscope.harness.engine.layout import UnsupportedCaseError
from stallscope.harness.engine.oracle.checker import RowMismatch
from stallscope.harness.engine.scheduler import RequestRejectedError
from stallscope.harness.engine.worker.compile_server import wait_for_compile
from stallscope.harness.engine.worker.protocol import (
    MAX_MESSAGE_BYTES,
    ForkServerConfig,
    Message,
    WorkerInfo,
)
from stallscope.harness.engine.worker.publisher import StatusPublisher
from stallscope.harness.process.ring_buffer import SharedRingBuffer
from stallscope.harness.process.subreaper import allow_ptracer
from stallscope.harness.targets.engine.request_table import RequestTable
from stallscope.harness.targets.engine.samples import CaseOutcome, WrongRow
from stallscope.harness.watchdog.collectors.stacks import DUMP_SIGNAL
from stallscope.kernels.attention.triton_backend import describe_gpu
from stallscope.kernels.beacon.writer import Beacon
from stallscope.reports.schema.errors import ErrorDetail
from stallscope.reports.schema.frame import Frame
from stallscope.reports.schema.report import Check
from stallscope.scenarios.cases import Case
from stallscope.scenarios.errors import InputError

_MAX_WRONG_ROWS = 64


def serve_cases(
    config: ForkServerConfig, channel: socket.socket, environment: dict[str, str]
) -> None:
    def send_message(message: Message) -> None:
        channel.send(message.model_dump_json().encode())

    os.environ.update(environment)
    faulthandler.enable()
    faulthandler.register(DUMP_SIGNAL, config.stack_dumps)
    allow_ptracer(config.supervisor_pid)
    try:
        device = _open_device(config.device)
        for backend in config.backends:
            import_backend(backend)
    except InputError as error:
        send_message(Message(input_error=str(error)))
        return
    publisher = StatusPublisher(
        SharedRingBuffer(config.status_ring),
        SharedRingBuffer(config.step_ring),
        RequestTable(config.request_table),
    )
    info, precompile = _describe_worker(device), None
    if info.gpu:
        compile_client = socket.socket(fileno=config.compile_client)
        precompile = partial(wait_for_compile, compile_client, info.gpu, config.scratch)
    engine = Engine(Beacon(config.beacon, device), publisher, precompile)
    send_message(Message(worker_info=info))
    # From here on, the stacks of a fatal signal are separate evidence and stay out of the log.
    faulthandler.enable(config.stack_dumps)
    while channel.recv(MAX_MESSAGE_BYTES):
        publisher.reset()
        case_json = os.pread(config.case_file, os.fstat(config.case_file).st_size, 0)
        outcome = _run_case(engine, case_json, publisher)
        send_message(Message(outcome=outcome, coverage=publisher.coverage.list_states()))


def _open_device(name: str) -> torch.device:
    gpu_count = 0 if name == "cpu" else torch.cuda.device_count() * torch.cuda.is_available()
    if name in ("auto", "cpu") and not gpu_count:
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= gpu_count:
        raise InputError(
            f"--device: there is no {name}; torch {torch.__version__} sees {gpu_count} GPUs"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _describe_worker(device: torch.device) -> WorkerInfo:
    versions = {"torch": str(torch.__version__), "triton": triton.__version__}
    if device.type == "cpu":
        name = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
        return WorkerInfo(pid=os.getpid(), device_name=name, versions=versions)
    gpu = torch.cuda.get_device_properties(device)
    versions["cuda"] = str(torch.version.cuda)
    return WorkerInfo(
        pid=os.getpid(),
        device_name=gpu.name,
        versions=versions,
        gpu_uuid=f"GPU-{gpu.uuid}",
        gpu=describe_gpu(device),
        gpu_count=torch.cuda.device_count(),
    )


def _run_case(engine: Engine, case_json: bytes, publisher: StatusPublisher) -> CaseOutcome:
    try:
        case = Case.model_validate_json(case_json)
        return _build_outcome(case, engine.run_case(case))
    except RequestRejectedError as error:
        return CaseOutcome(kind="refused", message=str(error))
    except UnsupportedCaseError as error:
        return CaseOutcome(kind="cannot_run", message=str(error))
    except BaseException as error:  # A back end may call sys.exit.
        # After a MemoryError, the frames' local variables may hold the exhausted memory.
        traceback.clear_frames(error.__traceback__)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        name, text = type(error).__name__, str(error)[:2000]
        return CaseOutcome(
            kind="raised",
            message=f"{name}: {text}".removesuffix(": "),
            error=ErrorDetail(kind="exception", code=name, message=text),
            phase=publisher.status.phase,
            source=Frame.create(frame.name, frame.filename, frame.lineno),
            traceback=traceback.format_exc()[-16_000:],
        )


def _build_outcome(case: Case, result: EngineResult) -> CaseOutcome:
    outcome = CaseOutcome(
        kind="finished",
        reused_tokens=result.reused_tokens,
        leaked_blocks=result.leaked_blocks,
        attention_kernels=result.attention_kernels,
    )
    if (oracle := result.oracle) is None:
        return outcome
    neighbour_count = len(case.engine.neighbours)
    mismatches = sorted(
        oracle.mismatches,
        key=lambda each: (
            each.layer,
            each.request_index < neighbour_count,
            each.request_index,
            each.row,
        ),
    )
    outcome.wrong_rows = [_build_wrong_row(case, each) for each in mismatches[:_MAX_WRONG_ROWS]]
    outcome.check = Check(
        rows=oracle.row_count,
        worst_error=_get_if_finite(oracle.worst_error),
        compared_with=oracle.compared_with,
        worst_mode_difference=_get_if_finite(oracle.worst_mode_difference),
        last_accurate_row=mismatches[0].last_accurate_row if mismatches else None,
        is_abrupt=mismatches[0].is_abrupt if mismatches else None,
    )
    return outcome


def _build_wrong_row(case: Case, mismatch: RowMismatch) -> WrongRow:
    is_neighbour = mismatch.request_index < len(case.engine.neighbours)
    return WrongRow(
        neighbour=mismatch.request_index + 1 if is_neighbour else 0,
        request=mismatch.request_index if len(case.own_lengths) > 1 else None,
        layer=mismatch.layer,
        row=mismatch.row,
        error=_get_if_finite(mismatch.error),
        tolerance=mismatch.tolerance,
        reference=mismatch.reference,
    )


def _get_if_finite(error: float | None) -> float | None:
    return error if error is not None and math.isfinite(error) else None
