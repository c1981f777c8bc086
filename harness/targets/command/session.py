"""One watched command, process or test."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from stallscope.harness.targets.command.detector import CommandDetector
from stallscope.harness.targets.command.diagnoses import has_spinning_gpu
from stallscope.harness.targets.command.processes import MonitoredProcess
from stallscope.harness.targets.command.sampler import INTERVAL, CommandSampler, OptionalSamplers
from stallscope.harness.targets.command.samples import CommandDetectorConfig, CommandSample
from stallscope.harness.watchdog.collectors import core_dump
from stallscope.harness.watchdog.collectors.base import (
    GRACE_SECONDS,
    CollectionContext,
    EvidenceCollector,
    ProcessAccess,
    run_with_timeout,
)
from stallscope.harness.watchdog.session import Session
from stallscope.reports.schema.evidence import Evidence, GpuKernel
from stallscope.reports.schema.report import CaseResult, Diagnosis

_ATTACH_TIMEOUT_SECONDS = 120
_SNAPSHOT_ADVICE = [
    "Read the stacks. To have a stall terminated, declare progress with --progress, "
    "--stall-after or progress()."
]


class CommandSession(Session[CommandSample]):
    detector: CommandDetector

    def __init__(
        self,
        process: MonitoredProcess,
        samplers: OptionalSamplers,
        config: CommandDetectorConfig,
        directory: Path,
        start_time: float,
        confirm_termination: Callable[[CaseResult], bool],
    ) -> None:
        self._process, self._samplers = process, samplers
        self._confirm_termination = confirm_termination
        self._sampler = CommandSampler(process, samplers, start_time)
        self.directory, self.detector = directory, CommandDetector(config)
        self.collectors = [
            EvidenceCollector("log tail", "read_only", self._collect_log_tail),
            EvidenceCollector("engine state", "read_only", self._collect_engine_state),
            EvidenceCollector("CUDA kernel", "pauses", self._attach_to_kernel),
        ]
        self.has_ended = False
        self._last_stack: tuple[str, ...] | None = None
        self._kernel_by_stack: dict[tuple[str, ...], GpuKernel | None] = {}

    def read_sample(self, timeout_seconds: float) -> CommandSample:
        process, is_first = self._process, self.detector.window is None
        # A timeout of 0 asks for the sample that accompanies evidence, which is not yet saved.
        if timeout_seconds:
            process.set_stalled(self.detector.is_stalled)
        sample = self._sampler.read_sample(0 if is_first else min(timeout_seconds, INTERVAL))
        self.has_ended = sample.has_ended
        self.access = ProcessAccess(
            process.tree,
            process.is_owned,
            self._samplers.gpu,
            process.core_dump_directory,
            process.request_stack_dump,
        )
        return sample

    def build_result(self, diagnosis: Diagnosis, sample: CommandSample) -> CaseResult:
        result = super().build_result(diagnosis, sample)
        if diagnosis.provisional:
            result.next_steps = _SNAPSHOT_ADVICE
        return result

    def confirm_termination(self, result: CaseResult) -> bool:
        return self._confirm_termination(result)

    def _collect_log_tail(self, context: CollectionContext) -> None:
        if self.has_ended:
            time.sleep(0.02)  # The forwarder may not have read the last output yet.
        context.evidence.log_tail = self._process.get_log_tail()

    def _collect_engine_state(self, context: CollectionContext) -> None:
        if probe := self._samplers.probe:
            probe.add_evidence(context.evidence)

    def _attach_to_kernel(self, context: CollectionContext) -> None:
        """Names a kernel that looks stuck in a program that is left running."""
        evidence = context.evidence
        if context.may_pause or not (pid := core_dump.select_gpu_process(context)):
            return
        # Attaching pauses the program for seconds, so an active GPU or host is left alone.
        stack, previous_stack = _get_steady_stack(evidence, pid), self._last_stack
        self._last_stack = stack
        is_spinning = has_spinning_gpu(context.window)
        if stack is None or not (is_spinning or (is_spinning is None and stack == previous_stack)):
            return
        if stack not in self._kernel_by_stack:
            attach = partial(core_dump.query_cuda_gdb, ["-p", str(pid)], _ATTACH_TIMEOUT_SECONDS)
            timeout = _ATTACH_TIMEOUT_SECONDS + GRACE_SECONDS
            kernels = run_with_timeout({"CUDA kernel": attach}, timeout, evidence)
            self._kernel_by_stack[stack] = next(iter(kernels), None)
        evidence.gpu_kernel = self._kernel_by_stack[stack]


def _get_steady_stack(evidence: Evidence, pid: int) -> tuple[str, ...] | None:
    """None if it changed between samples, and empty if it could not be read."""
    samples = [sample for sample in evidence.stacks if sample.pid == pid and sample.threads]
    stacks = {tuple(sample.threads[0].frames) for sample in samples}
    return None if len(stacks) > 1 else next(iter(stacks), ())
