"""The error behind a `crash` or a `rejected` verdict, as data."""

from typing import Literal

from pydantic import Field

from stallscope.reports.schema.record import Label, Record, Text


class ErrorDetail(Record):
    kind: Literal["exception", "exit", "http", "stream", "disconnect", "refusal"]
    code: Label = Field(
        default="",
        description="The exception's class name, the HTTP status, or the return code "
        "(negative for a signal)",
    )
    message: Text = Field(default="", description="The target's own text, never stallscope's")
