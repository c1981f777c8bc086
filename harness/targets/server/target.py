"""A server as a target: it is warmed up, sent each case, and checked after a failure."""

import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from threading import Event

from stallscope.harness.errors import TargetError, raise_if_cancelled
from stallscope.harness.targets.base import (
    CaseContext,
    Target,
    TargetCapabilities,
    TargetConfig,
    TargetLimits,
    run_session,
)
from stallscope.harness.targets.server import case_fitting, check_clients, discovery, outcomes
from stallscope.harness.targets.server.adapters.base import METRICS_PATH
from stallscope.harness.targets.server.estimator import CALIBRATION_TOKENS, PrefillTimeEstimator
from stallscope.harness.targets.server.sampler import Client
from stallscope.harness.targets.server.server import Server
from stallscope.harness.targets.server.session import build_detector_config, start_session
from stallscope.harness.targets.server.workloads.client import WorkloadClient
from stallscope.harness.targets.server.workloads.reproducer import render_reproducer
from stallscope.harness.targets.server.workloads.workload import Workload
from stallscope.reports.schema.report import CaseResult
from stallscope.reports.store.case_directory import CaseDirectory
from stallscope.scenarios.cases import Case
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.schema import Settings

_FIRST_CHECK_SECONDS = 2.0
"""A server that takes longer is warmed up in the first case, where a stall gets evidence."""
_WARM_UP_SUSPICION_SECONDS = 10.0
_BUSY_DISCOVERY_SECONDS = 8.0
_QUICK_CHECK_SECONDS = 0.5
_RECOVERY_SECONDS = 10.0
_MANAGED_RECOVERY_SECONDS = 2.0
_MAX_BATCH_SECONDS = 300.0
_DRAIN_TIMEOUT_SECONDS = 10.0
_DRAIN_POLL_SECONDS = 0.05
_SCHEDULING_CAUSES = ("admission_stall", "zero_token_step", "livelock", "starvation")
"""A disconnect usually ends these."""


class ServerTarget(Target):
    def __init__(self, config: TargetConfig, cancellation: Event) -> None:
        self.capabilities = TargetCapabilities(keeps_state=True, can_restart=bool(config.serve))
        self._estimator = PrefillTimeEstimator()
        self._is_warm = False
        self._extra_flags = ""
        self._predicted_boundary: int | None = None
        self._recovery_seconds: float | None = None
        """How long to wait for a response before the next case, after a failure."""
        self._unusable_reason: str | None = None
        self._server = server = Server(config, cancellation)
        try:
            process = server.tree.read_sample() if server.tree else None
            if not server.is_identified and not (process and process.stopped):
                server.identify(_BUSY_DISCOVERY_SECONDS)
            self._try_warm_up()
            self.environment = server.read_environment()
        except BaseException:
            server.close()
            raise

    def adapt_cases(self, cases: list[Case]) -> list[Case]:
        return case_fitting.adapt_cases(cases, self._server.endpoint)

    def run_case(self, case: Case, context: CaseContext) -> CaseResult:
        endpoint = self._server.endpoint
        reason = case.skip_reason or case_fitting.find_skip_reason(case, endpoint)
        if reason := reason or self._recover(context):
            return CaseResult(verdict="skipped", summary=reason)
        if not self._is_warm and (failure := self._warm_up(case, context)):
            return failure
        if reason := case_fitting.find_skip_reason(case, self._server.endpoint):
            return CaseResult(verdict="skipped", summary=reason)
        if case.tokens > 2 * CALIBRATION_TOKENS and self._estimator.max_tokens < CALIBRATION_TOKENS:
            result = self._run_workload(Workload.create_cold(CALIBRATION_TOKENS), case, context)
            if result.verdict in ("hang", "crash"):
                result.why += [f"It already failed at a warm-up of {CALIBRATION_TOKENS:,} tokens."]
                return result
        return self._run_workload(Workload.from_case(case, context.compares_output), case, context)

    def read_limits(self, settings: Settings) -> TargetLimits:
        return self._server.describe().build_limits()

    def estimate_prefill_seconds(self, tokens: int) -> float:
        if self._estimator.max_tokens < CALIBRATION_TOKENS:
            return super().estimate_prefill_seconds(tokens)
        return self._estimator.estimate_typical_seconds(tokens)

    def read_idle_kv_usage(self) -> float | None:
        sample = check_clients.read_load(self._server)
        load = sample.load
        if not load or load.running_count or load.waiting_count:
            return None
        # A gauge that is not refreshed after the last request would look like a leak.
        is_refreshed = self._server.adapter.kv_usage_metric or (
            sample.metrics and sample.metrics.update_time
        )
        return load.kv_usage if is_refreshed or load is sample.probe else None

    def reset_state(self, context: CaseContext) -> None:
        if self._recover(context):
            return
        deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
        while (load := check_clients.read_load(self._server).load) and time.monotonic() < deadline:
            if not load.running_count + load.waiting_count or context.cancellation.is_set():
                return
            time.sleep(_DRAIN_POLL_SECONDS)

    def restart(self, context: CaseContext, extra_flags: str = "") -> None:
        self._extra_flags, self._recovery_seconds, self._is_warm = extra_flags, None, False
        self._unusable_reason = "The server could not be restarted."
        report_restart = partial(context.report_activity, "restarting the server")
        report_restart()
        raise_if_cancelled(context.cancellation)
        try:
            self._server.reconnect(context.cancellation, report_restart, extra_flags)
            self._try_warm_up()
        except (TargetError, InputError) as error:
            self._unusable_reason = f"The server could not be restarted: {error}"
            raise TargetError(str(error)) from None
        self._unusable_reason = None

    def list_flag_variations(self) -> list[str]:
        return list(self._server.adapter.flag_variations)

    def predict_boundary(self) -> int | None:
        return self._predicted_boundary

    def build_reproducer(self, case: Case, failure: CaseResult) -> str:
        return self._render_reproducer(Workload.from_case(case), failure)

    def close(self) -> None:
        self._server.close()

    def _try_warm_up(self) -> None:
        """Raises if the server refuses a short request, since it would refuse every case."""
        if not self._server.is_identified:
            return
        client = check_clients.create_check_client(self._server)
        sample = check_clients.send_check(self._server, client, _FIRST_CHECK_SECONDS)
        if not (sample.workload and (result := sample.workload_result)):
            return
        if result.kind != "finished":
            summary = outcomes.diagnose_result(result, sample.workload, True).summary
            error_type = discovery.get_error_type(result.status)
            raise error_type(
                f"a first prompt of {check_clients.CHECK_TOKENS} tokens failed: {summary}"
            )
        self._finish_warm_up(client)

    def _warm_up(self, case: Case, context: CaseContext) -> CaseResult | None:
        """Returns the result if the server stalls or fails before the case is sent."""
        server = self._server
        # A first request may compile, so its missed prediction is never a hang by itself.
        context = replace(context, timeouts=context.timeouts.model_copy(update={"is_short": False}))
        while not self._is_warm:
            check_client = (
                check_clients.create_check_client(self._server) if server.is_identified else None
            )
            result, is_answered = self._monitor(
                check_client or check_clients.ModelListClient(server.connection),
                None,
                case,
                context,
            )
            if not is_answered:
                result.why += ["The server was in this state before the case was sent."]
                return result
            if check_client:
                self._finish_warm_up(check_client)
            else:
                server.identify(_MAX_BATCH_SECONDS)
        return None

    def _finish_warm_up(self, first_client: WorkloadClient) -> None:
        server = self._server
        server.identify(_BUSY_DISCOVERY_SECONDS)
        adapter = server.adapter
        if adapter.signal == "stream" and not first_client.saw_prefill_events:
            has_counter = (adapter.metrics_path or "").startswith(METRICS_PATH)
            adapter.signal = "counter" if has_counter else "none"
        process = server.tree.read_sample() if server.tree else None
        server.ignored_pids = frozenset(process.stopped if process else ())
        # The first request may have compiled, so a second one is timed.
        client = check_clients.create_check_client(self._server)
        is_answered = check_clients.send_check(
            self._server, client, _FIRST_CHECK_SECONDS
        ).workload_result
        timed_client = client if is_answered else first_client
        self._estimator.add_measurement(check_clients.CHECK_TOKENS, timed_client.request_seconds)
        self._is_warm = True

    def _run_workload(self, workload: Workload, case: Case, context: CaseContext) -> CaseResult:
        client = WorkloadClient(self._server.endpoint, workload)
        result, _ = self._monitor(client, workload, case, context)
        # A request that was cancelled has no latency.
        if result.latency and len(workload.requests) == 1:
            seconds = (
                result.latency.first_token_seconds or client.request_seconds / workload.repeats
            )
            self._estimator.add_measurement(workload.longest_prompt, seconds)
        if result.verdict in ("hang", "mismatch") and context.collects_evidence:
            script = self._render_reproducer(workload, result)
            CaseDirectory(context.directory).save_reproducer(script)
        return result

    def _monitor(
        self, client: Client, workload: Workload | None, case: Case, context: CaseContext
    ) -> tuple[CaseResult, bool]:
        """Returns the result, and whether every request was answered.

        `workload` is None for a warm-up.
        """
        server, estimator, start_time = self._server, self._estimator, time.monotonic()
        config, limit = build_detector_config(server, context), server.adapter.limit
        config.budget_seconds = case.budget_seconds
        if workload:
            prompt_tokens = workload.longest_prompt
            config.can_exceed_context = case_fitting.can_exceed_context(workload, server.adapter)
            config.prefill_seconds = estimator.estimate_max_seconds(prompt_tokens)
            config.linear_seconds = estimator.estimate_linear_seconds(prompt_tokens)
            config.max_prefill_seconds = (
                estimator.estimate_max_seconds(limit) if limit else case.budget_seconds
            )
        else:
            config.suspicion_seconds = min(config.suspicion_seconds, _WARM_UP_SUSPICION_SECONDS)
            config.has_nonblocking_health = False
        with start_session(server, client, config, context) as session:
            result = run_session(nullcontext(session), context)
        window = session.detector.window
        outcome = window.last.workload_result if window else None
        is_answered = outcome is not None and outcome.kind == "finished"
        if result.verdict not in ("pass", "skipped"):
            self._predicted_boundary = session.predicted_boundary
        if server.managed:
            log = server.managed.log.pop_unsaved_text()
            CaseDirectory(context.directory).save_server_log(log)
        if result.verdict not in ("pass", "skipped") and not is_answered:
            self._plan_recovery(result, config.prefill_seconds)
            result.release_seconds = time.monotonic() - start_time - result.seconds
        return result, is_answered

    def _render_reproducer(self, workload: Workload, failure: CaseResult) -> str:
        server = self._server
        return render_reproducer(
            server.endpoint, workload, failure, server.adapter.suspicion_seconds
        )

    def _plan_recovery(self, result: CaseResult, prefill_seconds: float) -> None:
        """The wait is left to the next case, so that the verdict is reported at once."""
        self._recovery_seconds = _RECOVERY_SECONDS
        if result.verdict not in ("hang", "crash"):
            # Slow work that was cancelled may first have to finish its batch.
            self._recovery_seconds += min(prefill_seconds, _MAX_BATCH_SECONDS)
        elif result.cause not in _SCHEDULING_CAUSES:
            self._recovery_seconds = (
                _MANAGED_RECOVERY_SECONDS if self._server.managed else _RECOVERY_SECONDS
            )
        elif result.evidence:
            is_responsive = check_clients.is_responsive(self._server, _QUICK_CHECK_SECONDS)
            outcome = "answered" if is_responsive else "not answered at once"
            result.evidence.facts |= {"a short request after we disconnected": outcome}
            self._recovery_seconds = None if is_responsive else _RECOVERY_SECONDS

    def _recover(self, context: CaseContext) -> str | None:
        """Returns why the server cannot take another case, or None if it can."""
        timeout_seconds, self._recovery_seconds = self._recovery_seconds, None
        if (
            self._unusable_reason
            or timeout_seconds is None
            or check_clients.is_responsive(self._server, timeout_seconds)
        ):
            return self._unusable_reason
        if self._server.managed:
            with suppress(TargetError):
                self.restart(context, self._extra_flags)
        else:
            self._unusable_reason = (
                "The server did not recover from an earlier case; --serve would restart it."
            )
        return self._unusable_reason
