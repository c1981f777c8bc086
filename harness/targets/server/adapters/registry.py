"""The known servers, and the selection of one's adapter."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import httpx

from stallscope.harness.targets.server.adapters.base import (
    METRICS_PATH,
    PROPERTY_TIMEOUT_SECONDS,
    ServerAdapter,
)
from stallscope.harness.targets.server.adapters.llama_cpp import LlamaCppAdapter
from stallscope.harness.targets.server.adapters.ollama import OllamaAdapter
from stallscope.harness.targets.server.adapters.sglang import SglangAdapter
from stallscope.harness.targets.server.adapters.tensorrt_llm import TensorRtLlmAdapter
from stallscope.harness.targets.server.adapters.vllm import VllmAdapter
from stallscope.harness.targets.server.connection import Connection

ADAPTERS: tuple[type[ServerAdapter], ...] = (
    VllmAdapter,
    SglangAdapter,
    LlamaCppAdapter,
    TensorRtLlmAdapter,
    OllamaAdapter,
)


def select_adapter(connection: Connection, card: Mapping[str, Any]) -> ServerAdapter:
    """Selects by `card`, the model's entry in /v1/models, or else by the names of the metrics."""
    for adapter_type in ADAPTERS:
        if adapter_type.is_match(connection, card):
            return adapter_type(connection, card)
    with suppress(httpx.HTTPError):
        exposition = "\n" + connection.get(METRICS_PATH, PROPERTY_TIMEOUT_SECONDS).text
        for adapter_type in ADAPTERS:
            if adapter_type.metric_prefix and f"\n{adapter_type.metric_prefix}" in exposition:
                adapter = adapter_type(connection, card)
                # A gateway's health status says nothing certain about the engine behind it.
                adapter.health_path = None
                adapter.metrics_path = adapter.metrics_path or METRICS_PATH
                return adapter
    return ServerAdapter(connection, card)
