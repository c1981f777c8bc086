"""Determines the kind of each layer from the conventions that configs use for it."""

from collections.abc import Mapping, Sequence
from typing import Any

from stallscope.scenarios.models.architectures import Architecture
from stallscope.scenarios.models.config_keys import TextConfig
from stallscope.scenarios.models.shapes import LayerKind

OptionalKind = LayerKind | None
"""None is a layer without a cache: feed-forward only, or cross-attention to images."""

SPARSE_LAYER_TYPES = ("indexed_attention", "deepseek_sparse_attention", "minimax_m3_sparse")
_LAYER_TYPES: dict[str, OptionalKind] = {
    **dict.fromkeys(("full_attention", "attention", *SPARSE_LAYER_TYPES), "full"),
    **dict.fromkeys(("linear_attention", "mamba", "conv"), "recurrent"),
    **dict.fromkeys(("mlp", "moe"), None),
    "sliding_attention": "sliding",
    "chunked_attention": "chunked",
}
_CONVOLVED_LAYER_TYPES: dict[str, OptionalKind] = {"hybrid": "full", "hybrid_sliding": "sliding"}
_CODES: dict[str, Mapping[Any, OptionalKind]] = {
    "hybrid_override_pattern": {"M": "recurrent", "*": "full", "-": None, "E": None},
    "hybrid_layer_pattern": {0: "full", 1: "sliding"},
    "attn_type_list": {0: "recurrent", 1: "full"},
}
_RECURRENT_STATE_KEYS = ("mamba_d_state", "linear_num_value_heads", "linear_num_heads")
_SHAPE_KEYS = ("num_attention_heads", "num_key_value_heads", "head_dim")


def resolve_layer_kinds(config: TextConfig, architecture: Architecture) -> list[OptionalKind]:
    """One entry for each layer. Latent layers are reported as `full`."""
    kinds = _read_listed_kinds(config, architecture)
    if kinds is None:
        _reject_unplaced_layers(config, architecture)
        indices = range(config.num_hidden_layers * architecture.attentions_per_layer)
        kinds = [_infer_kind(config, architecture, index) for index in indices]
    if architecture.ends_with_full_layer:
        kinds[-1] = "full"
    cacheless = set(config.cross_attention_layers or ())
    for index, block in enumerate(config.block_configs or ()):
        if block.attention.no_op or block.attention.replace_with_linear:
            cacheless.add(index)
    return [None if index in cacheless else kind for index, kind in enumerate(kinds)]


def _read_listed_kinds(config: TextConfig, architecture: Architecture) -> list[OptionalKind] | None:
    # Elsewhere, `hybrid` means attention and Mamba in one layer.
    is_convolved = architecture.is_known and "swa_head_dim" in architecture.defaults
    layer_types = _LAYER_TYPES | _CONVOLVED_LAYER_TYPES if is_convolved else _LAYER_TYPES
    if architecture.has_parallel_recurrence:
        return None
    for key, codes in {"layer_types": layer_types, **_CODES}.items():
        if (entries := getattr(config, key)) is None:
            continue
        kinds = _decode_entries(key, entries, codes)
        layer_count = config.num_hidden_layers
        # Some lists also cover the layers that only speculative decoding runs.
        if len(kinds) not in (layer_count, layer_count + (config.num_nextn_predict_layers or 0)):
            raise ValueError(
                f"{key} lists {len(kinds)} layers, but num_hidden_layers is {layer_count}"
            )
        return kinds[:layer_count]
    return None


def _decode_entries(
    key: str, entries: Sequence[object], codes: Mapping[Any, OptionalKind]
) -> list[OptionalKind]:
    for entry in entries:
        if entry not in codes:
            raise ValueError(f"{key}: {str(entry)[:40]!r} layers are not modelled")
    return [codes[entry] for entry in entries]


def _reject_unplaced_layers(config: TextConfig, architecture: Architecture) -> None:
    """Refuses a config that describes a second kind of layer without saying which layers."""
    if architecture.has_parallel_recurrence:
        return
    places_recurrent = (
        config.linear_attn_config
        or config.full_attention_interval
        or config.attn_layer_period
        or config.attn_layer_indices is not None
    )
    unplaced = [] if places_recurrent else [*_RECURRENT_STATE_KEYS, "conv_L_cache"]
    if config.local_layer_ids is None and not config.sliding_window_pattern:
        # SGLang copies the common sizes into the sliding keys of every config.
        unplaced += [
            f"swa_{key}"
            for key in _SHAPE_KEYS
            if getattr(config, f"swa_{key}") != getattr(config, key)
        ]
        unplaced += ["global_head_dim", "attention_other_setting"]
        if not architecture.is_known and config.sliding_window and config.use_sliding_window:
            unplaced.append("max_window_layers")
    for key in unplaced:
        if getattr(config, key):
            raise ValueError(f"{key}: the layers that it applies to are not known; add layer_types")


def _infer_kind(config: TextConfig, architecture: Architecture, index: int) -> OptionalKind:
    if _is_recurrent(config, index):
        return "recurrent"
    if architecture.has_chunked_layers and config.attention_chunk_size:
        # An entry of 1 in `no_rope_layers` means that the layer does use RoPE.
        flags = config.no_rope_layers or [1] * (config.no_rope_layer_interval - 1) + [0]
        return "chunked" if flags[index % len(flags)] else "full"
    has_window = config.sliding_window and config.use_sliding_window
    if not (has_window and architecture.reads_sliding_window):
        return "full"
    if config.local_layer_ids is not None:
        return "sliding" if index in config.local_layer_ids else "full"
    if pattern := config.sliding_window_pattern:
        if isinstance(pattern, int):
            return "sliding" if (index + 1) % pattern else "full"
        entry = pattern[index % len(pattern)]
        return _decode_entries("sliding_window_pattern", entry, {"L": "sliding", "G": "full"})[0]
    full_layer_count = config.max_window_layers if architecture.starts_with_full_layers else 0
    return "sliding" if index >= (full_layer_count or 0) else "full"


def _is_recurrent(config: TextConfig, index: int) -> bool:
    if config.linear_attn_config:
        return index + 1 in config.linear_attn_config.kda_layers
    if config.attn_layer_indices is not None:
        return index not in config.attn_layer_indices
    if config.attn_layer_period:
        return index % config.attn_layer_period != config.attn_layer_offset
    interval = config.full_attention_interval
    return bool(interval and (index + 1) % interval)
