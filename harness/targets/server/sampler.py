"""Samples a server, and optionally a workload on it. No response of the server can block it."""

import time
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, Protocol, Self

import httpx
import psutil

from stallscope.harness.targets.server import progress
from stallscope.harness.targets.server.adapters.base import MODELS_PATH
from stallscope.harness.targets.server.poller import EndpointPoller
from stallscope.harness.targets.server.process_inspection import is_self_contained
from stallscope.harness.targets.server.samples import ServerSample
from stallscope.harness.targets.server.server import Server
from stallscope.harness.targets.server.workloads.records import RequestProgress, WorkloadResult
from stallscope.harness.watchdog.clock import RunnableClock

INTERVAL_SECONDS = 0.1
PASSIVE_INTERVAL_SECONDS = 0.25
_STALL_SECONDS = 0.25
_PASSIVE_STALL_SECONDS = 0.7
"""Longer than the passive scrape interval."""
_INSPECTION_INTERVAL_SECONDS = 1.0
_EXIT_TIMEOUT_SECONDS = 0.5
_HEALTH_TIMEOUT_SECONDS = 5


class Client(Protocol):
    async def send(self) -> WorkloadResult: ...

    def get_progress(self) -> RequestProgress: ...


class ServerSampler:
    """Starts `client` at once, and disconnects it on `close`. Without one it is passive."""

    def __init__(self, server: Server, client: Client | None) -> None:
        self._server, self._is_passive = server, client is None
        self._interval_seconds = INTERVAL_SECONDS if client else PASSIVE_INTERVAL_SECONDS
        self._clock = RunnableClock(self._interval_seconds)
        self._poller = EndpointPoller(server.connection, server.adapter, self._is_passive)
        self._previous: ServerSample | None = None
        self._progress_seconds = 0.0
        self._initial_work: float | None = None
        self._is_self_contained, self._next_inspection_seconds = False, 0.0
        self._client: Client | None = None
        self._sending: Future[WorkloadResult] | None = None
        self.has_seen_work = False
        """Whether any request advanced or was answered since the start."""
        if client:
            self.start_client(client)

    def start_client(self, client: Client) -> None:
        """Does nothing while another client is running. If passive, its result is no diagnosis."""
        if not self._sending:
            self._client, self._sending = client, self._server.connection.start(client.send())

    def read_sample(self, timeout_seconds: float = PASSIVE_INTERVAL_SECONDS) -> ServerSample:
        """Waits for the next interval, or for the client to end."""
        server, tree = self._server, self._server.tree
        result = self._wait_for_result(min(self._interval_seconds, timeout_seconds))
        is_stalled = self._poller.is_stalled
        # The clock is read first: if we are then delayed, the readings are newer and not older.
        self._clock.advance(tree.read_threads() if tree and is_stalled else ())
        if process := tree.read_sample() if tree else None:
            process.stopped = sorted(set(process.stopped) - server.ignored_pids)
        sample = ServerSample(
            seconds=self._clock.seconds,
            runnable=self._clock.runnable,
            process=process,
            gpu=server.gpu.read_sample(tree) if server.gpu and tree else None,
            probe=server.probe.read_sample() if server.probe else None,
            workload=self._client.get_progress() if self._client else None,
            workload_result=result,
            **self._poller.get_fields(),
        )
        sample.progress = self._measure_progress(sample)
        if is_stalled:
            self._inspect_processes(sample)
        self._track_stall(sample)
        return sample

    def close(self) -> None:
        if self._sending:
            self._sending.cancel()
        self._poller.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait_for_result(self, timeout_seconds: float) -> WorkloadResult | None:
        if not self._sending:
            time.sleep(timeout_seconds)
            return None
        if not wait([self._sending], timeout_seconds).done:
            return None
        result = self._sending.result()
        self.has_seen_work |= result.kind == "finished"
        if self._is_passive:
            self._client = self._sending = None
            return None
        if result.kind in ("broken", "unreachable") or result.status == 502:
            self._check_server_exit(result)
        return result

    def _check_server_exit(self, result: WorkloadResult) -> None:
        """A broken connection is a crash only if the server ended with it."""
        server = self._server
        if server.managed:
            result.returncode = server.managed.process.wait(_EXIT_TIMEOUT_SECONDS)
        else:
            time.sleep(_EXIT_TIMEOUT_SECONDS)
        try:
            path = server.adapter.health_path or MODELS_PATH
            result.server_gone = server.connection.get(
                path, _HEALTH_TIMEOUT_SECONDS
            ).is_server_error
        except httpx.HTTPError as error:
            result.server_gone = not isinstance(error, httpx.TimeoutException)

    def _measure_progress(self, sample: ServerSample) -> float:
        """Returns the work since the first sample, from the most detailed source."""
        work: Any = None
        if sample.probe and sample.probe.schedulers:
            work = sample.probe.finished_tokens
        elif sample.metrics and self._is_passive:
            work = sample.metrics.finished_work
        if work is None:
            return sample.workload.done if sample.workload else 0
        if self._initial_work is None:
            self._initial_work = work
        return float(max(work - self._initial_work, 0))

    def _inspect_processes(self, sample: ServerSample) -> None:
        for rank in sample.probe.ranks if sample.probe else ():
            with suppress(psutil.Error):
                sample.rank_cpu_seconds[rank.pid] = sum(psutil.Process(rank.pid).cpu_times()[:4])
        is_due = sample.seconds >= max(
            self._next_inspection_seconds, self._progress_seconds + _INSPECTION_INTERVAL_SECONDS
        )
        if is_due and (tree := self._server.tree):
            self._is_self_contained = is_self_contained(tree, bool(sample.probe or sample.gpu))
            self._next_inspection_seconds = sample.seconds + _INSPECTION_INTERVAL_SECONDS
        sample.is_self_contained = self._is_self_contained

    def _track_stall(self, sample: ServerSample) -> None:
        """The costly readings are taken only while pending work does not advance."""
        before, self._previous = self._previous or sample, sample
        has_advanced = progress.has_advanced(before, sample)
        self.has_seen_work |= has_advanced
        is_pending = progress.has_pending_work(sample, self._is_passive)
        if has_advanced or not is_pending:
            self._progress_seconds, self._is_self_contained = sample.seconds, False
        min_seconds = _PASSIVE_STALL_SECONDS if self._is_passive else _STALL_SECONDS
        self._poller.has_probe = bool(sample.probe and sample.probe.schedulers)
        self._poller.is_stalled = sample.seconds - self._progress_seconds >= min_seconds
