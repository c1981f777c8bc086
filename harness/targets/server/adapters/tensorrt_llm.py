"""TensorRT-LLM. It states no limit, and has statistics only with `enable_iter_perf_stats`."""

import json
from contextlib import suppress
from typing import Any

from stallscope.harness.targets.server.adapters.base import (
    METRICS_PATH,
    PARSE_ERRORS,
    PROPERTY_TIMEOUT_SECONDS,
    ServerAdapter,
)
from stallscope.harness.targets.server.connection import Connection
from stallscope.harness.targets.server.samples import ServerMetrics

# /metrics waits this long for a further iteration before it answers.
_STATISTICS_WAIT_SECONDS = 2


class TensorRtLlmAdapter(ServerAdapter):
    """Each read of /metrics returns the iterations since the previous read, as a JSON list."""

    name = "TensorRT-LLM"
    owners = ("tensorrt_llm",)
    health_path = "/health"

    def read_properties(self, connection: Connection) -> None:
        self._token_count = 0
        self._metrics = ServerMetrics(running_count=0, waiting_count=0, finished_work=0)
        self.version = connection.get_object("/version", PROPERTY_TIMEOUT_SECONDS).get("version")
        with suppress(*PARSE_ERRORS):
            response = connection.get(
                METRICS_PATH, PROPERTY_TIMEOUT_SECONDS + _STATISTICS_WAIT_SECONDS
            )
            if self.parse_metrics(response.raise_for_status().text).finished_work:
                self.metrics_path, self.signal = METRICS_PATH, "counter"

    def build_request_options(self, reuses_prefix: bool) -> dict[str, Any]:
        return {"ignore_eos": True}

    def parse_metrics(self, text: str) -> ServerMetrics:
        for iteration in json.loads(text):
            batch = iteration.get("inflightBatchingStats") or {}
            self._token_count += batch.get("numCtxTokens", 0) + batch.get("numGenRequests", 0)
            self._metrics = ServerMetrics(
                running_count=iteration["numActiveRequests"],
                waiting_count=iteration["numQueuedRequests"],
                finished_work=self._token_count,
                # The counts are those of the last iteration that has finished.
                has_hidden_queues=True,
            )
        return self._metrics
