"""The layer geometry of a model: all that an engine without weights needs."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, Literal, Self, get_args

import yaml
from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from stallscope.scenarios.models.shapes import (
    MAX_HEADS,
    Attention,
    AttentionKind,
    LatentAttention,
    LayerKind,
    RecurrentState,
    define_optional_field,
)
from stallscope.scenarios.strict import StrictModel

LayerChoice = Literal["period", "all"] | Annotated[int, Field(ge=1, strict=True)]
Name = Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=64)]
HeadCounts = tuple[Annotated[int, Field(ge=1, le=MAX_HEADS)] | None, ...]
Feature = Literal["chunked", "latent", "recurrent", "v_head_dim", "per_layer_heads"]
MAX_LAYERS = 512

_FEATURE_DESCRIPTIONS: dict[Feature, str] = {
    "chunked": "chunked local attention",
    "latent": "latent attention",
    "recurrent": "recurrent layers",
    "v_head_dim": "V heads of another size than K heads",
    "per_layer_heads": "head counts that differ by layer",
}
_RECURRENT_NOTE = "recurrent layers hold state blocks in the scheduler; their arithmetic is not run"
DENSE_NOTE = "the sparse indexer is not modelled; attention runs dense, over every key"


def sanitize_name(text: str, fallback: str) -> str:
    """Reduces a file name to the characters that a case id allows."""
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII).strip(".-")[:64] or fallback


@dataclass(frozen=True)
class Layer:
    """An attention layer. `index` counts recurrent layers too."""

    index: int
    attention: Attention
    kv_source: int
    """The index of the layer whose KV cache it reads: its own, unless it shares."""

    @property
    def owns_kv(self) -> bool:
        return self.kv_source == self.index


@dataclass(frozen=True)
class RecurrentLayer:
    index: int
    state: RecurrentState


class Geometry(StrictModel):
    name: Name = "custom"
    description: str = ""
    layer_count: int = Field(ge=1, le=MAX_LAYERS)
    pattern: tuple[LayerKind, ...] = Field(default=("full",), min_length=1, max_length=MAX_LAYERS)
    sliding: Attention | None = None
    full: Attention | None = None
    chunked: Attention | None = define_optional_field()
    latent: LatentAttention | None = define_optional_field()
    recurrent: RecurrentState | None = define_optional_field()
    heads_pattern: HeadCounts | None = define_optional_field()
    """Parallel to `pattern`. An entry other than None overrides that layer's `heads`."""
    kv_heads_pattern: HeadCounts | None = define_optional_field()
    kv_shared_layers: int = Field(default=0, ge=0)
    qkv_norm: bool = False
    causal: bool = True
    max_seq_length: PositiveInt | None = None
    """From sentence_bert_config.json."""
    intended_length: PositiveInt | None = None
    """The length that the architecture is trained for, where that is below `position_limit`."""
    position_limit: PositiveInt | None = None
    notes: tuple[str, ...] = Field(default=(), validate_default=True)
    """The differences between the real model's attention and what the engine runs."""

    @field_validator("notes")
    @classmethod
    def _add_implied_notes(cls, notes: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        latent = info.data.get("latent")
        implied = {
            _RECURRENT_NOTE: info.data.get("recurrent"),
            DENSE_NOTE: latent and latent.indexer_dim,
        }
        return (*notes, *(note for note, holds in implied.items() if holds and note not in notes))

    @model_validator(mode="after")
    def _validate_kinds(self) -> Self:
        for kind in self.pattern:
            if getattr(self, kind) is None:
                raise ValueError(f"pattern has {kind} layers, so `{kind}` must describe them")
        for kind in get_args(AttentionKind):
            shape = getattr(self, kind)
            for key, owner in (("window", "sliding"), ("chunk", "chunked")):
                if shape and (getattr(shape, key) is None) == (kind == owner):
                    problem = "is required" if kind == owner else "must be left out"
                    raise ValueError(f"{kind}.{key} {problem}")
        if set(self.pattern[: self.layer_count]) == {"recurrent"}:
            raise ValueError("every layer is recurrent; at least one attention layer is required")
        if not self.causal and (kinds := {"chunked", "recurrent"}.intersection(self.pattern)):
            raise ValueError(f"causal must be true for a model with {min(kinds)} layers")
        if self.kv_shared_layers and self.layer_count - self.kv_shared_layers < len(self.pattern):
            raise ValueError("kv_shared_layers must leave one whole period unshared")
        return self

    @model_validator(mode="after")
    def _validate_head_patterns(self) -> Self:
        for key in ("heads_pattern", "kv_heads_pattern"):
            counts = getattr(self, key)
            if counts is not None and len(counts) != len(self.pattern):
                raise ValueError(
                    f"{key} has {len(counts)} entries, but pattern has {len(self.pattern)}"
                )
        if self.kv_heads_pattern and self.kv_shared_layers:
            raise ValueError("kv_heads_pattern cannot be combined with kv_shared_layers")
        for index, shape in self._get_period_shapes().items():
            if shape.heads % shape.kv_heads or (shape.kind == "latent" and shape.kv_heads > 1):
                raise ValueError(
                    f"layer {index}: {shape.kind} attention cannot have "
                    f"{shape.heads} heads and {shape.kv_heads} KV heads"
                )
        return self

    @property
    def features(self) -> frozenset[Feature]:
        """What the model requires of an engine, beyond uniform full and sliding layers."""
        used: set[str] = set(self.pattern)
        if self.heads_pattern or self.kv_heads_pattern:
            used.add("per_layer_heads")
        shapes = self._get_period_shapes().values()
        if any(shape.kind != "latent" and shape.value_dim != shape.head_dim for shape in shapes):
            used.add("v_head_dim")
        return frozenset(feature for feature in _FEATURE_DESCRIPTIONS if feature in used)

    def describe_unsupported(self, supported: Collection[Feature]) -> str | None:
        """The skip reason for a component that implements only `supported`, or None."""
        missing = sorted(self.features.difference(supported))
        descriptions = " and ".join(_FEATURE_DESCRIPTIONS[feature] for feature in missing)
        return f"{self.name} has {descriptions}, which is not supported here" if missing else None

    def get_attention_layers(self, choice: LayerChoice = "all", rank_count: int = 1) -> list[Layer]:
        """The selected attention layers, with the heads of one of `rank_count` ranks.

        A period starts where KV sharing does, so that it exercises sharing. An integer `choice`
        counts attention layers.
        """
        layers: list[Layer] = []
        kv_sources: dict[LayerKind, int] = {}
        shapes = self._get_period_shapes()
        sharded = {shape: shape.shard_heads(rank_count) for shape in set(shapes.values())}
        for index in range(self.layer_count):
            if shape := shapes.get(index % len(self.pattern)):
                if index < self.layer_count - self.kv_shared_layers:
                    kv_sources[shape.kind] = index
                layers.append(Layer(index, sharded[shape], kv_sources[shape.kind]))
        if choice == "all":
            return layers
        if choice == "period":
            start = min(kv_sources.values()) if self.kv_shared_layers else 0
            return [layer for layer in layers if start <= layer.index < start + len(self.pattern)]
        if choice > len(layers):
            raise ValueError(f"layers: {self.name} has only {len(layers)} attention layers")
        return layers[:choice]

    def get_recurrent_layers(
        self, choice: LayerChoice = "all", rank_count: int = 1
    ) -> list[RecurrentLayer]:
        """The selected recurrent layers. An integer `choice` ends at its last attention layer."""
        if self.recurrent is None:
            return []
        if isinstance(choice, int):
            end = self.get_attention_layers(choice)[-1].index
        else:
            end = self.layer_count if choice == "all" else min(len(self.pattern), self.layer_count)
        state, period = self.recurrent.shard_heads(rank_count), len(self.pattern)
        indices = (index for index in range(end) if self.pattern[index % period] == "recurrent")
        return [RecurrentLayer(index, state) for index in indices]

    def align_block_size(self, block_size: int, rank_count: int = 1, element_bytes: int = 2) -> int:
        """The least multiple of `block_size` whose attention page holds one recurrent state.

        Servers keep both in one pool of equal pages. `element_bytes` is the KV cache's.
        """
        if self.recurrent is None or "recurrent" not in self.pattern:
            return block_size
        width = max(
            layer.attention.cache_width for layer in self.get_attention_layers("all", rank_count)
        )
        state_bytes = self.recurrent.shard_heads(rank_count).state_bytes
        return block_size * max(-(-state_bytes // (block_size * width * element_bytes)), 1)

    def _get_period_shapes(self) -> dict[int, Attention]:
        """The shape of each attention layer, by its index in `pattern`."""
        shapes = {}
        overrides = {"heads": self.heads_pattern, "kv_heads": self.kv_heads_pattern}
        for index, kind in enumerate(self.pattern):
            if kind != "recurrent":
                shape = getattr(self, kind)
                update = {
                    key: each[index] for key, each in overrides.items() if each and each[index]
                }
                shapes[index] = shape.model_copy(update=update) if update else shape
        return shapes


@cache
def load_presets() -> dict[str, dict[str, Any]]:
    presets = yaml.safe_load(files(__package__).joinpath("presets.yaml").read_bytes())
    return {name: {"name": name, **geometry} for name, geometry in presets.items()}
