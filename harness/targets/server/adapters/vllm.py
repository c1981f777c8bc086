"""vLLM. During a prefill its token counters are constant, and only KV usage changes."""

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
from stallscope.harness.targets.server.adapters.prometheus import START_TIME, MetricSet
from stallscope.harness.targets.server.connection import Connection
from stallscope.harness.targets.server.samples import EngineState, ServerMetrics

_RUNNING = "vllm:num_requests_running"
_WAITING = "vllm:num_requests_waiting"
_WAITING_BY_REASON = "vllm:num_requests_waiting_by_reason"
_KV_USAGE = "vllm:kv_cache_usage_perc"
_GENERATED = "vllm:generation_tokens_total"
_PROMPT_TOKENS = "vllm:prompt_tokens_total"
_PREEMPTIONS = "vllm:num_preemptions_total"
_SLEEP_STATE = "vllm:engine_sleep_state"
_CACHE_CONFIG = "vllm:cache_config_info"
# Before 0.27, a waiting prompt is counted here at each attempt to admit it.
_CACHE_QUERIES = "vllm:prefix_cache_queries_total"
_SAMPLED_NAMES = (
    *(_RUNNING, _WAITING, _WAITING_BY_REASON, _KV_USAGE, _GENERATED, _PROMPT_TOKENS),
    *(_PREEMPTIONS, _SLEEP_STATE, _CACHE_QUERIES, START_TIME),
)
_CACHE_SETTINGS = ("block_size", "num_gpu_blocks", "cache_dtype", "enable_prefix_caching")
_PAUSE_PATH = "/is_paused"
_READINESS_PATH = "/health_generate"


class VllmAdapter(ServerAdapter):
    name = "vLLM"
    owners = ("vllm",)
    metric_prefix = "vllm:"
    health_path = "/health"
    progress_metrics = (_KV_USAGE, _GENERATED)
    cache_salt_field = "cache_salt"
    kv_usage_metric = _KV_USAGE
    flag_variations = (
        "--enforce-eager",
        "--no-enable-prefix-caching",
        "--no-async-scheduling",
        "--max-num-batched-tokens 1024",
    )

    def read_properties(self, connection: Connection) -> None:
        self._engine_paths = [_PAUSE_PATH, _READINESS_PATH]
        self.version = connection.get_object("/version", PROPERTY_TIMEOUT_SECONDS).get("version")
        try:
            text = connection.get(METRICS_PATH, PROPERTY_TIMEOUT_SECONDS).raise_for_status().text
            self.parse_metrics(text)
            for sample in MetricSet(text, _CACHE_CONFIG).select_samples(_CACHE_CONFIG)[:1]:
                names = filter(sample.labels.get, _CACHE_SETTINGS)
                self.settings = {name: _parse_label(sample.labels[name]) for name in names}
        except httpx.ReadTimeout:
            pass
        except PARSE_ERRORS:
            return
        self.metrics_path, self.signal = METRICS_PATH, "gauge"

    def build_request_options(self, reuses_prefix: bool) -> dict[str, Any]:
        return {"ignore_eos": True, "return_tokens_as_token_ids": True}

    @classmethod
    def get_sizes(cls, settings: Mapping[str, JsonValue]) -> EngineSizes:
        names = ("block_size", "num_gpu_blocks", "max_num_batched_tokens", "max_num_seqs")
        return EngineSizes(*(parse_count(settings.get(name)) for name in names))

    def parse_metrics(self, text: str) -> ServerMetrics:
        series = MetricSet(text, *_SAMPLED_NAMES)
        deferred_count = int(series.get_total(_WAITING_BY_REASON, reason="deferred") or 0)
        awake_flags = series.select_samples(_SLEEP_STATE, sleep_state="awake")
        return ServerMetrics(
            running_count=int(series.require_total(_RUNNING)),
            waiting_count=max(int(series.require_total(_WAITING)) - deferred_count, 0),
            deferred_count=deferred_count,
            finished_work=sum(series.get_total(name) or 0 for name in (_GENERATED, _PROMPT_TOKENS)),
            kv_usage=series.require_total(_KV_USAGE) / len(series.select_samples(_KV_USAGE)),
            admission_attempts=series.get_total(_CACHE_QUERIES),
            preemption_count=series.get_total(_PREEMPTIONS),
            is_suspended=any(not flag.value for flag in awake_flags),
            start_time=series.get_total(START_TIME),
        )

    async def fetch_engine_state(
        self, connection: Connection, metrics: ServerMetrics
    ) -> EngineState | None:
        for path in list(self._engine_paths):
            # On an idle engine this endpoint runs a forward pass.
            if path == _READINESS_PATH and not metrics.request_count:
                continue
            response = await connection.fetch(path, None)
            if response.is_client_error:
                self._engine_paths.remove(path)
                continue
            with suppress(*PARSE_ERRORS, AttributeError):
                body = response.json()
                if body.get("is_paused") or body.get("reason") == "sleeping":
                    return "suspended"
            return "iterating" if response.is_success else None
        return None


def _parse_label(text: str) -> JsonValue:
    """A label holds the `str` of a Python value."""
    if text.isdecimal() or text in ("True", "False"):
        value: JsonValue = json.loads(text.lower())
        return value
    return text
