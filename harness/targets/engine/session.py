"""One case on one worker."""

from functools import partial

from stallscope.harness.process.procfs import read_cpu_wait_seconds
from stallscope.harness.targets.base import CaseContext
from stallscope.harness.targets.engine.detector import EngineDetector
from stallscope.harness.targets.engine.fork_server import Worker
from stallscope.harness.targets.engine.sampler import EngineSampler
from stallscope.harness.targets.engine.samples import (
    EngineDetectorConfig,
    EngineSample,
    EngineStatus,
)
from stallscope.harness.watchdog.collectors import stacks
from stallscope.harness.watchdog.collectors.base import (
    CollectionContext,
    EvidenceCollector,
    ProcessAccess,
)
from stallscope.harness.watchdog.samplers.gpu import GpuSampler
from stallscope.harness.watchdog.session import Session
from stallscope.reports.schema.evidence import Step
from stallscope.reports.schema.report import CaseResult, Diagnosis, Location
from stallscope.reports.schema.requests import RequestSpan
from stallscope.scenarios.cases import Case

_ACTIVITIES = {
    "start": "starting",
    "compile": "compiling",
    "allocate": "allocating",
    "oracle": "checking",
}


class EngineSession(Session[EngineSample]):
    """The constructor sends the case to the worker."""

    detector: EngineDetector

    def __init__(
        self, case: Case, context: CaseContext, worker: Worker, gpu: GpuSampler | None
    ) -> None:
        self._case, self._context, self._worker = case, context, worker
        self.directory, self.collects_evidence = context.directory, context.collects_evidence
        config = EngineDetectorConfig(
            on_gpu=bool(gpu), budget_seconds=case.budget_seconds, timeouts=context.timeouts
        )
        self.detector = EngineDetector(config)
        self.access = ProcessAccess(
            worker.tree,
            is_owned=True,
            gpu=gpu,
            core_dump_directory=worker.fork_server.scratch if gpu else None,
            request_stack_dump=partial(
                stacks.request_faulthandler_dump, worker.tree.root, worker.fork_server.stack_dumps
            ),
        )
        self.collectors = [
            EvidenceCollector("engine state", "read_only", self._collect_engine_state)
        ]
        self._initial_cpu_wait = read_cpu_wait_seconds(worker.info.pid) or 0
        self._total_tokens = sum(case.request_lengths)
        self._sampler = EngineSampler(worker, gpu, runs_our_kernels=not case.backend)
        worker.fork_server.send_case(case)

    def read_sample(self, timeout_seconds: float) -> EngineSample:
        return self._sampler.read_sample(timeout_seconds)

    def report_activity(self, sample: EngineSample) -> None:
        case, status, tiles = self._case, sample.status or EngineStatus(), sample.tiles
        if status.phase != "step":
            self._context.report_activity(_ACTIVITIES[status.phase])
            return
        parts = [f"{status.high_water:,} of {self._total_tokens:,} tokens"]
        if case.repeats > 1:
            parts.insert(0, f"round {status.round} of {case.repeats}")
        if tiles:
            parts.append(f"layer {tiles.layer}, {tiles.done:,} of {tiles.programs:,} tiles")
        self._context.report_activity(", ".join(parts))

    def build_result(self, diagnosis: Diagnosis, sample: EngineSample) -> CaseResult:
        result, state = super().build_result(diagnosis, sample), self.detector.state
        status = sample.status or EngineStatus()
        result.phase_seconds = {
            str(phase): seconds for phase, seconds in status.phase_seconds.items()
        }
        result.longest_silence = state.longest_stall_seconds
        result.excused_seconds = sample.seconds - sample.runnable
        result.shared_gpu = state.has_shared_gpu
        result.device = self._worker.info.device_name
        if outcome := sample.outcome:
            result.check, result.reused_tokens = outcome.check, outcome.reused_tokens
            result.attention_kernels = outcome.attention_kernels
            result.coverage = frozenset(self._sampler.coverage)
        if sample.worker_exit and (frame := stacks.find_crash_frame(self._read_crash_dump())):
            result.location = Location(summary=frame, source=frame)
        if (cpu_wait := read_cpu_wait_seconds(self._worker.info.pid)) is not None:
            result.cpu_wait_seconds = cpu_wait - self._initial_cpu_wait
        return result

    def _collect_engine_state(self, context: CollectionContext) -> None:
        evidence, sample, fork_server = (
            context.evidence,
            context.window.last,
            self._worker.fork_server,
        )
        evidence.steps = [Step.from_saved(step) for step in fork_server.step_ring.read_messages()]
        evidence.pools = sample.status.pools if sample.status else []
        evidence.requests = self._read_request_spans(context)
        evidence.log_tail = fork_server.log.get_text()
        if sample.tiles and sample.tiles.open:
            evidence.tiles = self._worker.tiles.read_tile_map()
        if sample.outcome:
            evidence.traceback = sample.outcome.traceback
        elif sample.worker_exit:
            evidence.traceback = self._read_crash_dump()

    def _read_request_spans(self, context: CollectionContext) -> list[RequestSpan]:
        trace, diagnosis = self._case.build_trace(), context.diagnosis
        if len(trace) == 1 and not self._case.requests:
            return []
        spans = self._worker.fork_server.request_table.read_spans(trace, self._sampler.started_at)
        if diagnosis and diagnosis.verdict == "hang":
            starved = self.detector.get_starved_request(context.window.last)
            for span in spans:
                span.stuck = span.index == starved.index if starved else span.end_seconds is None
        return spans

    def _read_crash_dump(self) -> str:
        return stacks.read_dump_from(
            self._worker.stack_dump_offset, self._worker.fork_server.stack_dumps
        )
