"""The validated options of `stallscope monitor`."""

import math
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from stallscope.harness.targets.base import TargetConfig
from stallscope.harness.targets.server.address import parse_address
from stallscope.reports.redaction.text import register_command_secrets
from stallscope.scenarios.errors import InputError

DEFAULT_HOOK_TIMEOUT_SECONDS = 60
DEFAULT_MAX_DISK_MB = 500
_MIN_DISK_MB = 32
_LISTEN_ADDRESS = re.compile(r"(?:(?:\[(?P<ipv6>[^]]+)]|(?P<host>[^:]*)):)?(?P<port>[0-9]{1,5})")


@dataclass(frozen=True)
class MonitorOptions:
    """Raises `InputError` before anything is started or written."""

    target: TargetConfig
    once: bool = False
    duration_seconds: float | None = None
    listen: str | None = None
    hook_command: str | None = None
    hook_timeout_seconds: float = DEFAULT_HOOK_TIMEOUT_SECONDS
    stall_after_seconds: float | None = None
    sends_check_requests: bool = True
    max_disk_mb: int = DEFAULT_MAX_DISK_MB
    output_directory: Path | None = None

    def __post_init__(self) -> None:
        parse_address(self.target.url or "", self.target.api)
        if self.target.pid is not None and self.target.serve is not None:
            raise InputError("--pid names a running server and --serve starts one; give only one")
        for name, command in {"--serve": self.target.serve, "--on-hang": self.hook_command}.items():
            if command is not None and not command.strip():
                raise InputError(f"{name}: the command is empty")
            register_command_secrets([command or ""])
        durations = {
            "--duration": self.duration_seconds,
            "--hook-timeout": self.hook_timeout_seconds,
            "--stall-after": self.stall_after_seconds,
        }
        for name, seconds in durations.items():
            if seconds is not None and not 0 < seconds < math.inf:
                raise InputError(f"{name}: {seconds:g} is not a positive number of seconds")
        if self.max_disk_mb < _MIN_DISK_MB:
            raise InputError(f"--max-disk-mb: {self.max_disk_mb} is below {_MIN_DISK_MB}")
        if self.once and self.listen is not None:
            raise InputError("--listen does not go with --once, which exits after one diagnosis")

    def format_command(self) -> str:
        """For the report. It omits the hook, whose text is often a credential."""
        target, words = self.target, ["stallscope", "monitor"]
        values = {
            "--url": target.url,
            "--pid": target.pid,
            "--serve": target.serve,
            "--api": target.api,
            "--served-model": target.served_model,
            "--stall-after": self.stall_after_seconds,
        }
        for name, value in values.items():
            words += [] if value is None else [name, str(value)]
        flags = {"--once": self.once, "--no-check-request": not self.sends_check_requests}
        return shlex.join(words + [name for name, is_set in flags.items() if is_set])


def parse_listen_address(address: str) -> tuple[str, int]:
    """`PORT` and `:PORT` are on loopback."""
    match = _LISTEN_ADDRESS.fullmatch(address.strip())
    if not match or int(match["port"]) >= 2**16:
        raise InputError(f"--listen: expected PORT or HOST:PORT, not {address[:60]!r}")
    return match["ipv6"] or match["host"] or "127.0.0.1", int(match["port"])
