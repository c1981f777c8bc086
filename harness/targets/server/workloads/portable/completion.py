"""Accumulates the response to one request, and finds output that no correct server returns."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

MAX_COMPARED_TOKENS = 64
# A gateway may split a token over several events, so only this many per token prove an overrun.
_MAX_EVENTS_PER_TOKEN = 16


class StreamError(Exception):
    """The server sent an error inside a 200 response. `args[0]` is the error object."""


@dataclass(frozen=True)
class TokenChoice:
    token: str
    top_logprobs: dict[str, float]


@dataclass
class Completion:
    max_tokens: int
    finish_reason: str | None = None
    prefilled_tokens: int | None = None
    """From llama.cpp's progress events."""
    token_event_count: int = 0
    has_content: bool = False
    usage: dict[str, Any] = field(default_factory=dict)
    choices: list[TokenChoice] = field(default_factory=list)
    embedding: list[float] = field(default_factory=list)
    defect: str | None = None
    """`non_finite` or `overrun`."""

    def add_event(self, event: dict[str, Any]) -> None:
        """`event` is one streamed object, or the whole body of an embeddings response."""
        if error := event.get("error") or (event.get("object") == "error" and event):
            raise StreamError(error)
        self.usage = dict(event.get("usage") or self.usage)
        if "data" in event:
            self._add_embedding(event["data"][0]["embedding"])
        elif progress := event.get("prompt_progress"):
            self.prefilled_tokens = int(progress["processed"])
        elif event.get("choices"):
            self._add_choice(event["choices"][0])
        has_excess_events = self.token_event_count > _MAX_EVENTS_PER_TOKEN * (self.max_tokens + 1)
        if has_excess_events or (self.get_count("completion_tokens") or 0) > self.max_tokens:
            self.defect = self.defect or "overrun"

    def get_count(self, name: str) -> int | None:
        value = {**self.usage, **(self.usage.get("prompt_tokens_details") or {})}.get(name)
        return value if type(value) is int and value >= 0 else None

    def _add_embedding(self, values: list[float]) -> None:
        self.embedding, self.finish_reason, self.has_content = values, "stop", bool(values)
        self.token_event_count = 1
        if not all(map(_is_finite, values)):
            self.defect = "non_finite"

    def _add_choice(self, choice: dict[str, Any]) -> None:
        if (reason := choice.get("finish_reason")) in ("error", "abort"):
            raise StreamError({"message": f"its finish_reason is {reason}"})
        self.finish_reason = reason or self.finish_reason
        delta = choice.get("delta") or {}
        content = choice.get("text") or any(value for key, value in delta.items() if key != "role")
        logprobs = choice.get("logprobs") or {}
        self.has_content |= bool(content or logprobs)
        # A chat stream may open with the role alone, before the prefill has finished.
        self.token_event_count += bool(content or logprobs or "text" in choice)
        for token, logprob, alternatives in _read_logprobs(logprobs):
            if not _is_finite(logprob):
                self.defect = "non_finite"
            elif len(self.choices) < MAX_COMPARED_TOKENS:
                finite = {key: value for key, value in alternatives.items() if _is_finite(value)}
                # Under a grammar, the chosen token can be far below the listed ones.
                self.choices.append(TokenChoice(token, finite or {token: logprob}))


def _read_logprobs(logprobs: dict[str, Any]) -> list[tuple[str, Any, dict[str, Any]]]:
    """Each token with its logprob and its alternatives, from either API's layout."""

    def get_key(entry: dict[str, Any]) -> str:
        return str(entry.get("id", entry["token"]))

    if logprobs.get("content"):
        return [
            (
                get_key(entry),
                entry["logprob"],
                {get_key(other): other["logprob"] for other in entry.get("top_logprobs") or ()},
            )
            for entry in logprobs["content"]
        ]
    alternatives = logprobs.get("top_logprobs") or []
    return [
        (token, logprobs["token_logprobs"][index], (alternatives and alternatives[index]) or {})
        for index, token in enumerate(logprobs.get("tokens") or ())
    ]


def _is_finite(value: object) -> bool:
    return isinstance(value, (int, float)) and math.isfinite(value)


def measure_distances(first: Completion, second: Completion) -> list[float]:
    """How far two responses to one prompt differ, at each position that has the same context.

    For tokens it is the mean absolute difference of the top logprobs. For an embedding it is the
    Euclidean distance, relative to the length of the first.
    """
    if first.embedding and len(first.embedding) == len(second.embedding):
        return [math.dist(first.embedding, second.embedding) / (math.hypot(*first.embedding) or 1)]
    distances = []
    for index in range(min(len(first.choices), len(second.choices))):
        left, right = first.choices[index], second.choices[index]
        differences = _compare_logprobs(left, right) + _compare_logprobs(right, left)
        if differences:
            distances.append(sum(differences) / len(differences))
        if left.token != right.token or _is_ambiguous(left.token):
            break
    return distances


def _compare_logprobs(choice: TokenChoice, other: TokenChoice) -> list[float]:
    """A token that is missing from `other` has at most the lowest logprob that `other` lists."""
    lowest = min(other.top_logprobs.values())
    return [
        abs(logprob - other.top_logprobs[token])
        if token in other.top_logprobs
        else max(logprob - lowest, 0)
        for token, logprob in choice.top_logprobs.items()
        # Servers clamp minus infinity, to -9999 or lower.
        if not _is_ambiguous(token) and logprob > -50
    ]


def _is_ambiguous(token: str) -> bool:
    """Every partial UTF-8 sequence decodes to the same text."""
    return not token or "\ufffd" in token
