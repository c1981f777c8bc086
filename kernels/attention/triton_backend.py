"""The back ends that run the planned Triton launches, or only compile them."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch

from stallscope.kernels.attention.gluon_support import is_gluon_supported
from stallscope.kernels.attention.launch import Launch
from stallscope.kernels.attention.planner import TritonPlanner
from stallscope.kernels.beacon.writer import Beacon
from stallscope.kernels.interface import KernelComponents
from stallscope.kernels.tiles import Gpu


def describe_gpu(device: torch.device) -> Gpu:
    properties: Any = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    return Gpu(
        capability, properties.shared_memory_per_block_optin, properties.multi_processor_count
    )


class TritonBackend(TritonPlanner):
    """Runs the kernels. Compiles and the self-test happen inside `compile_context()`."""

    _compiled_kernels: ClassVar[dict[Hashable, Any]] = {}

    def __init__(
        self,
        gpu: Gpu,
        components: KernelComponents,
        beacon: Beacon | None,
        compile_context: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        super().__init__(gpu, components)
        self._beacon = beacon
        self._compile_context = compile_context

    def supports_gluon(self) -> bool:
        return is_gluon_supported(self._compile_context)

    def submit_launch(self, launch: Launch) -> None:
        arguments, grid = launch.arguments, (launch.program_count, 1, 1)
        arguments["beacon"], arguments["launch"] = None, 0
        if self._beacon:
            launch_id = self._beacon.begin_launch(
                launch.name, launch.program_count, launch.keys_per_tile
            )
            arguments["beacon"], arguments["launch"] = self._beacon.tensor, launch_id
        variant = launch.variant, self._beacon is None
        if compiled := self._compiled_kernels.get(variant):
            # Triton's own lookup takes longer than a short kernel runs.
            compiled[grid](*map(arguments.get, launch.kernel.arg_names))
        else:
            with self._compile_context():
                compiled = launch.kernel[grid](**arguments, **launch.compiler_options)
            self._compiled_kernels[variant] = compiled

    def record_launches(self, launch_kernels: Callable[[], None]) -> Callable[[], None]:
        """Captures a CUDA graph. Host lengths only choose the split count, so they may be stale."""
        graph = torch.cuda.CUDAGraph()
        with self._compile_context(), torch.cuda.graph(graph):
            launch_kernels()
        return graph.replay


class AheadOfTimeCompiler(TritonPlanner):
    """Compiles the kernels for `gpu`, which need not be present, and computes nothing."""

    def submit_launch(self, launch: Launch) -> None:
        launch.compile_for_gpu(self.gpu)
