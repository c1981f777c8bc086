"""What any OpenAI-compatible server offers. Each known server extends it in a file of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import httpx
from pydantic import JsonValue

from stallscope.harness.targets.server.connection import Connection
from stallscope.harness.targets.server.samples import EngineState, ProgressSignal, ServerMetrics

PARSE_ERRORS = (httpx.HTTPError, ValueError, LookupError, TypeError, OverflowError, RecursionError)
METRICS_PATH = "/metrics"
MODELS_PATH = "/v1/models"
PROPERTY_TIMEOUT_SECONDS = 1.0
"""For an optional endpoint, which a stalled or busy server may leave unanswered."""
_LIMIT_KEYS = ("max_model_len", "context_length", "context_window", "max_context_length")


@dataclass(frozen=True)
class EngineSizes:
    """None where the server does not state a value."""

    block_tokens: int | None = None
    block_count: int | None = None
    chunk_tokens: int | None = None
    max_running_requests: int | None = None
    max_running_tokens: int | None = None


class ServerAdapter:
    name: ClassVar[str] = "generic"
    owners: ClassVar[tuple[str, ...]] = ()
    """Prefixes of `owned_by` in /v1/models."""
    metric_prefix: ClassVar[str | None] = None
    """Identifies the engine behind a gateway that replaces `owned_by`."""
    health_path: str | None = None
    """An endpoint whose status 500 or 503 means that the engine has failed."""
    has_nonblocking_health: ClassVar[bool] = False
    """Whether HTTP requests are answered during a batch, whatever the engine does."""
    has_stale_gauges: ClassVar[bool] = False
    """Whether the metrics can omit a request that waits for admission."""
    suspicion_seconds: ClassVar[float] = 45
    """Kernels are compiled at new lengths, which can take over 30 s."""
    progress_metrics: ClassVar[tuple[str, ...]] = ()
    cache_salt_field: ClassVar[str | None] = None
    kv_usage_metric: ClassVar[str | None] = None
    """A gauge that returns to its baseline when the last request ends."""
    flag_variations: ClassVar[tuple[str, ...]] = ()
    """The defaults of `shrink --vary`."""

    def __init__(self, connection: Connection, card: Mapping[str, Any]) -> None:
        """`card` is the model's entry in /v1/models."""
        self.card = card
        self.model = str(card["id"])
        self.model_path = card["root"] if isinstance(card.get("root"), str) else None
        self.version: str | None = None
        self.limit = next(filter(None, (parse_count(card.get(key)) for key in _LIMIT_KEYS)), None)
        """Tokens of prompt and output together."""
        self.metrics_path: str | None = None
        self.signal: ProgressSignal = "none"
        self.settings: dict[str, JsonValue] = {}
        """Under the server's own names."""
        self.read_properties(connection)

    @classmethod
    def is_match(cls, connection: Connection, card: Mapping[str, Any]) -> bool:
        return str(card.get("owned_by")).startswith(cls.owners)

    def read_properties(self, connection: Connection) -> None:
        """Sets the attributes that the server's other endpoints reveal."""

    def build_request_options(self, reuses_prefix: bool) -> dict[str, Any]:
        """Returns the server's own fields for a request body."""
        return {}

    def get_retry_options(self, error_message: str) -> dict[str, Any]:
        """Returns request fields that avoid this error, if a healthy server can give it."""
        return {}

    @classmethod
    def get_sizes(cls, settings: Mapping[str, JsonValue]) -> EngineSizes:
        """`settings` has the values of the endpoints and of the probe."""
        return EngineSizes()

    def parse_metrics(self, text: str) -> ServerMetrics:
        """Parses the body of `metrics_path`. Raises one of `PARSE_ERRORS` for any other text."""
        raise NotImplementedError

    async def fetch_metrics(self, connection: Connection) -> ServerMetrics:
        """Has no timeout, since some servers answer only when a batch ends."""
        response = await connection.fetch(self.metrics_path or METRICS_PATH, None)
        return self.parse_metrics(response.raise_for_status().text)

    async def fetch_engine_state(
        self, connection: Connection, metrics: ServerMetrics
    ) -> EngineState | None:
        """Sends a query that the engine answers between steps. None if there is no such query.

        Called only during a stall. The caller applies the timeout.
        """
        return None


def parse_count(value: object) -> int | None:
    return value if type(value) is int and value >= 0 else None
