"""Our own engine as a target. One worker runs consecutive cases until one fails."""

import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext

from stallscope.harness.engine import planning
from stallscope.harness.engine.sizing import PoolSpec, count_usable_blocks
from stallscope.harness.engine.worker.protocol import send_compile_request
from stallscope.harness.errors import RunCancelledError, TargetError
from stallscope.harness.targets.base import (
    CaseContext,
    Target,
    TargetCapabilities,
    TargetLimits,
    run_session,
)
from stallscope.harness.targets.engine.fork_server import ForkServer, Worker
from stallscope.harness.targets.engine.session import EngineSession
from stallscope.harness.watchdog.samplers.gpu import GpuSampler
from stallscope.reports.environment import describe_environment
from stallscope.reports.schema.report import CaseResult
from stallscope.scenarios.cases import DEFAULT_CHUNK, Case
from stallscope.scenarios.schema import Settings


class EngineTarget(Target):
    capabilities = TargetCapabilities(applies_engine_settings=True, needs_health_check=True)

    def __init__(self, device: str, backends: Collection[str] = ()) -> None:
        self._device, self._backends = device, backends
        self._fork_server = ForkServer(device, backends)
        self._worker: Worker | None = None
        self._gpu: GpuSampler | None = None
        try:
            info = self._get_idle_worker().info
            self._gpu = GpuSampler(info.gpu_uuid) if info.gpu_uuid else None
        except BaseException:
            self.close()
            raise
        self.gpu_count, self._gpu_description = info.gpu_count, info.gpu
        self.environment = describe_environment(
            "engine", "cuda" if self._gpu else "cpu", info.device_name, info.versions
        )

    def run_case(self, case: Case, context: CaseContext) -> CaseResult:
        if case.skip_reason:
            return CaseResult(verdict="skipped", summary=case.skip_reason)
        try:
            worker = self._get_idle_worker()
        except TargetError as failure:
            return CaseResult(verdict="inconclusive", summary=str(failure))
        # A worker is reused only after a pass or a skip.
        self._worker = None

        started = time.monotonic()
        try:
            session = EngineSession(case, context, worker, self._gpu)
            result = run_session(nullcontext(session), context)
        except RunCancelledError:
            worker.kill()
            raise
        if self._gpu and self._gpu.driver:
            self.environment.versions["driver"] = self._gpu.driver
        if result.verdict in ("pass", "skipped"):
            self._worker = worker
        else:
            worker.kill()
            result.release_seconds = time.monotonic() - started - result.seconds
        return result

    def start_compiling(self, cases: Sequence[Case]) -> None:
        """On a GPU, compiles the kernels of `cases` in the background while other cases run."""
        if gpu := self._gpu_description:
            send_compile_request(self._fork_server.compile_client, gpu, cases).close()

    def replace_worker(self, environment: Mapping[str, str]) -> None:
        """Starts a new worker, with the variables in `environment` set."""
        if self._worker and not self._worker.has_exited():
            self._worker.kill()
        self._get_idle_worker(environment)

    def get_worker_pid(self) -> int:
        """Of the worker that runs the next case."""
        return self._get_idle_worker().info.pid

    def read_limits(self, settings: Settings) -> TargetLimits:
        """Lists only the pools that `settings` sizes; the others grow to hold any trace."""
        engine, shapes = settings.engine, [layer.attention for layer in settings.get_layer_stack()]
        block_size = settings.model.align_block_size(engine.block_size, engine.tensor_parallel)
        specs = dict.fromkeys(map(PoolSpec.from_attention, shapes))
        block_counts = (planning.get_configured_blocks(engine, spec) for spec in specs)
        return TargetLimits(
            max_request_tokens=engine.max_length,
            block_tokens=block_size,
            chunk_tokens=engine.token_budget or DEFAULT_CHUNK,
            window_tokens=tuple(spec.span for spec in specs if spec.span),
            pool_tokens=tuple(
                count_usable_blocks(count) * block_size for count in block_counts if count
            ),
            max_running_requests=planning.MAX_RUNNING_REQUESTS,
        )

    def estimate_prefill_seconds(self, tokens: int) -> float:
        return (planning.STEP_MICROSECONDS + tokens * planning.TOKEN_MICROSECONDS) / 1e6

    def close(self) -> None:
        self._fork_server.close()
        if self._gpu:
            self._gpu.close()

    def _get_idle_worker(self, environment: Mapping[str, str] | None = None) -> Worker:
        if self._worker and not self._worker.has_exited():
            return self._worker
        if not self._fork_server.is_usable:
            previous, self._fork_server = (
                self._fork_server,
                ForkServer(self._device, self._backends),
            )
            previous.close()
        self._worker = Worker(self._fork_server, environment or {})
        return self._worker
