"""The base class of every user-written mapping, and its validation error messages."""

from itertools import pairwise
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from stallscope.scenarios.errors import InputError, describe_unknown
from stallscope.scenarios.lengths import parse_length

Length = Annotated[int, BeforeValidator(parse_length)]


class StrictModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, value: Any) -> Any:
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(describe_unknown("key", str(key), cls.model_fields))
        return value


def validate_input[ModelT: BaseModel](schema: type[ModelT], value: object, source: str) -> ModelT:
    """Validates, or raises an `InputError` that names `source` and the first invalid field."""
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        field = ".".join(
            part if isinstance(part, str) else f"[{part}]"
            for parent, part in pairwise(("", *first["loc"]))
            if isinstance(part, str) or parent == "requests"
        ).replace(".[", "[")
        problem = first["msg"].removeprefix("Value error, ")
        raise InputError(": ".join(filter(None, (source, field, problem)))) from None
