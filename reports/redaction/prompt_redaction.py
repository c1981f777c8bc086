"""Finds prompts and completions in logs and command lines. Every pattern runs in linear time."""

import itertools
from collections.abc import Iterator

from stallscope.reports.redaction.patterns import (
    ASSIGNMENT,
    LIST_VALUE,
    QUOTED_VALUE,
    Span,
    compile_pattern,
    get_unquoted_span,
)

REQUEST_LOG_MARKER = (
    # SGLang, with --log-requests.
    r"\b(?:Receive(?: OpenAI)?|Finish): obj=|\"event\": ?\"request\.[\w.]{1,40}\""
    # vLLM, with --enable-log-requests and --enable-log-outputs.
    r"|\b(?:Generated response|Received request) [^\s:]{1,200}(?: [\w() ]{1,40})?:"
    r"|\bRequest \S{1,200} (?:details|JSON body):"
    # Tool-call parsers quote the model's output in their warnings.
    r"|\b(?:matching user input|returned as content|in tool call arguments|JSON arguments):"
)
"""Precedes request or response data that runs to the end of the line."""

_OPTION = r"--(?:(?:system|user|negative)[-_])?prompt|--system[-_]message|-sys"
_FIELD = (
    r"(?i:prompts?|token_ids|(?:in|out)put_ids|(?:generated|input|output|decoded)[ _]text"
    r"|input_value|reasoning_content|system_message"
    r"|(?<![^\W_])(?<!_)(?:content|text|completion|output|response|messages|question|answer))"
    r"""|(?<=["'])(?:inputs?|query|arguments|instructions|system)(?=\\?["']:)"""
)
_VALUE = rf"{QUOTED_VALUE}|{LIST_VALUE}"
_NAMED_VALUE = (
    rf"""(?:(?:{_FIELD}){ASSIGNMENT}|(?<![\w-])(?:{_OPTION})(?:[ =]|["'], ?))({_VALUE})"""
)
# SGLang abbreviates a long value as `'head' ... 'tail'`.
_TAIL = rf"""["']? \.\.\. ({_VALUE})"""
_UNQUOTED = [
    rf"(?:{REQUEST_LOG_MARKER}) ?([^\n]+)",
    rf"""(?<![\w-])(?:{_OPTION})[ =](?![-"'\\\[])([^\s"']+)""",
    r"""(?m)(?:^|[\])] )(?i:(?:system )?prompt|completion|generated text): (?![\d"'\[])([^\n]+)""",
]


def find_prompt_spans(text: str) -> Iterator[Span]:
    has_delimiter = any(delimiter in text for delimiter in "\"'[")
    for match in compile_pattern(_NAMED_VALUE).finditer(text) if has_delimiter else ():
        yield get_unquoted_span(match, 1)
        if tail := compile_pattern(_TAIL).match(text, match.end()):
            yield get_unquoted_span(tail, 1)
    for pattern in _UNQUOTED:
        yield from (match.span(1) for match in compile_pattern(pattern).finditer(text))


def find_prompt_arguments(arguments: list[str]) -> Iterator[str]:
    """Yields each prompt option's value and its lines, which a program may print separately."""
    for previous, argument in itertools.pairwise(["", *arguments]):
        name, _, inline_value = argument.partition("=")
        if compile_pattern(_OPTION).fullmatch(previous):
            yield from (argument, *argument.splitlines())
        elif compile_pattern(_OPTION).fullmatch(name):
            yield from (inline_value, *inline_value.splitlines())
