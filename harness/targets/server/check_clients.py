"""Requests that test whether a server responds, and that belong to no case."""

from contextlib import suppress

import httpx

from stallscope.harness.targets.server.adapters.base import MODELS_PATH, PARSE_ERRORS
from stallscope.harness.targets.server.connection import Connection, describe_failure
from stallscope.harness.targets.server.sampler import Client, ServerSampler
from stallscope.harness.targets.server.samples import ServerSample
from stallscope.harness.targets.server.server import Server
from stallscope.harness.targets.server.workloads.client import WorkloadClient
from stallscope.harness.targets.server.workloads.records import RequestProgress, WorkloadResult
from stallscope.harness.targets.server.workloads.workload import Workload

CHECK_TOKENS = 16
_SCRAPE_TIMEOUT_SECONDS = 2.0


class CheckClient(WorkloadClient):
    """Reports no prompt length, since a stall that it meets was caused by another request."""

    def get_progress(self) -> RequestProgress:
        return super().get_progress().model_copy(update={"prompt_tokens": 0})


class ModelListClient:
    """Waits for any response from /v1/models."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def send(self) -> WorkloadResult:
        try:
            await self._connection.fetch(MODELS_PATH, None)
        except httpx.HTTPError as error:
            return WorkloadResult(kind="broken", message=describe_failure(error))
        return WorkloadResult(kind="finished")

    def get_progress(self) -> RequestProgress:
        return RequestProgress(number=1, started_count=1, active_count=1)


def create_check_client(server: Server) -> CheckClient:
    output_tokens = 1 if server.api == "embeddings" else 2
    workload = Workload.create_cold(CHECK_TOKENS, output_tokens)
    return CheckClient(server.endpoint, workload)


def send_check(server: Server, client: Client, timeout_seconds: float) -> ServerSample:
    """Returns the last sample, which has a `workload_result` unless the request timed out."""
    with ServerSampler(server, client) as sampler:
        while not (sample := sampler.read_sample()).workload_result:
            if sample.runnable > timeout_seconds or sample.seconds > 2 * timeout_seconds:
                break
    return sample


def is_responsive(server: Server, timeout_seconds: float) -> bool:
    process = server.tree.read_sample() if server.tree else None
    if process and not server.ignored_pids.issuperset(process.stopped):
        return False
    result = send_check(server, create_check_client(server), timeout_seconds).workload_result
    # A server that limits our rate is not stalled, and the next case reports its response.
    return result is not None and (result.kind == "finished" or result.status == 429)


def read_load(server: Server) -> ServerSample:
    """Returns a sample that has only the probe's reading, or else one scrape."""
    sample = ServerSample(seconds=0, runnable=0)
    sample.probe = server.probe.read_sample() if server.probe else None
    if not sample.load and server.adapter.metrics_path:
        scrape = server.connection.start(server.adapter.fetch_metrics(server.connection))
        with suppress(*PARSE_ERRORS, TimeoutError):
            sample.metrics = scrape.result(_SCRAPE_TIMEOUT_SECONDS)
        scrape.cancel()
    return sample
