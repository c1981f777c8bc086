"""Removes host names, IP and e-mail addresses, home directories and the user name."""

import ipaddress
import re
from collections.abc import Iterator

from stallscope.reports.redaction.patterns import URL_LOGIN, compile_pattern

HOST = "[host]"
USER = "[user]"
EMAIL = "[email]"
Rule = tuple[re.Pattern[str], str]

# Host and account names that also occur as ordinary words in a report.
_COMMON_WORDS = """
admin admission attention backend base batch bench block build builder cache chunk chunked client
cloud cluster code compute container core crash cuda data debian decode default demo desktop device
docker driver engine error fedora file full gateway gemma guest hang harness head home host
incremental inference jupyter kernel kernels laptop layer linux llama local localhost lock login
loop machine main manager master memory mode model models nightly node notebook nvidia pass pool
prefill process prod project proxy pytest python pytorch query queue qwen rank report request root
router runner sandbox scheduler serve server service sglang single sliding stack stall stallscope
step system target task tensor test tests thread tile tiny token tokens torch train trainer triton
ubuntu unknown user vllm watch window work worker workspace workstation
"""
_PUBLIC_HOST = (
    r"(?i)(?:[\w-]+\.)*(?:localhost|github\.com|github\.io|huggingface\.co|pytorch\.org|python\.org"
    r"|pypi\.org|nvidia\.com|vllm\.ai|sglang\.(?:ai|io)|ray\.io|readthedocs\.io|pydantic\.dev"
    r"|pytest\.org|numpy\.org|mozilla\.org|triton-lang\.org|gnu\.org)|127\.[\d.]+|0\.0\.0\.0|\[::1?]"
)
_NAME = r"[A-Za-z0-9][\w-]{0,62}+(?>(?:\.[A-Za-z0-9][\w-]{0,62}){0,9})"
_IPV4 = r"\d{1,3}(?:\.\d{1,3}){3}(?!\.?\w)"
_NAMED_AS_HOST = r"""(?i:host(?:name)?|_addr|_ip|nodename)["']?(?:[=:] ?|(?<=--host) )["']?"""
_HOST_PATTERNS = [
    rf"\b(?:https?|wss?|tcp|grpc|ssh|ray|redis|postgres(?:ql)?)://({_NAME}|\[[\da-fA-F:]{{2,45}}])",
    rf"{_NAMED_AS_HOST}({_IPV4}|(?=[A-Za-z][\w-]{{0,62}}(?:\d|\.\w)){_NAME})(?![(\[])",
    rf"(?<![\w.])({_IPV4})(?=:\d|<\d|', \d)",
    rf"(?:@|\b(?i:ip|addr|address|host|peer)[=: ] ?)({_IPV4})",
    r"(?<![\w.-])((?=[\w.-]{0,62}[\d-])(?:[\w-]{1,63}+\.){1,8}(?:internal|local|lan|corp))(?![\w.(])",
    r"(?<![\w.-])([\w.-]{1,253}+)(?=:\d+:\d+ \[\d+] (?:\S{1,80} )?NCCL )",
]
_IP_ADDRESS = rf"(?<![\w.]){_IPV4}|(?<![\w:])[23fF][\da-fA-F]{{3}}:[\da-fA-F:]{{2,35}}+(?![\w(<])"
# Four numbers after one of these are a version, such as `nvidia-curand 10.3.7.77`.
_VERSION_CONTEXT = (
    r"(?i)(?:[=<>~]=|(?:version|release|driver|firmware|nvidia[\w-]*|\b(?:lib)?cu[a-z]{2,9}\d*"
    r"|nccl|tensorrt|opencv[\w-]*)\W{1,40})$"
)
_EMAIL_ADDRESS = (
    r"(?<![\w.+%-])[\w.+%-]{1,64}+@(?!self\.|github\.com:)"
    r"(?:[A-Za-z0-9-]{1,63}+\.){1,8}(?:[a-z]{2,24}+|[A-Z]{2,24}+)(?![\w(])"
)


def is_common_word(name: str) -> bool:
    is_short = len(name) <= 3 and name.isalpha()
    return is_short or name.isdigit() or name.lower() in _COMMON_WORDS.split()


def find_hosts(text: str) -> Iterator[str]:
    text = compile_pattern(URL_LOGIN).sub("", text)
    for pattern in _HOST_PATTERNS:
        yield from filter(_is_private, compile_pattern(pattern).findall(text))


def redact_email_addresses(text: str) -> str:
    return compile_pattern(_EMAIL_ADDRESS).sub(EMAIL, text) if "@" in text else text


def redact_hosts_and_paths(text: str) -> str:
    for pattern in _HOST_PATTERNS:
        text = compile_pattern(pattern).sub(_replace_host, text)
    text = compile_pattern(_IP_ADDRESS).sub(_replace_ip_address, text)
    text = compile_pattern(r"(?<![\w.~\]-])/(?:home|Users)/[\w.@-]+").sub("~", text)
    return compile_pattern(r"(/home\d?/|\b[A-Z]:\\Users\\|/mnt/c/Users/)[\w.@-]+").sub(
        rf"\1{USER}", text
    )


def build_host_rules(host: str) -> list[Rule]:
    """A name that is a common word is replaced only in the position of a host name."""
    if not host or not _is_private(host):
        return []
    if re.fullmatch(_IPV4, host):
        return [(re.compile(rf"(?<![\w.]){re.escape(host)}(?!\.?\w)"), HOST)]
    short_name, _, domain = host.partition(".")
    name = rf"{re.escape(short_name)}(?:\.[\w-]{{1,63}}){{0,9}}(?![\w-])"
    if not is_common_word(short_name):
        return [
            (
                re.compile(rf"(?<![^\W_]){name}|(?<![^\W_]){re.escape(short_name)}(?=[_-])", re.I),
                HOST,
            )
        ]
    patterns = [
        rf"(\w@|://|{_NAMED_AS_HOST}){name}",
        rf"()(?<![\w./:-]){re.escape(short_name)}(?=:\d{{4}})",
    ]
    patterns += [rf"()(?<![\w-]){re.escape(host)}(?![\w-])"] * bool(domain)
    return [(re.compile(pattern), rf"\1{HOST}") for pattern in patterns]


def build_home_rules(home: str) -> list[Rule]:
    """The directory's base name is treated as the user name, which other paths contain too."""
    home = home.rstrip("/")
    user = home.rpartition("/")[2]
    if not home.startswith("/") or home == "/tmp":
        return []
    rules = [(re.compile(rf"(?:(?<![\w.~\]-])|(?<=-[IL])){re.escape(home)}(?![\w-]|\.\w)"), "~")]
    if not is_common_word(user):
        name = re.escape(user)
        user_pattern = (
            rf"(?:(?<=/)|(?<=torchinductor_)|(?<=pytest-of-)){name}(?![\w.-])|\b{name}(?=@)"
        )
        rules.append((re.compile(user_pattern), USER))
    return rules


def _is_private(host: str) -> bool:
    return not compile_pattern(_PUBLIC_HOST).fullmatch(host) and not host.startswith(
        ("self.", "args.")
    )


def _replace_ip_address(match: re.Match[str]) -> str:
    try:
        address = ipaddress.ip_address(match[0])
    except ValueError:
        return match[0]
    context = match.string[max(match.start() - 60, 0) : match.start()]
    is_version = address.version == 4 and compile_pattern(_VERSION_CONTEXT).search(context)
    return match[0] if is_version or not _is_private(match[0]) else HOST


def _replace_host(match: re.Match[str]) -> str:
    return (
        match.string[match.start() : match.start(1)] + HOST if _is_private(match[1]) else match[0]
    )
