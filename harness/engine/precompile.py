"""Fills Triton's disk cache with the kernels of a case, with one process for each variant.

Threads would be slower, because Triton's front end holds the GIL. No function here uses a GPU.
"""

import fcntl
import hashlib
import importlib
import os
import pkgutil
import sys
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from stallscope.harness.engine.faults import FAULTS
from stallscope.harness.engine.forking import fork_child
from stallscope.harness.engine.warm_up import make_warm_up_case, run_warm_up_case
from stallscope.kernels import attention
from stallscope.kernels.attention.launch import Launch
from stallscope.kernels.attention.planner import TritonPlanner
from stallscope.kernels.beacon.beacon_file import create_beacon_file
from stallscope.kernels.beacon.writer import Beacon
from stallscope.kernels.interface import KernelComponents
from stallscope.kernels.tiles import Gpu
from stallscope.scenarios.cases import Case

# A compile takes up to 0.5 GB of memory.
_MAX_PROCESS_COUNT = 16


class DryRunBackend(TritonPlanner):
    """Passes each launch to `on_launch`, and runs none."""

    def __init__(
        self,
        gpu: Gpu,
        components: KernelComponents,
        on_launch: Callable[[Launch], None] = lambda launch: None,
    ) -> None:
        super().__init__(gpu, components)
        self._on_launch = on_launch

    def submit_launch(self, launch: Launch) -> None:
        self._on_launch(launch)


class CompileOnlyDriver:
    """The part of Triton's driver that its JIT needs to compile for `gpu`."""

    def __init__(self, gpu: Gpu) -> None:
        self._target = GPUTarget("cuda", gpu.capability, 32)

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


@cache
def hash_kernel_sources() -> None:
    """Computes the parts of the cache keys that are the same in every process, in about 1 s.

    On Triton 3.6 a kernel's key depends on which functions were hashed before it, so each process
    that shares the cache must call this before it plans a launch.
    """
    for module_info in pkgutil.iter_modules(attention.__path__):
        if module_info.name.startswith("triton_"):
            # A kernel may need another Triton release, and is then never launched.
            with suppress(Exception):
                importlib.import_module(f"{attention.__name__}.{module_info.name}")
    for name in sorted(name for name in sys.modules if name.startswith("stallscope.")):
        for value in vars(sys.modules[name]).values():
            if isinstance(value, triton.JITFunction):
                with suppress(Exception):
                    hash(value)
    # It hashes Triton's own library, and is not a public function.
    with suppress(ImportError, AttributeError):
        importlib.import_module("triton.runtime.cache").triton_key()


class Precompiler:
    """Compiles for `gpu`. Processes that share `state_directory` never repeat each other's work."""

    def __init__(self, gpu: Gpu, state_directory: Path) -> None:
        self._gpu = gpu
        self._state_directory = state_directory
        self._started_variants: set[Hashable] = set()
        self._running_count = 0

    def is_compiled(self, case: Case) -> bool:
        return all(path.exists() for path in self._list_workloads(case))

    def compile_cases(self, cases: Iterable[Case]) -> None:
        """Replaces Triton's driver, so it needs a process of its own that has no other children.

        Errors are ignored, because the worker raises them again when it launches the kernel.
        """
        hash_kernel_sources()
        torch.set_num_threads(1)
        triton.runtime.driver.set_active(CompileOnlyDriver(self._gpu))
        beacon = Beacon(create_beacon_file(), torch.device("cpu"))
        workloads = {
            marker_path: workload
            for case in cases
            for marker_path, workload in self._list_workloads(case).items()
            if not marker_path.exists()
        }
        for warm_up, components in workloads.values():
            backend = DryRunBackend(self._gpu, components, self._start_compile)
            with suppress(Exception):
                run_warm_up_case(warm_up, backend, beacon)
        self._wait_for_children(0)
        for marker_path in workloads:
            marker_path.touch()

    def _list_workloads(self, case: Case) -> dict[Path, tuple[Case, KernelComponents]]:
        """The warm-ups that launch every kernel of `case`, by the file that marks each compiled."""
        warm_up, components_by_fault = make_warm_up_case(case), {"": KernelComponents()}
        if case.fault and FAULTS[case.fault].kernels != KernelComponents():
            components_by_fault[case.fault] = FAULTS[case.fault].kernels
        return {
            self._get_state_path(fault + warm_up.model_dump_json()): (warm_up, components)
            for fault, components in components_by_fault.items()
        }

    def _get_state_path(self, key: str) -> Path:
        digest = hashlib.sha256(repr((triton.knobs.cache.dir, self._gpu, key)).encode())
        return self._state_directory / f"compile-{digest.hexdigest()[:32]}"

    def _start_compile(self, launch: Launch) -> None:
        if launch.variant not in self._started_variants:
            self._started_variants.add(launch.variant)
            self._wait_for_children(min(len(os.sched_getaffinity(0)), _MAX_PROCESS_COUNT) - 1)
            fork_child(lambda: self._compile_variant(launch))
            self._running_count += 1

    def _compile_variant(self, launch: Launch) -> None:
        # Processes that are forked from one parent compute the same `hash`.
        lock_path = self._get_state_path(str(hash(launch.variant)))
        with lock_path.open("a") as lock_file, suppress(Exception):
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            compiled = compile_launch(launch)
            # Triton 3.6 builds a C launcher for each signature, and caches it too.
            nvidia_driver = importlib.import_module("triton.backends.nvidia.driver")
            nvidia_driver.CudaLauncher(compiled.src, compiled.metadata)

    def _wait_for_children(self, max_running_count: int) -> None:
        while self._running_count > max_running_count:
            os.wait()
            self._running_count -= 1


def compile_launch(launch: Launch) -> Any:
    """Returns the kernel that Triton's JIT compiles, or loads from its cache, for `launch`."""
    # Only the dtype and alignment of `beacon` affect the compiled code.
    arguments = launch.arguments | {"beacon": torch.empty(1, dtype=torch.int32), "launch": 0}
    return launch.kernel.warmup(grid=(1,), **arguments, **launch.compiler_options)
