"""Other processes that compete for the CPU or the GPU."""

import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from stallscope.harness.errors import TargetError
from stallscope.harness.process.managed_process import ManagedProcess

_SPIN_SOURCE = "while True: pass"
_MATMUL_SOURCE = """
import sys, torch
input()
square = torch.randn(8192, 8192, device=sys.argv[1], dtype=torch.bfloat16)
(square @ square).sum().item()
print(flush=True)
while True:
    for _ in range(20):
        product = square @ square
    product.sum().item()
"""

DeviceLoad = Callable[[], AbstractContextManager[object]]
"""Its context is entered once a competing process is loading the device. Call it only once."""


@contextmanager
def occupy_cores(count: int) -> Iterator[list[int]]:
    """Starts `count` spinning processes, and yields their pids."""
    with ExitStack() as children:
        yield [
            children.enter_context(ManagedProcess([sys.executable, "-c", _SPIN_SOURCE])).pid
            for _ in range(count)
        ]


@contextmanager
def prepare_device_load(device: str) -> Iterator[DeviceLoad]:
    """A GPU's competitor imports torch in the meantime, but has no CUDA context until the call."""
    if device == "cpu":
        yield lambda: occupy_cores(len(os.sched_getaffinity(0)))
        return
    channel, competitor_end = socket.socketpair()
    with competitor_end:
        command, stream = (
            [sys.executable, "-P", "-c", _MATMUL_SOURCE, device],
            competitor_end.fileno(),
        )
        competitor = ManagedProcess(command, stdin=stream, stdout=stream)

    @contextmanager
    def occupy_gpu() -> Iterator[None]:
        with competitor:
            with suppress(ConnectionError):
                channel.send(b"\n")
                channel.recv(1)
            yield
            if competitor.wait() is not None:
                raise TargetError("the process that should have shared the GPU ended early")

    with channel, competitor:
        yield occupy_gpu


@contextmanager
def occupy_device(device: str) -> Iterator[None]:
    with prepare_device_load(device) as start_load, start_load():
        yield
