"""What has been learned about one API of a server. It lasts for all of a target's cases."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from stallscope.harness.targets.server.adapters.base import ServerAdapter
from stallscope.harness.targets.server.connection import Connection
from stallscope.harness.targets.server.workloads.portable.request_format import RequestFormat
from stallscope.harness.targets.server.workloads.records import OutputComparison

TEXT_ALPHABETS = (
    # Each is one token in nearly every subword vocabulary.
    tuple(f" {word}" for word in "the of and to in is it on as at by or an be we for".split()),  # noqa: SIM905
    # Each is one token in a byte or character vocabulary.
    tuple("0123456789"),
)


@dataclass
class Endpoint:
    connection: Connection
    adapter: ServerAdapter
    api: str = "completions"
    request_format: RequestFormat | None = None
    """None until the first workload has found one that the server accepts."""
    has_exact_lengths: bool = True
    tolerance: float | None = None
    """For output comparisons. None until it has been calibrated."""
    longest_cold_prompt: int = 0
    """The longest that the server has answered with no cached prefix."""
    failed_comparison: OutputComparison | None = None
    retry_options: dict[str, Any] = field(default_factory=dict)

    def add_retry_options(self, error_message: str) -> bool:
        """Returns whether later requests have new fields that avoid this error."""
        options = self.adapter.get_retry_options(error_message)
        if options.items() <= self.retry_options.items():
            return False
        self.retry_options |= options
        self.request_format = None
        return True

    def get_format(self) -> RequestFormat:
        return self.request_format or next(self.list_formats())

    def list_formats(self) -> Iterator[RequestFormat]:
        """In order of preference: token ids before text, and logprobs before none."""
        adapter = self.adapter
        base = RequestFormat(
            self.api,
            cold_options=adapter.build_request_options(reuses_prefix=False) | self.retry_options,
            cached_options=adapter.build_request_options(reuses_prefix=True) | self.retry_options,
            cache_salt_field=adapter.cache_salt_field,
        )
        for units in [TEXT_ALPHABETS[0]] if self.api == "chat" else [(), TEXT_ALPHABETS[0]]:
            for has_logprobs in [True] * (self.api != "embeddings") + [False]:
                yield replace(base, text_units=units, has_logprobs=has_logprobs)
