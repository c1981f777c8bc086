"""Parses durations, memory sizes and counts with units: `10m`, `40GB`, `16K`.

Each parser raises `ValueError`, so it serves as a pydantic validator and as a typer `parser`.
"""

import math
import re
from collections.abc import Mapping

_NUMBER = r"(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_TERM = re.compile(rf"({_NUMBER}) *([a-z]*) *", re.ASCII)
_MAX_TEXT_LENGTH = 40
GIB = 2**30

_SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: ("ms",),
        1: ("", "s", "sec", "secs", "second", "seconds"),
        60: ("m", "min", "mins", "minute", "minutes"),
        3600: ("h", "hr", "hrs", "hour", "hours"),
        86_400: ("d", "day", "days"),
    }.items()
    for name in names
}
# GPU memory is sold in binary units: an "80GB" card has 80 GiB.
_GIBIBYTES = {"": 1.0, "b": 1 / GIB} | {
    prefix + suffix: 1024.0**exponent
    for exponent, prefix in enumerate("kmgt", start=-2)
    for suffix in ("", "b", "i", "ib")
}
_COUNTS = {"": 1, "k": 1024, "m": 1024**2}


def parse_seconds(value: object) -> float:
    """`90`, `1.5s`, `500ms`, `10m` or `1h30m`. A number without a unit is in seconds."""
    return _parse_quantity(value, _SECONDS, "a duration such as 90, 500ms, 10m or 1h30m")


def parse_gib(value: object) -> float:
    """`40`, `40GB`, `40GiB` or `512M`, in GiB. A number without a unit is in GiB."""
    return _parse_quantity(value, _GIBIBYTES, "a memory size such as 40, 40GB or 512MiB")


def parse_count(value: object) -> int:
    """`16000`, `16_000` or `16K`. K is 1,024, as in token lengths."""
    expected = "a whole number such as 16000 or 16K"
    count = _parse_quantity(value, _COUNTS, expected)
    if not count.is_integer():
        raise ValueError(f"{str(value)!r} is not {expected}")
    return int(count)


def _parse_quantity(value: object, units: Mapping[str, float], expected: str) -> float:
    """Sums the terms of `value`. Where there are several, each needs a unit."""
    text = str(value).strip().lower()
    terms = _TERM.findall(text[:_MAX_TEXT_LENGTH])
    is_valid = (
        terms
        and len(text) <= _MAX_TEXT_LENGTH
        and not _TERM.sub("", text)
        and all(unit in units and (unit or len(terms) == 1) for _, unit in terms)
    )
    total = sum(float(number) * units[unit] for number, unit in terms) if is_valid else math.nan
    if not math.isfinite(total):
        raise ValueError(f"{str(value)[:_MAX_TEXT_LENGTH]!r} is not {expected}")
    return total
