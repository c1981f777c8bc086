"""Ollama. It shows no prefill progress, and silently truncates a prompt to `num_ctx`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from stallscope.harness.targets.server.adapters.base import (
    PARSE_ERRORS,
    PROPERTY_TIMEOUT_SECONDS,
    ServerAdapter,
    parse_count,
)
from stallscope.harness.targets.server.connection import Connection

_VERSION_PATH = "/api/version"


class OllamaAdapter(ServerAdapter):
    name = "Ollama"
    health_path = _VERSION_PATH

    @classmethod
    def is_match(cls, connection: Connection, card: Mapping[str, Any]) -> bool:
        """`owned_by` is the model's namespace, but the id always has a tag."""
        has_tag = ":" in str(card["id"])
        return has_tag and "version" in connection.get_object(
            _VERSION_PATH, PROPERTY_TIMEOUT_SECONDS
        )

    def read_properties(self, connection: Connection) -> None:
        self.version = connection.get_object(_VERSION_PATH, PROPERTY_TIMEOUT_SECONDS).get("version")
        # A model is listed once a request has loaded it.
        with suppress(*PARSE_ERRORS):
            for model in connection.get_object("/api/ps", PROPERTY_TIMEOUT_SECONDS)["models"]:
                if model["name"] == self.model:
                    self.limit = self.settings["num_ctx"] = parse_count(model["context_length"])
