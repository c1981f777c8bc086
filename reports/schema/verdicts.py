"""Verdicts, causes, and the exit code that they determine."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Literal

Verdict = Literal[
    "pass", "hang", "crash", "mismatch", "rejected", "over_budget", "skipped", "inconclusive"
]
Cause = Literal[
    "admission_stall",
    "zero_token_step",
    "livelock",
    "starvation",
    "kv_leak",
    "kernel_spin",
    "host_deadlock",
    "host_spin",
    "rank_divergence",
    "engine_dead",
    "process_stopped",
    "unknown",
]
FINDINGS: frozenset[Verdict] = frozenset({"hang", "crash", "mismatch", "rejected"})
UNDECIDED: frozenset[Verdict] = frozenset({"over_budget", "inconclusive"})


class ExitCode(IntEnum):
    NOTHING_FOUND = 0
    FOUND = 1
    BAD_INPUT = 2
    UNDECIDED = 3


def get_exit_code(verdicts: Iterable[Verdict], complete: bool = True) -> ExitCode:
    distinct_verdicts = set(verdicts)
    if distinct_verdicts & FINDINGS:
        return ExitCode.FOUND
    if distinct_verdicts & UNDECIDED or "pass" not in distinct_verdicts or not complete:
        return ExitCode.UNDECIDED
    return ExitCode.NOTHING_FOUND
