"""Parses and formats token counts: 4096, 4_096, 4k, 256K+1, 8K+1K+200."""

import re
from collections.abc import Sequence

K = 1024
MAX_TOKENS = 16 * K * K

THOUSANDS_SEPARATOR = re.compile(r"(?<![\w+-])\d{1,3},\d{3}(?!\w)")
_UNITS = {"": 1, "k": K, "m": K * K}
_TERM = r"(\d{1,12}(?:_\d{3}){0,3}) *([km]?)"
_SIGNED_TERM = re.compile(rf"([+-]?) *{_TERM}", re.I | re.A)
_LENGTH = re.compile(rf"{_TERM}(?: *[+-] *{_TERM}){{0,7}}", re.I | re.A)


def parse_length(value: object, *, minimum: int = 1) -> int:
    text = " ".join(str(value).split())
    if not _LENGTH.fullmatch(text):
        raise ValueError(
            f"{text[:40]!r} is not a length; write a whole number such as 4096, 4K or 64K+1"
        )
    terms = _SIGNED_TERM.findall(text)
    tokens = sum(int(sign + count) * _UNITS[unit.lower()] for sign, count, unit in terms)
    if not minimum <= tokens <= MAX_TOKENS:
        raise ValueError(f"{text} is outside {minimum} to {format_length(MAX_TOKENS)} tokens")
    return tokens


def format_length(tokens: int) -> str:
    """Uses the K suffix within 16 tokens of a multiple of 1,024. `parse_length` inverts it."""
    kilo_count = round(tokens / K)
    offset = tokens - kilo_count * K
    if not kilo_count or abs(offset) > 16:
        return str(tokens)
    return f"{kilo_count}K{offset:+}" if offset else f"{kilo_count}K"


def describe_ambiguous_comma(value: str) -> str:
    return f"{value[:40]!r} could be one number or two; drop the comma, or put a space after it"


def split_list(value: object) -> Sequence[object]:
    """Accepts a sequence, a single value, or comma-separated text."""
    if isinstance(value, str):
        if THOUSANDS_SEPARATOR.search(value):
            raise ValueError(describe_ambiguous_comma(value))
        return [item.strip() for item in value.split(",") if item.strip()]
    return value if isinstance(value, list | tuple | range) else [value]
