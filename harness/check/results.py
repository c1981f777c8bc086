"""The results of `check`."""

from dataclasses import dataclass
from typing import Literal

from stallscope.scenarios.models.shapes import LayerKind

Figures = dict[str, int | str | dict[str, int]]
CheckName = Literal[
    "admission-wall",
    "null-block",
    "pool-size",
    "table-width",
    "tile-overflow",
    "int32-wrap",
    "max-length",
    "kv-memory",
]


@dataclass(frozen=True)
class CheckResult:
    check: CheckName
    summary: str
    arithmetic: str
    figures: Figures
    fix: str | None = None
    """Set exactly when the settings meet the check's failure condition."""
    affected_versions: str | None = None
    """For a known bug, the engine releases that have it."""


@dataclass(frozen=True)
class UnevaluatedCheck:
    check: CheckName
    reason: str


@dataclass(frozen=True)
class LayerShape:
    """The head fields of a recurrent layer are None."""

    kind: LayerKind
    heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    window: int | None = None
    v_head_dim: int | None = None
    chunk: int | None = None


@dataclass(frozen=True)
class CheckReport:
    model: str
    engine: str
    notes: tuple[str, ...]
    max_length: int
    max_length_source: str
    block_size: int
    chunk_size: int
    tensor_parallel: int
    kv_dtype: str
    minimum_pool_blocks: dict[str, int]
    """By pool name: the fewest blocks that serve `max_length`, the null block included."""
    layers: tuple[LayerShape, ...]
    """Of the whole model. The arithmetic is for one tensor-parallel rank."""
    findings: tuple[CheckResult, ...]
    known_bugs: tuple[CheckResult, ...]
    """Bugs that these settings would trigger, but that `engine` is not known to have."""
    passed: tuple[CheckResult, ...]
    not_evaluated: tuple[UnevaluatedCheck, ...]
