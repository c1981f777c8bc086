"""Finds the model that a server serves."""

import os
from typing import Any

import httpx

from stallscope.harness.errors import TargetError
from stallscope.harness.targets.server.adapters.base import MODELS_PATH, PARSE_ERRORS
from stallscope.harness.targets.server.connection import (
    Connection,
    describe_failure,
    extract_error_message,
    make_excerpt,
)
from stallscope.harness.targets.server.outcomes import describe_status
from stallscope.harness.targets.server.workloads.portable.request_format import MODEL_VARIABLE
from stallscope.scenarios.errors import InputError, describe_unknown

_MAX_LISTED_NAMES = 20

ModelCard = dict[str, Any]


def get_error_type(status: int | None) -> type[Exception]:
    """A wrong key or path is an input error."""
    is_wrong_input = status is not None and (status in (401, 403, 404) or 300 <= status < 400)
    return InputError if is_wrong_input else TargetError


def get_requested_model(served_model: str | None) -> str | None:
    return served_model or os.environ.get(MODEL_VARIABLE) or None


def fetch_model_card(
    connection: Connection, served_model: str | None, timeout_seconds: float
) -> ModelCard | None:
    """Returns None if the server accepts the connection and does not answer in time."""
    url = connection.root + MODELS_PATH
    try:
        response = connection.get(MODELS_PATH, timeout_seconds)
    except httpx.ReadTimeout:
        return None
    except httpx.HTTPError as error:
        raise TargetError(f"{url}: {describe_failure(error)}; is the server running?") from None
    if (status := response.status_code) != 200:
        message = extract_error_message(response.text)
        raise get_error_type(status)(f"{url}: {describe_status(status, message)}")
    try:
        cards = {str(card["id"]): dict(card) for card in response.json()["data"]}
    except PARSE_ERRORS:
        cards = {}
    if not cards:
        raise TargetError(f"{url} does not list a model; its body: {make_excerpt(response.text)}")
    return _select_card(cards, served_model)


def _select_card(cards: dict[str, ModelCard], served_model: str | None) -> ModelCard:
    if name := get_requested_model(served_model):
        if name not in cards:
            names = [make_excerpt(each) for each in list(cards)[:_MAX_LISTED_NAMES]]
            option = "--served-model" if served_model else MODEL_VARIABLE
            raise InputError(f"{option}: {describe_unknown('model', name, names)}")
        return cards[name]
    # A LoRA adapter has a parent, and the aliases of one model share a root.
    bases = {name: card for name, card in cards.items() if not card.get("parent")} or cards
    bases = {name: card for name, card in bases.items() if _is_loaded(card)} or bases
    if len({str(card.get("root") or name) for name, card in bases.items()}) > 1:
        listed = make_excerpt(", ".join(list(bases)[:_MAX_LISTED_NAMES]))
        raise InputError(
            f"the server has several models; set --served-model or {MODEL_VARIABLE} "
            f"to one of {listed}"
        )
    return next(iter(bases.values()))


def _is_loaded(card: ModelCard) -> bool:
    """llama.cpp's router also lists the models that it could load."""
    status = card.get("status")
    return isinstance(status, dict) and status.get("value") == "loaded"
