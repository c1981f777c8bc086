"""Groups the ranks of a distributed job by stack, and names those that differ from the rest."""

from collections.abc import Sequence
from typing import NamedTuple

from stallscope.harness.watchdog.classifier import ACTIVITY_CAUSES
from stallscope.harness.watchdog.samples import Rank
from stallscope.reports.schema.frame import Frame
from stallscope.reports.schema.report import Diagnosis, Location

_COLLECTIVES_FILE = "torch/distributed/distributed_c10d.py"
_MAX_NAMED_RANKS = 8


class _RankGroup(NamedTuple):
    frames: tuple[Frame, ...]
    numbers: list[int]

    @property
    def is_in_collective(self) -> bool:
        return any(frame.file.endswith(_COLLECTIVES_FILE) for frame in self.frames)

    @property
    def weight(self) -> tuple[bool, int, bool]:
        return bool(self.frames), len(self.numbers), self.is_in_collective

    @property
    def source(self) -> Frame | None:
        """The innermost frame outside torch."""
        user_frames = (frame for frame in self.frames if not frame.file.startswith("torch/"))
        return next(user_frames, self.frames[0] if self.frames else None)

    def __str__(self) -> str:
        if not self.frames:
            return f"{_format_ranks(self.numbers)}: ended"
        innermost = self.frames[0]
        call = f"in {innermost.function}, called from " if innermost != self.source else ""
        return f"{_format_ranks(self.numbers)}: {call}{self.source}"


class Divergence(NamedTuple):
    summary: str
    location: Location
    groups: list[str]


def find_divergence(ranks: Sequence[Rank]) -> Divergence | None:
    """The largest group is taken as the reference, or among equals the one in a collective."""
    by_stack: dict[tuple[Frame, ...], list[int]] = {}
    for rank in ranks:
        by_stack.setdefault(tuple(rank.frames), []).append(rank.number)
    groups = sorted(map(_RankGroup._make, by_stack.items()), key=lambda g: g.weight, reverse=True)
    if len(groups) < 2:
        return None
    lines = [f"The stack of {group}." for group in groups]
    reference, *outliers = groups
    if reference.weight == outliers[0].weight:
        if not reference.is_in_collective:
            return None
        location = Location(summary="; ".join(map(str, groups[:_MAX_NAMED_RANKS])))
        return Divergence("The ranks wait in different collectives.", location, lines)
    diverged = _format_ranks(sorted(number for group in outliers for number in group.numbers))
    smallest = outliers[-1]
    location = Location(summary=str(smallest), source=smallest.source, rank=smallest.numbers[0])
    summary = f"{diverged.capitalize()} diverged from {_format_ranks(reference.numbers)}."
    return Divergence(summary, location, lines)


def apply_rank_divergence(diagnosis: Diagnosis, ranks: Sequence[Rank]) -> None:
    """Leaves a diagnosis that already has a specific cause or a rank unchanged."""
    is_unexplained = diagnosis.provisional or diagnosis.cause in ACTIVITY_CAUSES
    has_rank = diagnosis.location and diagnosis.location.rank is not None
    if is_unexplained and not has_rank and (divergence := find_divergence(ranks)):
        diagnosis.summary = f"{diagnosis.summary} {divergence.summary}"
        diagnosis.location = divergence.location
        diagnosis.why = [*divergence.groups, *diagnosis.why]
        if diagnosis.verdict == "hang":
            diagnosis.cause = "rank_divergence"


def _format_ranks(numbers: list[int]) -> str:
    named, omitted_count = numbers[:_MAX_NAMED_RANKS], len(numbers) - _MAX_NAMED_RANKS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, named))}{suffix}"
