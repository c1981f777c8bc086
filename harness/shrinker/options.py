"""The options of `shrink`."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from stallscope.harness.targets.base import TargetConfig
from stallscope.scenarios.errors import InputError

DEFAULT_BUDGET_SECONDS = 300.0


@dataclass(frozen=True)
class ShrinkOptions:
    target: TargetConfig = field(default_factory=TargetConfig)
    backends: Sequence[str | None] = ()
    """The back ends that the user named. No other module is imported."""
    stall_after_seconds: float | None = None
    """By default, that of the run."""
    case_ids: Sequence[str] = ()
    budget_seconds: float = DEFAULT_BUDGET_SECONDS
    """For each failure."""
    flag_variations: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.flag_variations and self.target.serve is None:
            raise InputError("--vary: restarts the server with other flags, so it needs --serve")
        for flags in self.flag_variations:
            try:
                words = shlex.split(flags)
            except ValueError as error:
                raise InputError(f"--vary: {flags[:80]!r}: {error}") from None
            if not words:
                raise InputError("--vary: expected server flags, or `default`")
