"""`environment.server`: what is known about the server under test."""

import shlex
from typing import Annotated

from pydantic import AfterValidator, Field, JsonValue, ValidationInfo

from stallscope.reports.redaction.patterns import REMOVED
from stallscope.reports.redaction.secret_redaction import is_secret_variable
from stallscope.reports.redaction.text import redact, register_command_secrets
from stallscope.reports.schema.record import Label, Record, Text, Version, is_saved

_MAX_ITEMS = 400
_MAX_TEXT_LENGTH = 300
_FREE_TEXT_SUFFIXES = ("prompt", "template", "system_message")


def _redact_value(value: JsonValue, name: str = "") -> JsonValue:
    if isinstance(value, dict):
        items = list(value.items())[:_MAX_ITEMS]
        return {redact(key): _redact_value(item, key) for key, item in items}
    if isinstance(value, list):
        return [_redact_value(item, name) for item in value[:_MAX_ITEMS]]
    if not isinstance(value, str) or not value:
        return value
    if is_secret_variable(name, value) or name.lower().endswith(_FREE_TEXT_SUFFIXES):
        return REMOVED
    return redact(f"{name}={value}").partition("=")[2][:_MAX_TEXT_LENGTH]


def _redact_mapping(mapping: dict[str, JsonValue], info: ValidationInfo) -> JsonValue:
    return mapping if is_saved(info) else _redact_value(mapping)


JsonMapping = Annotated[dict[Label, JsonValue], AfterValidator(_redact_mapping)]
"""Redacted at every depth, by key as well as by value."""


class ServerEnvironment(Record):
    """A field is empty unless the server, its process or the user's `--serve` stated it."""

    name: Label = Field(description="Such as `vLLM`")
    served_model: Text | None = None
    command: Text | None = Field(default=None, description="Its command line, shell-quoted")
    versions: dict[Label, Version] = Field(default_factory=dict)
    model: JsonMapping = Field(default_factory=dict, description="The model's config.json")
    settings: JsonMapping = Field(
        default_factory=dict,
        description="Resolved settings under the server's own names, such as `block_size`",
    )
    variables: dict[Label, Text] = Field(default_factory=dict)


def format_server_command(arguments: list[str]) -> str:
    """For `command`. Also registers the secrets in `arguments`, which the server may log."""
    register_command_secrets(arguments)
    return shlex.join(arguments)
