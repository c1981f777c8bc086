"""Finds secrets by their format or by the name that precedes them, and removes them.

Every pattern runs in linear time: a repeat is bounded, or is not tried again within its own match.
"""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from stallscope.reports.redaction.patterns import (
    ASSIGNMENT,
    LIST_VALUE,
    QUOTED_VALUE,
    REMOVED,
    URL_LOGIN,
    Span,
    compile_pattern,
    get_unquoted_span,
)
from stallscope.reports.redaction.prompt_redaction import find_prompt_spans

_NAME = (
    r"(?i:token|secret(?:[_-]?key)?|passw(?:or)?d|passphrase|credentials?|authorization|cookie"
    r"|(?:api|access|private|auth|account|admin|license|master|signing|encryption|subscription)"
    r"[_ -]?keys?|[_-](?:pass|auth))|_(?:KEY|PWD|PAT|DSN)|(?<=--)(?:key|auth|pass)"
)
_SECRET_VARIABLE = (
    r"(?i)(?:token(?!s|iz)|secret|passw|passphrase|credential|api_?key|authorization|cookie"
    r"|(?:^|_)(?:keys?|pass|pat|auth|dsn)(?:_|$)|_pwd$)"
)
_REFERENCE_SUFFIX = r"(?i)_(?:file|path|dir|sock|url|name|type|backend|mode|method)$"
_BARE_VALUE = r"""(?:[^\s"',;&]|[,;&](?![\w.-]{1,40}=|[\s"']|$))+"""
_NEXT_ARGUMENT = r"""(?:["'], ?| {1,8})(?!["']?--)"""
_NAMED_SECRET = (
    rf"(?P<name>{_NAME})(?:_?\d{{1,2}})?"
    rf"(?:(?P<assigned>{ASSIGNMENT})|{_NEXT_ARGUMENT})(?=(?P<start>\S))"
)
_EMPTY_VALUES = {"", "none", "null", "nil", "true", "false", "str", "empty", "required"}
_MODEL_TOKEN = (
    r"(?i)(?:^|[^a-z])(?:[be]os|eo[dt]|pad|unk|sep|cls|mask|stop|start|end|next|first|last|per"
    r"|special|image|video|audio|unexpected)[_ -]?$"
)
# `forward_pass` is a step of a computation, unlike `db_pass`.
_COMPUTE_PASS = (
    r"(?i)(?:forward|backward|fwd|bwd|prefill|decode|warmup|first|second|last|next|current|single"
    r"|multi|compiler?|fusion|inductor|custom|graph|grad|render|eval|train|attention|pre|post)[_-]?$"
)
_SECRET_FORMATS = [
    r"(?s)(-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,9}-----.*?(?:-----END [A-Z ]{1,50}-----|\Z))",
    # A log tail can start inside a key.
    r"\A((?:[A-Za-z0-9+/=]{1,80}\n)+-----END [A-Z ]{0,30}PRIVATE KEY-----)",
    r"(?i)\b(?:bearer|basic) (?=[\w.~+/=-]{0,40}(?:[\d_=]|(?-i:[a-z][A-Z])))([\w.~+/=-]{8,})",
    r"(?i)authorization\\?[\"']?[:=,] ?b?\\?[\"']?(?:bearer|basic|token|apikey) ([^\s\"'\\]+)",
    r"(?i)cookie: ([\w.-]{1,80}=[^\n\"']+)",
    r"(?i)[?&](?:key|sig|(?:x-amz-|x-goog-)?signature|auth|code|pwd|pass)=([^\s&\"']+)",
    r"(?<![^\s'\"])(?:-u|--user)[ =]['\"]?[\w.@-]{1,80}:(?!\d{1,6}\b)([^\s'\"]+)",
    r"(?<![A-Za-z0-9])((?:hf_|gsk_|npm_|gh[pousr]_)[A-Za-z0-9]{16}\w*|AIza[\w-]{35})",
    r"(?<![\w-])((?:github_pat_|glpat-|sk-|[sr]k_live_|xox[a-z]-|nvapi-|pypi-AgE)[\w-]{16,})",
    r"\b((?:AKIA|ASIA)[A-Z0-9]{16})\b",
    r"(?<![\w-])(eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*)",
    # vLLM accepts several keys.
    r"--api-key \S{1,200}+ ((?:(?=[\w-]{0,40}\d)\w[\w-]{11,}+(?: (?=\w))?)+)",
    # A header as a pair: (b'x-api-key', b'VALUE').
    r"""(?i)[(\[]b?["'][\w-]{0,40}(?:api[_-]?key|-key|-token|-secret|authorization|cookie)["'], ?"""
    r"""b?["']([^"'\n]+)""",
    # Prose: the value has both letters and digits, or is quoted.
    r"(?i)(?<![\w-])(?:key|token|secret|password|passphrase|credentials?)(?: (?:is|was|set to))?:? "
    r"""["'`]?(?!0x|(?-i:[a-z]{1,20}\d{0,3}[._][a-z]{1,20}[._\s]))"""
    r"""(?=[\w.~+/-]{0,60}\d)(?=[\w.~+/-]{0,60}[a-z])((?:[\w~+-]|[./](?=\w)){8,}+=*)""",
    r"""(?i)\b(?:api[ _-]?key|access token|password)(?: is| was)? ["'`]([^\s"'`]{1,200})["'`]""",
    r"://hooks\.slack\.com/services/([\w/]+)",
]


def is_secret_variable(name: str, value: str) -> bool:
    if not compile_pattern(_SECRET_VARIABLE).search(name) or compile_pattern(
        _REFERENCE_SUFFIX
    ).search(name):
        return False
    if name.lower().endswith("_pass") and compile_pattern(_COMPUTE_PASS).search(name[:-5]):
        return False
    counts_tokens = "token" in name.lower() and _is_small_number(value)
    return not counts_tokens and value.lower() not in _EMPTY_VALUES


def find_secrets(text: str) -> Iterator[str]:
    yield from (text[start:stop] for start, stop in _find_secret_spans(text))
    for login in compile_pattern(URL_LOGIN).findall(text):
        user, _, password = login.partition(":")
        yield from (password or user, unquote(password or user))


def redact_secrets(text: str, known: Iterable[re.Pattern[str]] = ()) -> str:
    """Also removes prompts. All spans are found first: a partly removed secret would not match."""
    spans = [match.span() for pattern in known for match in pattern.finditer(text)]
    spans += (match.span(1) for match in compile_pattern(URL_LOGIN).finditer(text))
    parts, position = [], 0
    for start, stop in sorted([*spans, *_find_secret_spans(text), *find_prompt_spans(text)]):
        if position <= start < stop:
            parts += [text[position:start], REMOVED]
        position = max(position, stop) if start < stop else position
    return ("".join(parts) + text[position:]).replace(f"://{REMOVED}@", "://")


def _find_secret_spans(text: str) -> Iterator[Span]:
    for pattern in _SECRET_FORMATS:
        yield from (match.span(1) for match in compile_pattern(pattern).finditer(text))
    position = 0
    while named := compile_pattern(_NAMED_SECRET).search(text, position):
        position = named.end()
        before = text[max(named.start() - 400, 0) : named.start()]
        if not named["assigned"] and not compile_pattern(r"(?<![\w-])--[\w-]*$").search(
            before[-60:]
        ):
            continue
        if value := compile_pattern(f"{QUOTED_VALUE}|{LIST_VALUE}|{_BARE_VALUE}").match(
            text, position
        ):
            start, position = get_unquoted_span(value, 0)
            if start == value.start() and named["assigned"]:
                position = start + len(value[0].rstrip(")}\\" + "]" * (value[0][0] != "[")))
            if _is_secret(named, before, text[start:position], quoted=start > value.start()):
                yield start, position


def _is_small_number(value: str) -> bool:
    return bool(
        re.fullmatch(r"-?(?:\d{1,7}|\d{1,3}(?:,\d{3}){1,2})(?:\.\d*)?[a-zA-Z%]{0,2}", value)
    )


def _is_secret(named: re.Match[str], before: str, value: str, quoted: bool) -> bool:
    name = named["name"].lower().lstrip("_-")
    if value.lower() in _EMPTY_VALUES or re.fullmatch(
        r"\[removed]\W*|\*+|\$\{?[A-Z_]+\}?|<[^>]{0,40}>?", value
    ):
        return False
    if name in ("token", "pass") and _is_small_number(value):
        return False
    if (
        name in ("token", "pass")
        and len(value) < 24
        and compile_pattern(_MODEL_TOKEN).search(before[-16:])
    ):
        return False
    if name == "pass" and compile_pattern(_COMPUTE_PASS).search(before[-16:]):
        return False
    if name == "authorization" and value.lower() in ("bearer", "basic", "token", "apikey"):
        return False
    if quoted or not named["assigned"]:
        return True
    is_prose = named["assigned"] == ": " and before[-1:] == " " and name != "password"
    after = named.string[named.end() : named.end() + 40]
    if is_prose and re.match(r"[A-Za-z][a-z]{0,11} [a-z]+\b(?![=:])|\W(?!\S)", after):
        return False
    if is_prose and value.rstrip(".") in ("expired", "invalid", "missing", "revoked"):
        return False
    in_traceback = compile_pattern(r'File "[^\n]*", line \d+[^\n]*\n    [^\n]*$').search(before)
    is_code = re.fullmatch(rf"[a-z_.]+[(\[].*|(?:[a-z_]+\.)*_?{re.escape(name)}", value)
    return not in_traceback and not (is_code and "=" in named["assigned"] and value != "password")
