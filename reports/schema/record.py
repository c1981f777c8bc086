"""The base class and field types of every saved record."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, ValidationInfo

from stallscope.reports.redaction.text import redact, redact_id, strip_control_codes

_SAVED = "saved"


def is_saved(info: ValidationInfo) -> bool:
    return bool(info.context == _SAVED)


def _clean_text(text: str, info: ValidationInfo) -> str:
    return strip_control_codes(text) if is_saved(info) else redact(text)


def _clean_version(text: str, info: ValidationInfo) -> str:
    return text if re.fullmatch(r"\d[\w.+!-]{0,79}", text) else _clean_text(text, info)


def _clean_id(text: str, info: ValidationInfo) -> str:
    return strip_control_codes(text) if is_saved(info) else redact_id(text)


Text = Annotated[str, AfterValidator(_clean_text)]
"""External text. Validation redacts it, so that no writer or renderer can leak it."""
Label = Annotated[str, AfterValidator(strip_control_codes)]
"""A name that must stay the same on every machine."""
Version = Annotated[str, AfterValidator(_clean_version)]
"""Unlike `Text`, keeps 9.1.0.70, which is also a valid IP address."""
CaseId = Annotated[str, AfterValidator(_clean_id)]
"""A test's id may hold a secret as a parameter."""
Seconds = Annotated[float, AfterValidator(lambda seconds: round(seconds, 4))]


def define_renamed_field(name: str, saved_name: str, default: object = ...) -> Any:
    """A field `name` that is also read from `saved_name`, its key in a released format."""
    return Field(default, validation_alias=AliasChoices(name, saved_name))


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True, validate_assignment=True)

    @classmethod
    def from_saved(cls, saved: bytes | str) -> Self:
        """Parses saved JSON. It was redacted when written, and is not redacted again."""
        return cls.model_validate_json(saved, context=_SAVED)
