"""Builds a geometry from the contents of a config.json or params.json."""

from typing import Any

from stallscope.scenarios.errors import InputError
from stallscope.scenarios.models.architectures import get_architecture
from stallscope.scenarios.models.config_keys import (
    RopeConfig,
    TextConfig,
    normalize_keys,
    reject_unrecognized_keys,
    reject_unsupported_keys,
)
from stallscope.scenarios.models.config_layers import SPARSE_LAYER_TYPES, resolve_layer_kinds
from stallscope.scenarios.models.config_recurrent import read_recurrent_state
from stallscope.scenarios.models.geometry import DENSE_NOTE, Geometry
from stallscope.scenarios.models.shapes import LayerKind
from stallscope.scenarios.strict import validate_input

_TEXT_CONFIG_KEYS = ("text_config", "llm_config", "language_config", "thinker_config")
_HEAD_KEYS = ("heads", "kv_heads")
_SLIDING_KEYS = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
_PER_LAYER_KEYS = (*_SLIDING_KEYS, "sliding_window", "rope_theta", "partial_rotary_factor")
_DEFAULT_ROPE_THETA = 10_000.0


def build_geometry(config: dict[str, Any], source: str, **extra_fields: object) -> Geometry:
    """`extra_fields` are those that the config does not hold, such as `name`."""
    try:
        fields = _ConfigReader(config, source).read_fields()
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None
    return validate_input(Geometry, fields | extra_fields, source)


class _ConfigReader:
    def __init__(self, config: dict[str, Any], source: str) -> None:
        self._model_type, text_config = _find_text_config(config)
        self._source = source
        self._architecture = get_architecture(self._model_type)
        self._notes = list(self._architecture.notes)
        keys = normalize_keys(text_config)
        self._per_layer_values = _extract_per_layer_values(keys)
        if isinstance(block_types := text_config.get("layers_block_type"), list):
            keys.setdefault("num_hidden_layers", len(block_types))
        self._keys = {**self._architecture.defaults, **keys}
        self._config = self._validate_keys(self._keys)

    def read_fields(self) -> dict[str, Any]:
        config, architecture = self._config, self._architecture
        layers = self._read_layers()
        fields: dict[str, Any] = {}
        for kind, shape in layers:
            fields.setdefault(kind, shape)
        period = _find_shortest_period(layers)
        for key in _HEAD_KEYS:
            counts = [
                None if shape.get(key) == fields[kind].get(key) else shape[key]
                for kind, shape in period
            ]
            fields[f"{key}_pattern"] = counts if any(counts) else None
        sparse_layers = set(config.layer_types or ()).intersection(SPARSE_LAYER_TYPES)
        is_sparse = (config.sparse_attention_config or {}).get("use_sparse_attention", True)
        if sparse_layers or config.index_topk or (config.sparse_attention_config and is_sparse):
            self._notes.append(DENSE_NOTE)
        is_causal = architecture.causal and config.is_causal is not False
        return fields | {
            "layer_count": len(layers),
            "pattern": [kind for kind, _ in period],
            "kv_shared_layers": config.num_kv_shared_layers or 0,
            "qkv_norm": architecture.qkv_norm,
            "causal": is_causal and not self._is_made_bidirectional,
            "position_limit": config.max_position_embeddings,
            "intended_length": architecture.intended_length,
            "notes": list(dict.fromkeys(self._notes)),
        }

    @property
    def _is_made_bidirectional(self) -> bool:
        """With "vision", text is still causal."""
        return self._config.use_bidirectional_attention in (True, "all")

    def _validate_keys(self, keys: dict[str, Any]) -> TextConfig:
        reject_unsupported_keys(keys)
        if not self._architecture.is_known:
            ignored = set() if keys.get("layer_types") else {"attention_chunk_size"}
            reject_unrecognized_keys(keys, ignored)
        return validate_input(TextConfig, keys, self._source)

    def _read_layers(self) -> list[tuple[LayerKind, dict[str, Any]]]:
        """The kind and shape of each layer that has a cache."""
        config = self._config
        kinds = resolve_layer_kinds(config, self._architecture)
        for index in config.per_layer_config or ():
            if index not in range(len(kinds)):
                raise ValueError(f"per_layer_config: there is no layer {index}")
        if cacheless_count := kinds.count(None):
            self._notes.append(
                f"{cacheless_count} of {len(kinds)} layers have no self-attention or state; "
                "they are omitted, and layer indices do not count them"
            )
        is_lightning = bool(config.attn_type_list) or self._model_type == "minimax"
        layers: list[tuple[LayerKind, dict[str, Any]]] = []
        first_of_kind: dict[LayerKind, tuple[int, dict[str, Any]]] = {}
        for index, kind in enumerate(kinds):
            if kind == "recurrent" or self._architecture.has_parallel_recurrence:
                layers.append(("recurrent", read_recurrent_state(config, is_lightning)))
            if kind is None or kind == "recurrent":
                continue
            layer_config = self._get_layer_config(index, kind)
            if kind == "sliding" and self._has_window_list and not layer_config.sliding_window:
                kind = "full"
            shape = self._read_attention(layer_config, kind)
            kind = "latent" if layer_config.kv_lora_rank else kind
            first_index, first = first_of_kind.setdefault(kind, (index, shape))
            if keys := [key for key in shape if shape[key] != first[key] and key not in _HEAD_KEYS]:
                raise ValueError(
                    f"{keys[0]}: layer {index} differs from layer {first_index}, and {kind} "
                    "layers may differ only in their head counts"
                )
            layers.append((kind, shape))
        if not first_of_kind:
            raise ValueError("layer_types: the model has no attention layer")
        return layers

    @property
    def _has_window_list(self) -> bool:
        return "sliding_window" in self._per_layer_values

    def _get_layer_config(self, index: int, kind: LayerKind) -> TextConfig:
        config = self._config
        changes: dict[str, Any] = {}
        if kind == "sliding":
            changes = normalize_keys(config.attention_other_setting or {})
            changes = {key: changes.get(key) for key in _SLIDING_KEYS}
            changes = {key: getattr(config, f"swa_{key}") or changes[key] for key in changes}
        # A sparse `per_layer_config` replaces the older `global_*` keys.
        elif kind == "full" and config.per_layer_config is None:
            changes["head_dim"] = config.global_head_dim
            if config.attention_k_eq_v is not False:
                changes["num_key_value_heads"] = config.num_global_key_value_heads
        changes = {key: value for key, value in changes.items() if value}
        changes |= {key: each[index % len(each)] for key, each in self._per_layer_values.items()}
        changes |= normalize_keys((config.per_layer_config or {}).get(index, {}))
        for block in (config.block_configs or ())[index : index + 1]:
            group_size = block.attention.n_heads_in_group or 1
            changes["num_key_value_heads"] = config.num_attention_heads // group_size
        # Cleared, or each layer would validate the entries of all the others again.
        cleared = {"per_layer_config": None, "block_configs": None}
        return self._validate_keys(self._keys | changes | cleared) if changes else config

    def _read_attention(self, config: TextConfig, kind: LayerKind) -> dict[str, Any]:
        heads = config.num_attention_heads
        if config.kv_lora_rank:
            if kind != "full":
                raise ValueError(f"kv_lora_rank: {kind} latent attention is not modelled")
            if config.qk_rope_head_dim is None:
                raise ValueError("qk_rope_head_dim: required with kv_lora_rank")
            return {
                "heads": heads,
                "head_dim": config.kv_lora_rank + config.qk_rope_head_dim,
                "v_head_dim": config.kv_lora_rank,
                "indexer_dim": config.index_head_dim,
                "rope_theta": self._read_rope(config, kind, None)["rope_theta"],
            }
        head_dim = config.head_dim or (config.hidden_size or 0) // heads
        if not head_dim:
            raise ValueError("head_dim: missing, and there is no hidden_size to derive it from")
        if config.query_pre_attn_scalar not in (None, head_dim):
            self._notes.append(
                f"query_pre_attn_scalar {config.query_pre_attn_scalar:g} is not modelled; "
                "logits are scaled by the head size"
            )
        window = config.sliding_window if kind == "sliding" else None
        if window and self._is_made_bidirectional:
            # Such a config gives the whole span, and `window` is the distance to each side.
            window //= 2
        is_multi_query = config.multi_query and not config.new_decoder_architecture
        has_sink_bias = (
            config.add_swa_attention_sink_bias if window else config.add_full_attention_sink_bias
        )
        return {
            "heads": heads,
            "kv_heads": 1 if is_multi_query else config.num_key_value_heads or heads,
            "head_dim": head_dim,
            "v_head_dim": None if config.v_head_dim in (0, head_dim) else config.v_head_dim,
            "window": window,
            "chunk": config.attention_chunk_size if kind == "chunked" else None,
            "k_eq_v": bool(config.attention_k_eq_v) and kind == "full",
            "softcap": config.attn_logit_softcapping or None,
            "sinks": self._architecture.sinks or bool(has_sink_bias),
            **self._read_rope(config, kind, head_dim),
        }

    def _read_rope(
        self, config: TextConfig, kind: LayerKind, head_dim: int | None
    ) -> dict[str, float]:
        """`head_dim` is None for latent attention, whose rotated channels are fixed."""
        parameters = config.rope_parameters or {}
        if not parameters and (kind != "sliding" or self._architecture.scales_sliding_rope):
            parameters = config.rope_scaling or {}
        if parameters.keys() & {"full_attention", "sliding_attention"}:
            parameters = parameters.get(f"{kind}_attention") or {}
        rope = validate_input(RopeConfig, parameters, f"{self._source}: rope_parameters")
        local_theta = config.rope_local_base_freq if kind == "sliding" else None
        theta = rope.rope_theta or local_theta or config.rope_theta or _DEFAULT_ROPE_THETA
        rotary_fraction = head_dim and config.rotary_dim and config.rotary_dim / head_dim
        fraction = (
            rope.partial_rotary_factor or config.partial_rotary_factor or rotary_fraction or 1
        )
        if rope.rope_type == "proportional" and rope.factor in (None, 1):
            return {"rope_theta": theta, "rope_fraction": fraction}
        if fraction != 1 and head_dim:
            self._notes.append(f"partial RoPE ({fraction:g}) is not modelled; all channels rotate")
        if rope.rope_type != "default":
            self._notes.append(
                f"RoPE scaling {rope.rope_type[:40]!r} is not modelled; "
                "plain RoPE runs in its place"
            )
        return {"rope_theta": theta, "rope_fraction": 1}


def _find_text_config(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The text model's type and keys."""
    model_type = config.get("model_type")
    while nested := [config[key] for key in _TEXT_CONFIG_KEYS if isinstance(config.get(key), dict)]:
        config = nested[0]
        model_type = config.get("model_type") or model_type
    if "patch_size" in config and "num_channels" in config and "vocab_size" not in config:
        raise ValueError("patch_size: this is an image encoder, not a text model")
    return str(model_type or "").strip().lower(), config


def _extract_per_layer_values(keys: dict[str, Any]) -> dict[str, list[Any]]:
    """Replaces each list of per-layer values in `keys` with one entry, and returns the lists.

    A list that is shorter than the model repeats.
    """
    lists = {}
    for key in _PER_LAYER_KEYS:
        values = keys.pop(f"{key}_per_layer", None) or keys.get(key)
        if isinstance(values, list) and values:
            lists[key] = values
            keys[key] = next(filter(None, values), None)
    return lists


def _find_shortest_period[T](items: list[T]) -> list[T]:
    """The last repetition may be incomplete."""
    return next(items[:size] for size in range(1, len(items) + 1) if items[size:] == items[:-size])
