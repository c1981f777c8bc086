"""A server under `monitor_session`: with a workload, or passively."""

from collections.abc import Iterator
from contextlib import contextmanager

from stallscope.harness.targets.base import CaseContext
from stallscope.harness.targets.server import evidence
from stallscope.harness.targets.server.check_clients import CheckClient
from stallscope.harness.targets.server.detector import ServerDetector
from stallscope.harness.targets.server.sampler import Client, ServerSampler
from stallscope.harness.targets.server.samples import (
    RULES_VERSION,
    ServerDetectorConfig,
    ServerSample,
)
from stallscope.harness.targets.server.server import Server
from stallscope.harness.targets.server.workloads.client import WorkloadClient
from stallscope.harness.targets.server.workloads.workload import Workload
from stallscope.harness.watchdog.collectors.base import (
    CollectionContext,
    EvidenceCollector,
    ProcessAccess,
)
from stallscope.harness.watchdog.samplers.probe import findings
from stallscope.harness.watchdog.session import Session
from stallscope.reports.schema.report import CaseResult, Diagnosis


class ServerSession(Session[ServerSample]):
    detector: ServerDetector

    def __init__(
        self,
        server: Server,
        client: Client | None,
        config: ServerDetectorConfig,
        context: CaseContext,
    ) -> None:
        self._server, self._context = server, context
        self._client = client if isinstance(client, WorkloadClient) else None
        self._coverage: set[str] = set()
        self.directory, self.collects_evidence = context.directory, context.collects_evidence
        self.detector = ServerDetector(config)
        self.predicted_boundary: int | None = None
        """After an admission stall, the shortest prompt that is predicted to stall."""
        self.collectors = [EvidenceCollector("server state", "read_only", self._collect_state)]
        if server.tree:
            dump_directory = server.managed.core_dump_directory if server.managed else None
            self.access = ProcessAccess(
                server.tree, server.managed is not None, server.gpu, dump_directory
            )
        self.sampler = ServerSampler(server, client)

    def read_sample(self, timeout_seconds: float) -> ServerSample:
        sample = self.sampler.read_sample(timeout_seconds)
        self._coverage.update(_list_scheduler_states(sample))
        return sample

    def send_check_request(self) -> None:
        """Passive only. Requests one token, unless an earlier check request is still open."""
        endpoint = self._server.endpoint
        # An engine with known metrics accepts token ids, so the format needs no negotiation.
        if endpoint.adapter.metric_prefix and endpoint.api != "chat":
            endpoint.request_format = endpoint.get_format()
        self.sampler.start_client(CheckClient(endpoint, Workload.create_cold(1)))

    def report_activity(self, sample: ServerSample) -> None:
        self._context.report_activity(_describe_activity(sample))

    def build_result(self, diagnosis: Diagnosis, sample: ServerSample) -> CaseResult:
        result = super().build_result(diagnosis, sample)
        window, state = self.detector.window, self.detector.state
        if self.detector.config.is_passive and window and window.first is state.first_sample:
            result.detect_seconds = None  # The last progress preceded the session.
        result.longest_silence = state.longest_step_seconds
        result.excused_seconds = sample.seconds - sample.runnable
        result.coverage = frozenset(self._coverage)
        result.shared_gpu = bool(sample.gpu and sample.gpu.is_shared)
        if gpu := self._server.gpu:
            result.device = ", ".join(dict.fromkeys(gpu.device_names)) or None
        if client := self._client:
            outcome = sample.workload_result
            is_answered = outcome is not None and outcome.kind == "finished"
            result.phase_seconds = {
                "step": client.request_seconds if is_answered else sample.seconds
            }
            result.reused_tokens = outcome.reused_tokens if outcome else None
            client.annotate_result(result)
        if diagnosis.cause == "admission_stall":
            self._add_admission_arithmetic(result, sample)
        return result

    def _add_admission_arithmetic(self, result: CaseResult, sample: ServerSample) -> None:
        from stallscope.harness.check import predict_admission

        stall = findings.find_scheduler_stall(sample.probe) if sample.probe else None
        refusal = stall.scheduler.refusal if stall else None
        prompt_tokens = sample.workload.prompt_tokens if sample.workload else None
        prediction = predict_admission(
            self._server.describe().build_check_settings(),
            refusal.prompt_tokens if refusal else prompt_tokens,
        )
        measured_boundary = findings.estimate_admission_boundary(refusal) if refusal else None
        self.predicted_boundary = measured_boundary or prediction.first_failing_tokens
        result.why = [*result.why, *prediction.lines]
        if measured_boundary and measured_boundary != prediction.first_failing_tokens:
            result.why += [
                f"By the scheduler's own block counts, {measured_boundary:,} tokens is the "
                "shortest prompt that it refuses in this state."
            ]

    def _collect_state(self, context: CollectionContext) -> None:
        sample = context.window.last
        evidence.collect_server_state(self._server, context)
        if self._client and not isinstance(self._client, CheckClient):
            spans = self._client.get_request_spans(is_stalled=sample.workload_result is None)
        else:
            spans = evidence.read_request_spans(self._server, sample)
        context.evidence.requests = spans


def build_detector_config(server: Server, context: CaseContext) -> ServerDetectorConfig:
    """Returns the settings that follow from the server, with no budget or prediction."""
    adapter = server.adapter
    return ServerDetectorConfig(
        rules_version=RULES_VERSION,
        timeouts=context.timeouts,
        signal=adapter.signal,
        is_limit_known=bool(adapter.limit),
        suspicion_seconds=adapter.suspicion_seconds,
        # Only a build that streams its prefill's progress is known to answer during a batch.
        has_nonblocking_health=adapter.has_nonblocking_health and adapter.signal == "stream",
        has_stale_gauges=adapter.has_stale_gauges,
        uses_gpu=server.gpu is not None,
    )


@contextmanager
def start_session(
    server: Server, client: Client | None, config: ServerDetectorConfig, context: CaseContext
) -> Iterator[ServerSession]:
    session = ServerSession(server, client, config, context)
    with session.sampler:
        yield session


@contextmanager
def start_passive_session(server: Server, context: CaseContext) -> Iterator[ServerSession]:
    """Sends no prompt, unless `send_check_request` is called."""
    config = build_detector_config(server, context)
    config.is_passive = True
    with start_session(server, None, config, context) as session:
        yield session


def _list_scheduler_states(sample: ServerSample) -> Iterator[str]:
    if load := sample.load:
        running, waiting = load.running_count.bit_length(), load.waiting_count.bit_length()
        yield f"running<{2**running} waiting<{2**waiting}"
        yield f"kv={int(10 * (load.kv_usage or 0))}0% waiting={bool(waiting)}"
    for scheduler in sample.probe.schedulers if sample.probe else ():
        yield from (f"request {request.state}" for request in scheduler.requests)
        yield from ["refused"] * bool(scheduler.refusal)


def _describe_activity(sample: ServerSample) -> str:
    workload, load, parts = sample.workload, sample.load, []
    if workload and workload.prompt_tokens:
        parts.append(f"request {workload.number:,} of {workload.prompt_tokens:,} tokens")
    if workload and workload.prompt_tokens and workload.begun:
        parts.append(f"{workload.prefilled + workload.generated:,} done")
    elif load:
        parts.append(f"{load.running_count} running and {load.waiting_count} waiting")
    return ", ".join(parts) or "waiting for the server"
