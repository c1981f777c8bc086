"""A passive server session that lasts until an incident has ended, or the server restarts."""

import math
from collections.abc import Callable
from datetime import UTC, datetime

from stallscope.harness.monitoring.options import MonitorOptions
from stallscope.harness.process.tree import has_ended
from stallscope.harness.targets.base import CaseContext
from stallscope.harness.targets.server import progress
from stallscope.harness.targets.server.check_clients import ModelListClient
from stallscope.harness.targets.server.detector import ServerDetector
from stallscope.harness.targets.server.detector_state import ServerStallWindow
from stallscope.harness.targets.server.samples import ServerSample
from stallscope.harness.targets.server.server import Server
from stallscope.harness.targets.server.session import ServerSession, build_detector_config
from stallscope.harness.watchdog.classifier import describe_cpu, describe_gpu
from stallscope.reports.schema.report import CaseResult, Diagnosis

CHECK_INTERVAL_SECONDS = 60
_RECOVERY_CHECK_INTERVAL_SECONDS = 5
_RECOVERY_SECONDS = 0.7
_SCAN_CPU_SHARE = 0.002
# Longer than the detector takes to diagnose a server that disappears with running requests.
_DISCONNECTED_SECONDS = 1.5
_EXITED_SECONDS = 5
_SCHEDULING_CAUSES = ("admission_stall", "zero_token_step", "livelock", "starvation")


class _DeadlineDetector(ServerDetector):
    """Gives a provisional diagnosis on request, so that an undecided `--once` has evidence."""

    must_decide = False

    def diagnose(self, window: ServerStallWindow) -> Diagnosis | None:
        diagnosis = super().diagnose(window)
        if diagnosis or not self.must_decide:
            return diagnosis
        sample = window.last
        return Diagnosis(
            verdict="inconclusive",
            provisional=True,
            summary=progress.explain_pause(sample)
            or f"No work finished in {sample.seconds:.0f} s, and there is no evidence of a hang. "
            "It may be slow or stuck.",
            why=[*describe_cpu(window), *describe_gpu(sample.gpu)],
        )


class MonitorSession(ServerSession):
    detector: _DeadlineDetector
    # At four samples a second, the last five minutes are never thinned.
    max_samples = 2400

    def __init__(
        self,
        server: Server,
        options: MonitorOptions,
        context: CaseContext,
        on_sample: Callable[["MonitorSession", ServerSample], None],
    ) -> None:
        """`on_sample` is called after each sample that gave no diagnosis."""
        config = build_detector_config(server, context)
        config.is_passive = True
        if server.tree:
            server.tree.scan_cpu_share = _SCAN_CPU_SHARE
        super().__init__(server, None, config, context)
        self.detector = _DeadlineDetector(config)
        self.incident: CaseResult | None = None
        """The latest result, which may be a suspicion."""
        self._options, self._on_sample = options, on_sample
        self._last_activity_seconds = self._last_check_seconds = -math.inf
        self._last_unhealthy_seconds = self._last_alive_seconds = 0.0
        self._has_worked = False

    @property
    def is_healthy(self) -> bool:
        """Whether the samples since the last stall show that the server can serve requests."""
        status = self.detector.status
        if status in ("stalled", "unreachable") or not self._server.is_identified:
            return False
        if self._has_worked or (status == "idle" and self._is_idle_conclusive()):
            return True
        # Without check requests, nothing more can be learned.
        is_unverifiable = not self._options.sends_check_requests
        return is_unverifiable and (
            status == "idle" or (status == "unknown" and bool(self.incident))
        )

    @property
    def has_recovered(self) -> bool:
        healthy_seconds = self._get_seconds() - self._last_unhealthy_seconds
        return self.incident is not None and healthy_seconds >= _RECOVERY_SECONDS

    @property
    def has_lost_server(self) -> bool:
        is_refusing = self.detector.state.refusing.seconds >= _DISCONNECTED_SECONDS
        return is_refusing or self._get_seconds() - self._last_alive_seconds >= _EXITED_SECONDS

    def report_activity(self, sample: ServerSample) -> None:
        has_worked, self.sampler.has_seen_work = self.sampler.has_seen_work, False
        self._has_worked = (self._has_worked or has_worked) and self.detector.status != "stalled"
        if has_worked:
            self._last_activity_seconds = sample.seconds
        if not self.is_healthy:
            self._last_unhealthy_seconds = sample.seconds
        is_liveness_due = sample.seconds - self._last_alive_seconds >= 1
        if is_liveness_due and not ((tree := self._server.tree) and has_ended(tree.root)):
            self._last_alive_seconds = sample.seconds
        if self._is_check_due(sample):
            self._last_activity_seconds = self._last_check_seconds = sample.seconds
            self.send_check_request()
        self._on_sample(self, sample)
        if not self._server.is_identified:
            # An open request makes a server that answers nothing count as having pending work.
            self.sampler.start_client(ModelListClient(self._server.connection))

    def build_result(self, diagnosis: Diagnosis, sample: ServerSample) -> CaseResult:
        self.incident = result = super().build_result(diagnosis, sample)
        self._has_worked = self.sampler.has_seen_work = False
        self._last_unhealthy_seconds, self._last_activity_seconds = sample.seconds, -math.inf
        result.why = [*result.why, f"It was diagnosed at {datetime.now(UTC):%F %T} UTC."]
        return result

    def confirm_termination(self, result: CaseResult) -> bool:
        """A core dump ends the engine, so a timeout alone does not justify one."""
        return result.verdict == "hang" and not result.by_timeout

    def _get_seconds(self) -> float:
        return self.detector.window.last.seconds if self.detector.window else 0

    def _is_idle_conclusive(self) -> bool:
        """An engine that publishes its gauges only after a step can be stuck with all at zero."""
        assert self.detector.window
        probe, config = self.detector.window.last.probe, self.detector.config
        if probe and probe.schedulers:
            return True
        if self.incident and self.incident.cause in _SCHEDULING_CAUSES:
            return not config.has_stale_gauges
        return config.signal in ("stream", "counter") and not config.has_stale_gauges

    def _has_hidden_request(self, sample: ServerSample) -> bool:
        """SGLang's gauges count neither a refused request nor one whose grammar is compiling.

        Only a refused request also blocks the requests behind it.
        """
        state = self.detector.state
        is_silent = state.iteration_count and state.scheduler_silent.seconds
        return bool(is_silent and not self.incident and sample.load is sample.metrics)

    def _is_check_due(self, sample: ServerSample) -> bool:
        server, status = self._server, self.detector.status
        if not (self._options.sends_check_requests and server.is_identified):
            return False
        if self._has_hidden_request(sample):
            return sample.seconds - self._last_check_seconds >= CHECK_INTERVAL_SECONDS
        if status == "unknown":
            # The first scrape may still be under way.
            is_undecided = not server.adapter.metrics_path or sample.seconds > 2
        else:
            is_undecided = status == "idle" and not self._is_idle_conclusive()
        interval = _RECOVERY_CHECK_INTERVAL_SECONDS if self.incident else CHECK_INTERVAL_SECONDS
        # A running monitor sends its first request only after a whole interval without work.
        is_urgent = self._options.once or self.incident or status == "unknown"
        start_seconds = max(self._last_activity_seconds, -math.inf if is_urgent else 0)
        return is_undecided and sample.seconds - start_seconds >= interval
