"""A Triton launch as a value, which can be run, or compiled for a GPU that is not present."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import mangle_type

from stallscope.kernels.tiles import Gpu

_TENSOR_MEMORY_COLUMNS = 512


@dataclass(slots=True)
class Launch:
    """A kernel with all of its arguments except `beacon` and `launch`."""

    kernel: Any
    program_count: int
    tensors: dict[str, torch.Tensor | None]
    values: dict[str, Any]
    """Scalars and TMA descriptors. Their values do not change the compiled code."""
    constants: dict[str, Any]
    options: dict[str, int] = field(default_factory=dict)
    keys_per_tile: int = 0

    @property
    def name(self) -> str:
        return str(self.kernel.fn.__name__)

    @property
    def arguments(self) -> dict[str, Any]:
        return {**self.tensors, **self.values, **self.constants}

    @property
    def variant(self) -> Hashable:
        """A key that is equal for launches that share their compiled code."""
        tensor_types = [
            None
            if tensor is None
            else (tensor.dtype, tensor.data_ptr() % 16 == 0, tensor.get_device())
            for tensor in self.tensors.values()
        ]
        return (self.kernel.fn, *self.options.values(), *self.constants.values(), *tensor_types)

    @property
    def compiler_options(self) -> dict[str, int]:
        # The default of `enable_fp_fusion` differs between Triton versions.
        return self.options | {"enable_fp_fusion": True}

    def compile_for_gpu(self, gpu: Gpu) -> Any:
        """Returns the compiled kernel, or raises the error that a launch on `gpu` would raise."""
        arguments = self.arguments | {"beacon": torch.empty(0, dtype=torch.int32), "launch": 0}
        signature, constants, attributes = {}, {}, {}
        for index, name in enumerate(self.kernel.arg_names):
            value = arguments[name]
            if name in self.constants or value is None:
                signature[name], constants[name] = "constexpr", value
            else:
                signature[name] = mangle_type(value)
            if isinstance(value, torch.Tensor):
                attributes[(index,)] = [["tt.divisibility", 16]]
        source_type = ASTSource
        if self.kernel.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource

            source_type = GluonASTSource
        source = source_type(self.kernel, signature, constants, attributes)
        target = GPUTarget("cuda", gpu.capability, 32)
        compiled = triton.compile(source, target, self.compiler_options)
        metadata = compiled.metadata
        if metadata.shared > gpu.shared_memory:
            raise OutOfResources(metadata.shared, gpu.shared_memory, "shared memory")
        if (metadata.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
            raise OutOfResources(metadata.tmem_size, _TENSOR_MEMORY_COLUMNS, "tensor memory")
        return compiled
