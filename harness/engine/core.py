"""Runs one case: warm-up, allocation, the steps of its trace, and the oracle."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton

from stallscope.harness.engine.backends.external import ExternalBackend, LaunchTimeEstimator
from stallscope.harness.engine.components import EngineComponents
from stallscope.harness.engine.faults import FAULTS
from stallscope.harness.engine.layout import Layout, UnsupportedCaseError
from stallscope.harness.engine.observer import Observer
from stallscope.harness.engine.oracle.checker import Oracle, OracleResult
from stallscope.harness.engine.precompile import DryRunBackend
from stallscope.harness.engine.scheduler import Scheduler
from stallscope.harness.engine.stack import LayerStack
from stallscope.harness.engine.warm_up import WARM_UP_TOKENS, make_warm_up_case, run_warm_up_case
from stallscope.kernels.attention.triton_backend import (
    AheadOfTimeCompiler,
    TritonBackend,
    describe_gpu,
)
from stallscope.kernels.beacon.writer import Beacon
from stallscope.kernels.cpu import CpuBackend
from stallscope.kernels.interface import Backend, KernelComponents
from stallscope.kernels.tiles import SHARED_MEMORY, Gpu
from stallscope.scenarios.cases import Case

_CALIBRATION_TOKENS = {"cuda": (WARM_UP_TOKENS, 1024), "cpu": (WARM_UP_TOKENS, 256)}

Precompile = Callable[[Case, Callable[[], None]], None]
"""Compiles a case's kernels in other processes, and calls the function while it waits for them."""


@dataclass(frozen=True)
class EngineResult:
    oracle: OracleResult | None
    """None with `admit_only`."""
    reused_tokens: int
    leaked_blocks: dict[str, int]
    """By pool kind: blocks that are still allocated after every request has ended."""
    attention_kernels: list[str]


class Engine:
    def __init__(
        self, beacon: Beacon, observer: Observer, precompile: Precompile | None = None
    ) -> None:
        self._precompile = precompile
        self._beacon = beacon
        self._device = beacon.device
        self._observer = observer
        self._oracle = Oracle()
        self._finished_warm_ups: set[Case] = set()
        self._launch_estimator = LaunchTimeEstimator()

    @torch.inference_mode()
    def run_case(self, case: Case, components: EngineComponents | None = None) -> EngineResult:
        """Raises `RequestRejectedError`, `UnsupportedCaseError`, or any error of the kernels."""
        components = components or (FAULTS[case.fault] if case.fault else EngineComponents())
        self._require_fault_support(case, components)
        layout = Layout(case, components.policy)
        if case.engine.admit_only:
            driver = layout.create_driver(self._observer)
            with self._observer.track_phase("step"):
                driver.run_trace(None, layout.burst_tokens)
            return _build_result(driver.scheduler, None, [])

        layout.require_memory(self._device)
        with self._observer.track_phase("compile"):
            self._warm_up(case, components.kernels)
        for round_number in range(1, case.repeats + 1):
            self._observer.record_round(round_number)
            result = self._run_round(layout, components.kernels)
            if result.leaked_blocks or (result.oracle and result.oracle.mismatches):
                break
        return result

    def _require_fault_support(self, case: Case, components: EngineComponents) -> None:
        if components.needs_gpu and self._device.type == "cpu":
            raise UnsupportedCaseError(
                f"the fault {case.fault} is in a Triton kernel, so it needs a GPU"
            )
        if case.backend and components.kernels != KernelComponents():
            raise UnsupportedCaseError(
                f"the fault {case.fault} is in our kernels, which the back end replaces"
            )

    def _run_round(self, layout: Layout, kernels: KernelComponents) -> EngineResult:
        observer = self._observer
        with observer.track_phase("allocate"):
            driver = layout.create_driver(observer)
            try:
                backend = self._create_backend(layout.case, kernels)
                stack = LayerStack(layout, backend, self._beacon, observer.record_slab)
            except torch.OutOfMemoryError:
                required_bytes = layout.compute_required_bytes(self._device)
                raise UnsupportedCaseError(
                    f"needs {required_bytes:,} bytes, and the allocation failed"
                ) from None
        with observer.track_phase("step"):
            driver.run_trace(stack.run_step, layout.burst_tokens)
        with observer.track_phase("oracle"):
            oracle_result = self._oracle.check_output(layout.case, stack.recordings)
            del stack  # Unmapping gigabytes is slow, so it belongs inside a phase.
        return _build_result(driver.scheduler, oracle_result, backend.get_attention_kernel_names())

    def _warm_up(self, case: Case, kernels: KernelComponents) -> None:
        """Runs short versions of `case`, so that compilation and library loading precede it."""
        if self._precompile:
            self._precompile(case, lambda: self._load_libraries(case))
        if case.engine.compile_for:
            capability = int(case.engine.compile_for.removeprefix("sm_"))
            compiler = AheadOfTimeCompiler(Gpu(capability, SHARED_MEMORY[capability]), kernels)
            self._run_warm_up_case(make_warm_up_case(case), compiler)
        warm_ups = [make_warm_up_case(case)]
        if case.backend:
            # Each length runs twice, as the first run may compile. They calibrate the estimator.
            warm_ups = [
                make_warm_up_case(case, min(length, case.step_tokens), seed)
                for length in _CALIBRATION_TOKENS[self._device.type]
                for seed in (0, 1)
            ]
        for warm_up in warm_ups:
            if warm_up not in self._finished_warm_ups:
                self._run_warm_up_case(warm_up, self._create_backend(case, KernelComponents()))
                self._finished_warm_ups.add(warm_up)

    def _run_warm_up_case(self, case: Case, backend: Backend) -> None:
        run_warm_up_case(case, backend, self._beacon, self._observer.record_slab)

    def _load_libraries(self, case: Case) -> None:
        """The part of a first warm-up on a GPU that needs none of our kernels."""
        triton.runtime.driver.active.get_current_target()
        backend = DryRunBackend(describe_gpu(self._device), KernelComponents())
        self._run_warm_up_case(make_warm_up_case(case), backend)

    def _create_backend(self, case: Case, kernels: KernelComponents) -> Backend:
        backend: Backend
        if self._device.type == "cpu":
            backend = CpuBackend(kernels, self._beacon)
        else:
            gpu, track_phase = describe_gpu(self._device), self._observer.track_phase
            backend = TritonBackend(gpu, kernels, self._beacon, lambda: track_phase("compile"))
        if case.backend:
            backend = ExternalBackend(
                case.backend, backend, self._launch_estimator, self._beacon, self._observer
            )
        return backend


def _build_result(
    scheduler: Scheduler, oracle_result: OracleResult | None, attention_kernels: list[str]
) -> EngineResult:
    leaked_blocks: dict[str, int] = {
        pool.spec.kind: pool.capacity - pool.free_count
        for pool in scheduler.pools
        if pool.free_count < pool.capacity
    }
    return EngineResult(oracle_result, scheduler.reused_tokens, leaked_blocks, attention_kernels)
