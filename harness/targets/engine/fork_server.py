"""The supervisor's handles for the fork server and a worker: processes, channel, shared memory."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Collection, Mapping
from pathlib import Path

import psutil

from stallscope.harness.engine.worker.protocol import (
    MAX_MESSAGE_BYTES,
    RUN_CASE,
    START,
    ForkServerConfig,
    Message,
    WorkerInfo,
)
from stallscope.harness.errors import TargetError
from stallscope.harness.process.exit_status import describe_exit
from stallscope.harness.process.log_tail import LogTail
from stallscope.harness.process.managed_process import (
    ManagedProcess,
    build_module_command,
    make_scratch_path,
    wait_readable,
)
from stallscope.harness.process.ring_buffer import SharedRingBuffer
from stallscope.harness.process.tree import ProcessTree
from stallscope.harness.targets.engine.request_table import RequestTable
from stallscope.harness.targets.engine.samples import WorkerExit
from stallscope.harness.watchdog.collectors.core_dump_setup import build_core_dump_environment
from stallscope.harness.watchdog.samplers.beacon import BeaconReader
from stallscope.kernels import anonymous_file
from stallscope.kernels.beacon import beacon_file
from stallscope.scenarios.cases import Case
from stallscope.scenarios.errors import InputError

# OpenMP's default spin-wait makes an oversubscribed machine about 100 times slower.
OPENMP_WAIT_SETTINGS = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"}
_START_TIMEOUT_SECONDS = 600
_EXIT_TIMEOUT_SECONDS = 5
GPU_DRIVER_PATHS = (Path("/dev/nvidiactl"), Path("/dev/dxg"))


class ForkServer:
    def __init__(self, device: str, backends: Collection[str]) -> None:
        self.log = LogTail()
        self.scratch = make_scratch_path()
        self.status_ring, self.step_ring = SharedRingBuffer.create(), SharedRingBuffer.create()
        self.request_table = RequestTable.create()
        self._case_file = anonymous_file.create_anonymous_file("stallscope-case")
        self.beacon = beacon_file.create_beacon_file()
        self.stack_dumps = anonymous_file.create_anonymous_file("stallscope-stacks")
        self.is_usable = True
        self._channel, worker_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.compile_client, compile_server = socket.socketpair(type=socket.SOCK_SEQPACKET)
        descriptors = {
            "channel": worker_socket.fileno(),
            "compile_client": self.compile_client.fileno(),
            "compile_server": compile_server.fileno(),
            "case_file": self._case_file,
            "status_ring": self.status_ring.descriptor,
            "step_ring": self.step_ring.descriptor,
            "request_table": self.request_table.descriptor,
            "beacon": self.beacon,
            "stack_dumps": self.stack_dumps,
        }
        config = ForkServerConfig(
            device=device,
            backends=sorted(backends),
            supervisor_pid=os.getpid(),
            scratch=self.scratch,
            may_use_gpu=device != "cpu" and any(path.exists() for path in GPU_DRIVER_PATHS),
            **descriptors,
        )
        environment = OPENMP_WAIT_SETTINGS | os.environ | build_core_dump_environment(self.scratch)
        environment["PYTHONUNBUFFERED"] = "1"
        environment.pop("TRITON_INTERPRET", None)
        output = self.log.open_pipe()
        with worker_socket, compile_server:
            self._process = ManagedProcess(
                build_module_command("stallscope.harness.engine.worker", config.model_dump_json()),
                env=environment,
                stdout=output,
                stderr=output,
                pass_fds=list(descriptors.values()),
                scratch=self.scratch,
            )
        os.close(output)

    def send_case(self, case: Case) -> None:
        case_json = case.model_dump_json(exclude_defaults=True).encode()
        os.ftruncate(self._case_file, len(case_json))
        os.pwrite(self._case_file, case_json, 0)
        self.send_command(RUN_CASE)

    def send_command(self, command: bytes) -> None:
        # `receive_message` reports a broken channel as an exit.
        with contextlib.suppress(ConnectionError):
            self._channel.send(command)

    def receive_message(self, timeout_seconds: float) -> Message | None:
        if not wait_readable(self._channel.fileno(), timeout_seconds):
            return None
        with contextlib.suppress(ConnectionError):
            if received := self._channel.recv(MAX_MESSAGE_BYTES):
                return Message.from_saved(received)
        self.is_usable = False
        return Message(
            worker_exit=WorkerExit(returncode=self._process.wait(_EXIT_TIMEOUT_SECONDS) or 0)
        )

    def close(self) -> None:
        self._process.close()
        for resource in (
            self._channel,
            self.compile_client,
            self.status_ring,
            self.step_ring,
            self.request_table,
        ):
            resource.close()
        for descriptor in (self.beacon, self.stack_dumps, self._case_file):
            os.close(descriptor)


class Worker:
    def __init__(self, fork_server: ForkServer, environment: Mapping[str, str]) -> None:
        self.fork_server = fork_server
        self._has_exited = False
        # The previous worker may have left tiles open.
        os.ftruncate(fork_server.beacon, 0)
        self.tiles = BeaconReader(fork_server.beacon)
        self.stack_dump_offset = os.fstat(fork_server.stack_dumps).st_size
        fork_server.send_command(START + json.dumps(environment).encode())
        self.info = self._wait_for_start()
        self.tree = ProcessTree(psutil.Process(self.info.pid))

    def receive_message(self, timeout_seconds: float) -> Message | None:
        message = self.fork_server.receive_message(timeout_seconds)
        self._has_exited |= bool(message and message.worker_exit)
        return message

    def has_exited(self) -> bool:
        if not self._has_exited:
            self.receive_message(0)
        return self._has_exited

    def kill(self) -> None:
        """Returns when the worker has exited, which releases its GPU memory."""
        for process in self.tree.get_members(fresh=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        while not self._has_exited and self.receive_message(deadline - time.monotonic()):
            pass
        self.fork_server.is_usable &= self._has_exited

    def _wait_for_start(self) -> WorkerInfo:
        # One-second waits, so that time in which the job is suspended does not count.
        for _ in range(_START_TIMEOUT_SECONDS):
            if message := self.receive_message(1):
                break
        if message and message.worker_info:
            return message.worker_info
        self.fork_server.is_usable = False
        if message and message.input_error:
            raise InputError(message.input_error)
        worker_exit = message.worker_exit if message else None
        failure = (
            describe_exit(worker_exit.returncode)
            if worker_exit
            else f"took over {_START_TIMEOUT_SECONDS} s"
        )
        raise TargetError(
            f"the worker {failure} while starting:\n{self.fork_server.log.get_text()[-2000:]}"
        )
