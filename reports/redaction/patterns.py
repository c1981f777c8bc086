"""Regular expressions for values as logs, reprs, JSON and shells write them."""

import re
from collections.abc import Callable
from functools import cache

REMOVED = "[removed]"
Span = tuple[int, int]

QUOTED_VALUE = (
    r"""'"'"'[^'\n]*+|\\"(?:[^"\\\n]|\\[^"\n])*"""
    r"""|b?"(?:[^"\\\n]|\\.)*|b?'(?:[^'\\\n]|\\.)*"""
)
"""Includes the opening quote and excludes the closing one."""
LIST_VALUE = r"""\[(?=[\d"'\[{])(?:"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?|[^\]\n])*\]?"""
ASSIGNMENT = r"""\\?["']?[ \t]{0,8}(?:=(?!=)|:(?!:))[ \t]{0,8}"""
URL_LOGIN = r"(?<=://)([^\s/\"]{1,2048}|[\w.-]{1,80}:(?!\d{1,5}/)[^\s@\"']{1,256})@"
_OPENING_QUOTE = r"""'"'"'|\\"|b?["']"""

# Compiled on first use, so that --help does not pay for it.
compile_pattern: Callable[[str], re.Pattern[str]] = cache(re.compile)


def get_unquoted_span(match: re.Match[str], group: int) -> Span:
    start, stop = match.span(group)
    opening = compile_pattern(_OPENING_QUOTE).match(match[group])
    return start + (opening.end() if opening else 0), stop
