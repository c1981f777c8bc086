"""Polls a server's HTTP endpoints in the background, so that no response can block a sample."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from stallscope.harness.targets.server.adapters.base import MODELS_PATH, PARSE_ERRORS, ServerAdapter
from stallscope.harness.targets.server.connection import Connection
from stallscope.harness.targets.server.replicas import ReplicaTracker

OVERDUE_SECONDS = 1.0
_SCRAPE_INTERVAL_SECONDS = 0.2
_HEALTH_INTERVAL_SECONDS = 0.5
_RELAXED_INTERVAL_FACTOR = 3
_REDUNDANT_INTERVAL_FACTOR = 10
"""For an endpoint that adds nothing to another source."""
_HEALTH_TIMEOUT_SECONDS = 2.0
_ENGINE_TIMEOUT_SECONDS = 2.0


class EndpointPoller:
    """Its coroutines run on the connection's thread. The other methods may be called from any."""

    def __init__(self, connection: Connection, adapter: ServerAdapter, is_passive: bool) -> None:
        self._connection, self._adapter, self._is_passive = connection, adapter, is_passive
        self._fields: dict[str, Any] = {}
        self._request_times: dict[str, float | None] = {"metrics": None, "health": None}
        self._has_scrape_failed = False
        self.is_stalled = False
        """Set by the sampler. It enables the engine query, and without a probe the full rate."""
        self.has_probe = False
        """Set by the sampler, when the probe gives the scheduler's load."""
        polls = (self._poll_metrics, self._poll_health, self._poll_engine)
        self._futures = [connection.start(poll()) for poll in polls]

    def get_fields(self) -> dict[str, Any]:
        """Returns the latest readings, as fields of `ServerSample`."""
        deadline = time.monotonic() - OVERDUE_SECONDS
        is_overdue = any(start and start < deadline for start in self._request_times.values())
        return self._fields | {"is_poll_overdue": is_overdue}

    def close(self) -> None:
        for future in self._futures:
            future.cancel()

    async def _poll_metrics(self) -> None:
        replicas = ReplicaTracker()
        while self._adapter.metrics_path:
            has_failed = True
            with suppress(*PARSE_ERRORS, AttributeError), self._time_request("metrics"):
                metrics = await self._adapter.fetch_metrics(self._connection)
                self._publish("scrape_count", metrics=replicas.add_scrape(metrics))
                has_failed = False
            self._has_scrape_failed = has_failed
            await self._sleep(_SCRAPE_INTERVAL_SECONDS, self.has_probe)

    async def _poll_health(self) -> None:
        while True:
            with self._time_request("health"):
                await self._check_health()
            await self._sleep(_HEALTH_INTERVAL_SECONDS, bool(self._adapter.metrics_path))

    async def _check_health(self) -> None:
        """A health endpoint that waits for the batch does not make the server unresponsive."""
        health_path = self._adapter.health_path
        for path in filter(None, (health_path, MODELS_PATH)):
            try:
                response = await self._connection.fetch(path, _HEALTH_TIMEOUT_SECONDS)
            except httpx.HTTPError as error:
                self._publish(is_refusing_connections=isinstance(error, httpx.ConnectError))
                continue
            status = response.status_code if path == health_path else None
            self._publish(
                "health_response_count", health_status=status, is_refusing_connections=False
            )
            return

    async def _poll_engine(self) -> None:
        while self._adapter.metrics_path:
            state, metrics = None, self._fields.get("metrics")
            if self.is_stalled and metrics and metrics.replica_count == 1:
                try:
                    async with asyncio.timeout(_ENGINE_TIMEOUT_SECONDS):
                        state = await self._adapter.fetch_engine_state(self._connection, metrics)
                except TimeoutError:
                    state = "blocked"
                except httpx.HTTPError:
                    pass
            counter = "engine_response_count" if state == "iterating" else None
            self._publish(counter, engine_state=state)
            await self._sleep(_SCRAPE_INTERVAL_SECONDS, self.has_probe)

    def _publish(self, counter: str | None = None, **fields: object) -> None:
        """Increments `counter` and sets `fields` in one assignment."""
        if counter:
            fields[counter] = self._fields.get(counter, 0) + 1
        self._fields = self._fields | fields

    @contextmanager
    def _time_request(self, name: str) -> Iterator[None]:
        self._request_times[name] = time.monotonic()
        try:
            yield
        finally:
            self._request_times[name] = None

    async def _sleep(self, interval_seconds: float, is_redundant: bool) -> None:
        """Passively it sleeps several intervals, unless the endpoint becomes the only evidence."""
        factor = _REDUNDANT_INTERVAL_FACTOR if is_redundant else _RELAXED_INTERVAL_FACTOR
        for _ in range(factor if self._is_passive else 1):
            await asyncio.sleep(interval_seconds)
            is_needed = self.is_stalled and not self.has_probe
            if is_needed or (is_redundant and self._has_scrape_failed):
                return
