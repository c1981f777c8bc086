"""Removes private data from text before it is saved. docs/reports.md lists the rules."""

import hashlib
import itertools
import json
import os
import re
import shlex
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote

from stallscope.reports.redaction.host_redaction import (
    HOST,
    build_home_rules,
    build_host_rules,
    find_hosts,
    is_common_word,
    redact_email_addresses,
    redact_hosts_and_paths,
)
from stallscope.reports.redaction.patterns import REMOVED as REMOVED
from stallscope.reports.redaction.patterns import compile_pattern
from stallscope.reports.redaction.prompt_redaction import find_prompt_arguments
from stallscope.reports.redaction.secret_redaction import (
    find_secrets,
    is_secret_variable,
    redact_secrets,
)
from stallscope.scenarios.files import expand_user_path, path_exists

_MIN_SECRET_LENGTH = 6
_MAX_CACHED_LENGTH = 400
_CONTROL = (
    r"\x1b\[[0-?]*[ -/]*[@-~]"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_VARIABLE_PREFIXES = ("CUDA_", "NCCL_", "TRITON_", "TORCH_", "PYTORCH_", "VLLM_", "SGLANG_")
_VARIABLE_NAMES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NVIDIA_VISIBLE_DEVICES")
_ADDRESS_VARIABLE = r"HOST|ADDR|_IP(?:_|$)|UR[LI]|ENDPOINT|SERVER|COMM_ID|PROXY|HEADER"
_SETTING = r"[\w.,:;=+^/~ -]{0,200}"

_replacements: dict[str, str] = {}


def register_secret(value: str, replacement: str = REMOVED) -> None:
    """Makes `redact` replace `value`, such as a password that the user supplied."""
    if value and _replacements.get(value) != replacement:
        _replacements[value] = replacement
        _create_redactor.cache_clear()


def register_command_secrets(
    arguments: Iterable[str], variables: Mapping[str, str] | None = None
) -> None:
    """Registers the secrets of another command. Those of this process are always registered."""
    for value, replacement in _find_private_values(list(arguments), variables or {}).items():
        register_secret(value, replacement)


def strip_control_codes(text: str) -> str:
    """Removes control codes that a terminal would interpret or XML would reject."""
    if text.isprintable():
        return text
    return compile_pattern(_CONTROL).sub("", text.replace("\r\n", "\n").replace("\r", "\n"))


def redact(text: str) -> str:
    # The raw mapping, as decoding it for each of a stack's thousands of frames would take seconds.
    variables = tuple(os.environ._data.items())  # type: ignore[attr-defined]
    return _create_redactor(variables, tuple(sys.argv), socket.gethostname())(text)


def redact_id(text: str) -> str:
    """Appends a digest to a redacted id, so that ids stay distinct. Generated ids are unchanged."""
    text = strip_control_codes(text)
    if compile_pattern(r"\w[\w.-]*").fullmatch(text) or (redacted := redact(text)) == text:
        return text
    return f"{redacted} {hashlib.sha256(text.encode()).hexdigest()[:4]}"


def get_shareable_variables(variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Returns the environment variables on the allow-list, without secrets or addresses."""
    return {
        name: value if _is_setting(value) else REMOVED
        for name, value in sorted(variables.items())
        if name in _VARIABLE_NAMES or name.startswith(_VARIABLE_PREFIXES)
        if not is_secret_variable(name, value)
        and not compile_pattern(_ADDRESS_VARIABLE).search(name)
    }


def _is_setting(value: str) -> bool:
    """Not JSON, a URL, or a long run of letters and digits that could be a key."""
    could_be_key = re.search(r"(?=[A-Za-z]{0,40}\d)(?=\d{0,40}[A-Za-z])[A-Za-z\d]{16}", value)
    return (
        bool(compile_pattern(_SETTING).fullmatch(value)) and "://" not in value and not could_be_key
    )


def _split_arguments(arguments: list[str]) -> Iterator[str]:
    """Splits each argument that is itself a shell command."""
    for before, argument in itertools.pairwise(["-c", *arguments]):
        try:
            yield from shlex.split(argument) if before in ("-c", "--serve") else [argument]
        except ValueError:
            yield from argument.split()


def _find_private_values(arguments: list[str], variables: Mapping[str, str]) -> dict[str, str]:
    command = shlex.join(arguments)
    secrets = [value for name, value in variables.items() if is_secret_variable(name, value)]
    # A key of several lines may be printed in part, but a path to one is not itself a secret.
    secrets = [line.strip() for value in secrets for line in value.splitlines()]
    secrets = [value for value in secrets if value[:1] != "/" or not path_exists(Path(value))]
    for text in (*arguments, *variables.values()):
        secrets += find_secrets(text)
    for word in _split_arguments(arguments):
        name, _, value = word.partition("=")
        if name.isupper() and is_secret_variable(name, value):
            secrets.append(value)
    secrets += find_secrets(shlex.join(_split_arguments(arguments)))
    secrets += find_prompt_arguments(list(_split_arguments(arguments)))
    hosts = dict.fromkeys(find_hosts(command), HOST)
    # Removing a common word everywhere would corrupt the text and reveal the word.
    secrets = [value for value in secrets if value.isdigit() or not is_common_word(value)]
    return hosts | {value: REMOVED for value in secrets if len(value) >= _MIN_SECRET_LENGTH}


def _compile_encodings(value: str) -> re.Pattern[str]:
    encodings = {value, quote(value, safe="", errors="replace"), json.dumps(value)[1:-1]}
    encodings |= {repr(value)[1:-1], value.replace("'", "'\"'\"'")}
    pattern = "|".join(map(re.escape, sorted(encodings, key=len, reverse=True)))
    is_word = len(value) < 12 and (value.isalpha() or value.isdigit())
    if is_word or len(value) < _MIN_SECRET_LENGTH:
        pattern = rf"(?<![^\W_])(?!removed])(?:{pattern})(?![^\W_])"
    return re.compile(pattern)


@lru_cache(maxsize=1)
def _create_redactor(
    _variables: object, arguments: tuple[str, ...], host: str
) -> Callable[[str], str]:
    """Returns a caching `redact`. A secret stays known after its variable is unset."""
    _replacements.update(_find_private_values(list(arguments), os.environ) | _replacements)
    secrets: list[re.Pattern[str]] = []
    rules = build_home_rules(str(expand_user_path("~"))) + build_host_rules(host)
    for value in sorted(_replacements.copy(), key=len, reverse=True):
        if _replacements[value] == HOST:
            rules += build_host_rules(value)
        elif _replacements[value] == REMOVED:
            secrets.append(_compile_encodings(value))
        else:
            rules.append((_compile_encodings(value), _replacements[value]))

    def redact_text(text: str) -> str:
        text = redact_email_addresses(redact_secrets(strip_control_codes(text), secrets))
        for pattern, replacement in rules:
            text = pattern.sub(replacement, text)
        return redact_hosts_and_paths(text)

    # The same frames recur in every sample of every thread.
    redact_cached = lru_cache(maxsize=4096)(redact_text)
    return lambda text: (redact_cached if len(text) <= _MAX_CACHED_LENGTH else redact_text)(text)
