"""The validated options of a run, shared by the CLI and the Python API."""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stallscope.harness.targets.base import TargetConfig
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.units import parse_seconds


@dataclass(frozen=True)
class Overrides:
    """Each replaces the scenario's own value. The names are those of the CLI's options."""

    model: str | Path | None = None
    tokens: str | int | Sequence[str | int] | None = None
    modes: str | Sequence[str] | None = None
    layers: str | int | None = None
    tensor_parallel: int | None = None
    backend: str | None = None
    fault: str | None = None
    case_budget: float | None = None
    concurrency: int | None = None

    def build_settings(self) -> dict[str, object]:
        settings = {name: value for name, value in vars(self).items() if value is not None}
        if "tensor_parallel" in settings:
            settings["engine"] = {"tensor_parallel": settings.pop("tensor_parallel")}
        if "case_budget" in settings:
            settings["budget_seconds"] = settings.pop("case_budget")
        return settings


def parse_shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r" *([0-9]{1,9}) */ *([0-9]{1,9}) *", text)):
        raise InputError(f"--shard: {text[:40]!r} is not of the form I/N, such as 1/4")
    return int(match[1]), int(match[2])


def parse_timeout(option: str, value: str | float | None) -> float | None:
    """Parses a positive duration, such as `90` or `10m`, into seconds."""
    if value is None:
        return None
    try:
        seconds = parse_seconds(value)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InputError(
            f"{option}: {str(value)[:40]!r} is not a number of seconds above 0, "
            "or a duration such as 10m"
        )
    return seconds


@dataclass(frozen=True)
class RunOptions:
    scenarios: Sequence[str] = ()
    overrides: Overrides = field(default_factory=Overrides)
    target: TargetConfig = field(default_factory=TargetConfig)
    stall_after: float | None = None
    out: Path | None = None
    resume: Path | None = None
    shard: tuple[int, int] | None = None
    ray: str | None = None

    def __post_init__(self) -> None:
        if self.shard and not 1 <= self.shard[0] <= self.shard[1]:
            raise InputError("--shard: in I/N, I goes from 1 to N")

    @property
    def command(self) -> str:
        """The command line that runs the same cases."""
        arguments = ["stallscope", "run", *self.scenarios]
        values = vars(self.overrides) | vars(self.target) | {"stall_after": self.stall_after}
        for name, value in values.items():
            if value is not None and (name, value) != ("device", "auto"):
                items = value if isinstance(value, list | tuple | range) else [value]
                text = ", ".join(map(str, items))
                arguments += [f"--{name.replace('_', '-')}", text]
        return shlex.join(arguments)
