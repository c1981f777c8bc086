"""The error type for invalid user input."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Bad usage or input. The message names the cause, and the CLI exits with 2."""


def describe_unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """An error message for a `name` that is not in `known`, with the closest match as a hint."""
    choices = list(known)
    matches = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f"did you mean {matches[0]!r}?" if matches else f"choose from {', '.join(choices)}"
    return f"unknown {kind} {name[:80]!r}; {hint}"
