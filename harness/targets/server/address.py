"""The server's address and credentials: validated, and redacted from all that is saved."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import httpx

from stallscope.harness.targets.server.workloads.portable.request_format import (
    API_PATHS,
    KEY_VARIABLE,
    URL_SUFFIX,
)
from stallscope.reports.redaction.host_redaction import HOST
from stallscope.reports.redaction.text import register_secret
from stallscope.scenarios.errors import InputError, describe_unknown


@dataclass(frozen=True)
class Address:
    root: str
    """Without credentials, and without /v1."""
    key: str | None = field(repr=False)
    login: tuple[str, str] | None = field(repr=False)
    api: str = "completions"


def parse_address(written: str, api: str | None = None) -> Address:
    """`written` may omit `http://`. `api` is by default the one that its path names."""
    if HOST in written:
        raise InputError(f"--url: a report never holds the server's name; replace {HOST} with it")
    written = written.strip()
    if "://" not in written and re.fullmatch(r"[^/]+:\d+(/.*)?", written):
        written = f"http://{written}"
    try:
        url, parts = httpx.URL(written), urlsplit(written)
        is_valid = url.scheme in ("http", "https") and url.host and parts.port != 0
    except (httpx.InvalidURL, ValueError):
        is_valid = False
    # The text is not repeated: a password in a malformed URL could not be found and removed.
    if not is_valid:
        raise InputError("--url: write it in full, such as http://localhost:8000")
    if url.query or url.fragment or "@" in url.path:
        raise InputError(f"--url: it takes no query or fragment; an API key goes in {KEY_VARIABLE}")
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not re.fullmatch(r"[ -~]*", key):
        raise InputError(f"{KEY_VARIABLE} must be one line of ASCII")
    if key and url.userinfo:
        raise InputError(f"--url has a login and {KEY_VARIABLE} is set; only one can be sent")

    for secret in (key, url.password, parts.password or ""):
        register_secret(secret)
    if not _is_local_host(url.host):
        for spelling in (url.host, url.raw_host.decode()):
            register_secret(spelling, HOST)
    root = f"{url.scheme}://{url.netloc.decode()}{URL_SUFFIX.sub('', parts.path, count=1)}"
    login = (url.username, url.password) if url.userinfo else None
    return Address(root, key or None, login, _select_api(parts.path.rstrip("/"), api))


def _select_api(path: str, api: str | None) -> str:
    named = next((name for name, suffix in API_PATHS.items() if path.endswith(suffix)), None)
    if api is None:
        return named or "completions"
    if (api := api.strip().lower()) not in API_PATHS:
        raise InputError(f"--api: {describe_unknown('API', api, API_PATHS)}")
    if named and named != api:
        raise InputError(f"--api is {api}, but the path of --url is that of the {named} API")
    return api


def _is_local_host(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
