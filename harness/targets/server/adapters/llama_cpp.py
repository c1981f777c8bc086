"""llama.cpp. It reports each batch in the stream, and may answer /metrics only between batches."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from pydantic import JsonValue

from stallscope.harness.targets.server.adapters.base import (
    METRICS_PATH,
    PROPERTY_TIMEOUT_SECONDS,
    EngineSizes,
    ServerAdapter,
    parse_count,
)
from stallscope.harness.targets.server.adapters.prometheus import MetricSet
from stallscope.harness.targets.server.connection import Connection
from stallscope.harness.targets.server.samples import ServerMetrics

_RUNNING = "llamacpp:requests_processing"
_WAITING = "llamacpp:requests_deferred"
_BATCHES = "llamacpp:n_decode_total"
_SLOTS_PATH = "/slots"


class LlamaCppAdapter(ServerAdapter):
    name = "llama.cpp"
    owners = ("llamacpp",)
    metric_prefix = "llamacpp:"
    health_path = "/health"
    has_nonblocking_health = True
    suspicion_seconds = 15
    """Its kernels are compiled ahead of time."""
    progress_metrics = (_BATCHES,)
    flag_variations = (
        "--flash-attn off",
        "--no-cont-batching",
        "--parallel 1",
        "--ubatch-size 128",
    )

    def read_properties(self, connection: Connection) -> None:
        # In router mode each model has a status, and a query would load it by default.
        is_routed = "status" in self.card
        query = f"?{urlencode({'model': self.model, 'autoload': 'false'})}" * is_routed
        properties = connection.get_object(f"/props{query}", PROPERTY_TIMEOUT_SECONDS)
        self.version = properties.get("build_info")
        if isinstance(slot := properties.get("default_generation_settings"), dict):
            self.limit = parse_count(slot.get("n_ctx")) or self.limit
        settings = {"n_ctx": self.limit, "total_slots": parse_count(properties.get("total_slots"))}
        self.settings = {name: value for name, value in settings.items() if value}
        self.signal = "stream"
        # Neither endpoint is requested here, since it would wait for another client's batch.
        if properties.get("endpoint_metrics"):
            self.metrics_path = METRICS_PATH + query
        elif properties.get("endpoint_slots"):
            self.metrics_path = _SLOTS_PATH + query

    def build_request_options(self, reuses_prefix: bool) -> dict[str, Any]:
        return {"ignore_eos": True, "return_progress": True, "cache_prompt": reuses_prefix}

    def get_retry_options(self, error_message: str) -> dict[str, Any]:
        """It fails a request whose output is not valid UTF-8, as a random prompt's often is not.

        The grammar is not sent by default, since with one, NaN logits abort the server.
        """
        is_encoding_error = error_message.startswith("Failed to parse input at pos")
        return {"grammar": "root ::= [ -~]*"} if is_encoding_error else {}

    @classmethod
    def get_sizes(cls, settings: Mapping[str, JsonValue]) -> EngineSizes:
        # By default the slots share one cache of n_ctx tokens, and /props does not say if they do.
        return EngineSizes(
            max_running_requests=parse_count(settings.get("total_slots")),
            max_running_tokens=parse_count(settings.get("n_ctx")),
        )

    def parse_metrics(self, text: str) -> ServerMetrics:
        if (self.metrics_path or "").startswith(_SLOTS_PATH):
            busy_count = sum(bool(slot["is_processing"]) for slot in json.loads(text))
            return ServerMetrics(running_count=busy_count, waiting_count=0)
        series = MetricSet(text, _RUNNING, _WAITING, _BATCHES)
        return ServerMetrics(
            running_count=int(series.require_total(_RUNNING)),
            waiting_count=int(series.require_total(_WAITING)),
            finished_work=series.require_total(_BATCHES),
        )
