"""SGLang. Its scheduler publishes /v1/loads after each batch, and continuously while it is idle."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import httpx
from pydantic import JsonValue

from stallscope.harness.targets.server.adapters.base import (
    METRICS_PATH,
    PARSE_ERRORS,
    PROPERTY_TIMEOUT_SECONDS,
    EngineSizes,
    ServerAdapter,
    parse_count,
)
from stallscope.harness.targets.server.adapters.prometheus import MetricSet
from stallscope.harness.targets.server.connection import Connection
from stallscope.harness.targets.server.samples import EngineState, ServerMetrics

_RUNNING = "sglang:num_running_reqs"
_WAITING = "sglang:num_queue_reqs"
_KV_USAGE = "sglang:token_usage"
_TOKENS = "sglang:realtime_tokens_total"
_HTTP_RESPONSES = "sglang:http_responses_total"
_LOADS_PATH = "/v1/loads"
_INFO_PATHS = ("/server_info", "/get_server_info")
_INVALID_REQUEST = {"input_ids": [0], "sampling_params": {"top_p": 2}}
_REJECTION_TIMEOUT_SECONDS = 0.5
_SETTINGS = (
    *("page_size", "max_total_num_tokens", "chunked_prefill_size", "max_running_requests"),
    *("kv_cache_dtype", "attention_backend", "schedule_policy", "disable_radix_cache"),
    *("tp_size", "pp_size", "dp_size"),
)


class SglangAdapter(ServerAdapter):
    """It has no `health_path`: /health runs a generation, and fails during a long healthy step."""

    name = "SGLang"
    owners = ("sglang",)
    metric_prefix = "sglang:"
    has_stale_gauges = True
    progress_metrics = (_TOKENS,)
    cache_salt_field = "cache_salt"
    flag_variations = (
        "--disable-cuda-graph",
        "--disable-radix-cache",
        "--disable-overlap-schedule",
        "--chunked-prefill-size 1024",
    )

    def read_properties(self, connection: Connection) -> None:
        self._info_paths = list(_INFO_PATHS)
        info = self._read_info(connection)
        self.version = info.get("version")
        self.model_path = info.get("model_path") or self.model_path
        # A prompt must be shorter than this, which also accounts for the size of the pool.
        self.limit = parse_count(info.get("max_req_input_len")) or self.limit
        self.settings = {name: info[name] for name in _SETTINGS if info.get(name) is not None}
        self._has_exposition = False
        self._rejection: asyncio.Task[None] | None = None
        self._rejection_update_time: float | None = None
        with suppress(*PARSE_ERRORS):
            self.parse_metrics(connection.get(METRICS_PATH, PROPERTY_TIMEOUT_SECONDS).text)
            self._has_exposition, self.metrics_path, self.signal = True, METRICS_PATH, "counter"
        with suppress(*PARSE_ERRORS, AttributeError):
            _parse_loads(connection.get(_LOADS_PATH, PROPERTY_TIMEOUT_SECONDS).text)
            self.metrics_path, self.signal = _LOADS_PATH, "counter"

    def build_request_options(self, reuses_prefix: bool) -> dict[str, Any]:
        return {"ignore_eos": True}

    @classmethod
    def get_sizes(cls, settings: Mapping[str, JsonValue]) -> EngineSizes:
        page_tokens, pool_tokens, chunk_tokens, max_running = (
            parse_count(settings.get(name)) for name in _SETTINGS[:4]
        )
        page_count = pool_tokens // page_tokens if pool_tokens and page_tokens else None
        return EngineSizes(page_tokens, page_count, chunk_tokens, max_running)

    def parse_metrics(self, text: str) -> ServerMetrics:
        series = MetricSet(text, _RUNNING, _WAITING, _KV_USAGE, _TOKENS, _HTTP_RESPONSES)
        pause_count, continue_count = (
            series.get_total(_HTTP_RESPONSES, endpoint=path, status_code="200") or 0
            for path in ("/pause_generation", "/continue_generation")
        )
        return ServerMetrics(
            # With priority scheduling, the totals have an empty label and the parts a number.
            running_count=int(series.get_total(_RUNNING, priority="") or 0),
            waiting_count=int(series.get_total(_WAITING, priority="") or 0),
            finished_work=series.require_total(_TOKENS),
            kv_usage=max((each.value for each in series.select_samples(_KV_USAGE)), default=None),
            is_suspended=pause_count > continue_count,
        )

    async def fetch_metrics(self, connection: Connection) -> ServerMetrics:
        if self.metrics_path != _LOADS_PATH:
            return await super().fetch_metrics(connection)
        metrics = _parse_loads((await connection.fetch(_LOADS_PATH, None)).text)
        if self._has_exposition:
            exposition = self.parse_metrics((await connection.fetch(METRICS_PATH, None)).text)
            metrics.finished_work = exposition.finished_work
            metrics.is_suspended = exposition.is_suspended
        return metrics

    async def fetch_engine_state(
        self, connection: Connection, metrics: ServerMetrics
    ) -> EngineState | None:
        """The front end requests part of the server info from the scheduler."""
        for path in list(self._info_paths):
            if (response := await connection.fetch(path, None)).is_client_error:
                self._info_paths.remove(path)
            elif response.is_success:
                return "suspended" if await self._is_paused(connection, metrics) else "iterating"
            else:
                break
        return None

    async def _is_paused(self, connection: Connection, metrics: ServerMetrics) -> bool:
        """A paused front end holds a request before it validates it, so a rejection is late.

        The request never reaches the scheduler. It is sent once for each update of the load.
        """
        if self._has_exposition or metrics.running_count:
            return False
        is_current = self._rejection_update_time == metrics.update_time
        if not self._rejection or (self._rejection.done() and not is_current):
            self._rejection = asyncio.create_task(_send_invalid_request(connection))
        self._rejection_update_time = metrics.update_time
        _, pending = await asyncio.wait([self._rejection], timeout=_REJECTION_TIMEOUT_SECONDS)
        return bool(pending)

    def _read_info(self, connection: Connection) -> dict[str, Any]:
        for path in _INFO_PATHS:
            try:
                response = connection.get(path, PROPERTY_TIMEOUT_SECONDS)
                return dict(response.raise_for_status().json())
            except httpx.ReadTimeout:
                break
            except PARSE_ERRORS:
                continue
        return {}


async def _send_invalid_request(connection: Connection) -> None:
    with suppress(httpx.HTTPError):
        await connection.post_json("/generate", _INVALID_REQUEST)


def _parse_loads(text: str) -> ServerMetrics:
    """There is one entry for each data-parallel rank."""
    loads = json.loads(text)["loads"]
    # A disaggregated server holds requests while it waits for a KV transfer.
    is_disaggregated = any(
        (load.get("disaggregation") or {}).get("mode", "null") != "null" for load in loads
    )
    queued_count = sum(load["num_waiting_reqs"] for load in loads)
    return ServerMetrics(
        running_count=sum(load["num_running_reqs"] for load in loads),
        waiting_count=0 if is_disaggregated else queued_count,
        deferred_count=queued_count if is_disaggregated else 0,
        finished_work=sum(
            load.get("total_prefill_uncached_tokens", 0) + (load.get("decode_moments") or [0])[0]
            for load in loads
        ),
        kv_usage=max(load["token_usage"] for load in loads),
        update_time=min(load.get("timestamp", 0) for load in loads) or None,
        has_hidden_queues=is_disaggregated,
    )
