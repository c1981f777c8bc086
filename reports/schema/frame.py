"""A stack frame. It is saved as the text `function (file:line)`, which only this module parses."""

import re
from typing import Any, Self

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from stallscope.reports.schema.record import Text

_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python3\.\d+/(?!dist-packages)")


class Frame(str):
    @classmethod
    def create(cls, function: str, file: str, line: object) -> Self:
        """`file` is shortened to its path within site-packages. A `line` of 0 is omitted."""
        position = file.rpartition("site-packages/")[2] + (f":{line}" if line else "")
        return cls(f"{function} ({position})")

    @property
    def function(self) -> str:
        return self.partition(" (")[0]

    @property
    def file(self) -> str:
        return re.sub(r"(:\w+)?\)$", "", self.partition(" (")[2])

    @property
    def is_standard_library(self) -> bool:
        return bool(_STANDARD_LIBRARY.search(self.file))

    @classmethod
    def __get_pydantic_core_schema__(cls, _: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(cls, handler.generate_schema(Text))
