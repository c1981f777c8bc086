"""Encodes a request for the completions, chat or embeddings API."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

KEY_VARIABLE = "STALLSCOPE_API_KEY"
MODEL_VARIABLE = "STALLSCOPE_SERVED_MODEL"
URL_SUFFIX = re.compile(r"(/v1(/models|(/chat)?/completions|/embeddings)?)?/*$")
API_PATHS = {
    "completions": "/v1/completions",
    "chat": "/v1/chat/completions",
    "embeddings": "/v1/embeddings",
}
_TOP_LOGPROB_COUNT = 5
_DIGIT_TABLES = [bytes((b"%03d" % value)[digit] for value in range(256)) for digit in range(3)]


@dataclass(frozen=True)
class RequestFormat:
    api: str
    text_units: Sequence[str] = ()
    """A text prompt is made of these strings. Empty where the server accepts token ids."""
    tokens_per_unit: float = 1
    overhead_tokens: int = 0
    """What the server adds to a text prompt, such as the chat template."""
    has_logprobs: bool = False
    cold_options: dict[str, Any] = field(default_factory=dict)
    cached_options: dict[str, Any] = field(default_factory=dict)
    """The server's own fields for a request that may reuse a prefix."""
    cache_salt_field: str | None = None

    def count_units(self, prompt_tokens: int) -> int:
        return max(round((prompt_tokens - self.overhead_tokens) / self.tokens_per_unit), 1)

    def encode_body(
        self,
        model: str,
        prompt: bytes,
        output_tokens: int,
        reuses_cache: bool,
        cache_salt: str = "",
    ) -> bytes:
        body: dict[str, Any] = {"model": model}
        if self.api != "embeddings":
            body.update(max_tokens=output_tokens, temperature=0, stream=True)
            body["stream_options"] = {"include_usage": True}
            body.update(self.cached_options if reuses_cache else self.cold_options)
        if self.has_logprobs and self.api == "chat":
            body.update(logprobs=True, top_logprobs=_TOP_LOGPROB_COUNT)
        elif self.has_logprobs:
            body["logprobs"] = _TOP_LOGPROB_COUNT
        if cache_salt and self.cache_salt_field:
            body[self.cache_salt_field] = cache_salt
        template = {
            "completions": b', "prompt": %s}',
            "chat": b', "messages": [{"role": "user", "content": %s}]}',
            "embeddings": b', "input": %s}',
        }[self.api]
        return json.dumps(body).encode()[:-1] + template % self._encode_prompt(prompt)

    def _encode_prompt(self, prompt: bytes) -> bytes:
        if units := self.text_units:
            indices = range(self.count_units(len(prompt)))
            ids = (
                prompt[min(int(index * self.tokens_per_unit), len(prompt) - 1)] for index in indices
            )
            return json.dumps("".join(units[token % len(units)] for token in ids)).encode()
        # Every id has three digits. json.dumps would delay other requests by 20 ms at 256K tokens.
        encoded = bytearray(b"," * (4 * len(prompt)))
        for digit, table in enumerate(_DIGIT_TABLES):
            encoded[digit::4] = prompt.translate(table)
        return b"[%s]" % encoded[:-1]
