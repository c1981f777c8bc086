"""The keys of a text model's config that determine its geometry, and their other spellings."""

import re
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

from stallscope.scenarios.models.geometry import MAX_LAYERS

# Accepts 32, 32.0 and "32". A boolean becomes text, which is not a valid integer.
Integer = Annotated[
    int, BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)
]
Count = Annotated[Integer, Field(ge=1)]
Size = Annotated[Integer, Field(ge=0)]
Keyword = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]

# The first spelling that a config has is used, where it lacks the standard key.
_ALIASES = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers", "num_transformer_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "num_query_heads"),
    "num_key_value_heads": (
        *("n_kv_heads", "num_kv_heads", "kv_n_heads", "n_head_kv"),
        *("multi_query_group_num", "num_attention_groups", "num_query_groups"),
    ),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "hidden_size": ("n_embd", "n_embed", "d_model", "dim", "model_dim"),
    "max_position_embeddings": (
        *("n_positions", "max_seq_len", "max_sequence_length", "max_context_length"),
        *("seq_length", "model_max_length"),
    ),
    "layer_types": ("layers_block_type",),
    "sliding_window": ("interleaved_sliding_window", "sliding_window_size"),
    "sliding_window_pattern": ("_sliding_window_pattern",),
    "swa_num_attention_heads": ("num_sliding_attention_heads",),
    "rope_theta": ("rotary_emb_base", "rope_freq_constant"),
    "rope_local_base_freq": ("swa_rope_theta",),
    "partial_rotary_factor": ("rotary_pct", "partial_rotary_factors"),
    "is_causal": ("causal",),
    "attn_layer_indices": ("full_attn_idxs",),
    "mamba_n_heads": ("mamba_num_heads",),
    "mamba_d_head": ("mamba_head_dim",),
    "mamba_d_state": ("ssm_state_size",),
    "mamba_n_groups": ("n_groups",),
    "mamba_d_conv": ("conv_kernel",),
    "mamba_ssm_dtype": ("mamba_ssm_cache_dtype",),
}
_UNSUPPORTED_FEATURES = {
    "compressed long-range attention": ("compress_ratios", "compress_rates"),
    "cross-attention to an encoder": ("is_encoder_decoder",),
    "layers with skipped components": ("skip",),
}
_GEOMETRY_KEY = re.compile(
    r"attn|attention|window|mamba|recurren|hybrid|sparse|compress|lora_rank|block_(type|config)"
    r"|layers?_(type|id|ind|pattern|config|group)|state_size|(^|_)(heads?|kvs?|swa|sliding|local"
    r"|global|ssm|linear|conv|index|indexer|chunk|mla|kda|loops?|ut_steps|multi_query)(_|$)"
)
# Keys that match `_GEOMETRY_KEY`, but change neither a cache's shape nor the keys attended to.
_NEUTRAL_KEY = re.compile(
    r"drop|bias|norm|scal|multiplier|gat(e|ing)|impl|flash|fp32|dtype|output_|_factor|_act$|init"
    r"|temperature|logn|clip|expert|moe|mlp|ffn|feed_forward|router|sparse_step|mtp|nextn|vision|visual"
    r"|audio|image|video|^mm_|token|(lm|rm|pruned|output)_heads?|rope_interleave|kernels"
    r"|quant|^(q_lora_rank|qk_nope_head_dim|qk_head_dim|mamba_chunk_size|mamba_dt_\w+|use_mla)$"
)


def normalize_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Renames every alias to its standard key, and lifts the keys of `attn_config`."""
    normalized = dict(config)
    if isinstance(normalized.get("attn_config"), dict):
        normalized = normalized.pop("attn_config") | normalized
        attention_type = normalized.pop("attn_type", None)
        if attention_type == "multiquery_attention":
            normalized["multi_query"] = True
    if normalized.pop("multi_query_attention", None) is False:
        normalized.pop("multi_query_group_num", None)
    for key, aliases in _ALIASES.items():
        for alias in aliases:
            value = normalized.pop(alias, None)
            if normalized.get(key) is None and value is not None:
                normalized[key] = value
    return normalized


def reject_unsupported_keys(config: dict[str, Any]) -> None:
    for feature, keys in _UNSUPPORTED_FEATURES.items():
        for key in keys:
            if config.get(key):
                raise ValueError(f"{key}: this model uses {feature}, which is not modelled")


def reject_unrecognized_keys(config: dict[str, Any], ignored: set[str]) -> None:
    """Refuses a key that is set, resembles attention geometry, and is unread or `ignored`."""
    for key, value in config.items():
        name = key.lower().replace(".", "_")
        is_unread = key not in TextConfig.model_fields or key in ignored
        if value and is_unread and _GEOMETRY_KEY.search(name) and not _NEUTRAL_KEY.search(name):
            raise ValueError(
                f"{key[:60]}: this key may change the attention geometry, and its meaning in "
                "this architecture is not known; write the geometry in a scenario file instead"
            )


class _ConfigKeys(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class RopeConfig(_ConfigKeys):
    rope_type: Keyword = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: float | None = None
    partial_rotary_factor: float | None = None
    factor: float | None = None


class DeltaAttentionConfig(_ConfigKeys):
    kda_layers: list[int]
    """Counted from 1."""
    num_heads: Count
    head_dim: Count
    short_conv_kernel_size: Count = 4


class BlockAttentionConfig(_ConfigKeys):
    n_heads_in_group: Count | None = None
    no_op: bool = False
    replace_with_linear: bool = False
    window_length: None = None


class BlockConfig(_ConfigKeys):
    attention: BlockAttentionConfig


class TextConfig(_ConfigKeys):
    num_hidden_layers: Count = Field(le=MAX_LAYERS)
    num_attention_heads: Count
    hidden_size: Count | None = None
    max_position_embeddings: Count | None = None
    num_key_value_heads: Count | None = None
    multi_query: bool | None = None
    new_decoder_architecture: bool | None = None
    head_dim: Count | None = None
    v_head_dim: Size | None = None
    use_bidirectional_attention: bool | Literal["all", "vision"] | None = None
    is_causal: bool | None = None

    # The kind of each layer.
    layer_types: list[Keyword] | None = Field(default=None, max_length=MAX_LAYERS)
    num_nextn_predict_layers: Size | None = None
    hybrid_override_pattern: str | None = Field(default=None, max_length=MAX_LAYERS)
    hybrid_layer_pattern: list[int] | None = None
    attn_type_list: list[int] | None = None
    local_layer_ids: list[int] | None = None
    attn_layer_indices: list[int] | None = None
    attn_layer_period: Count | None = None
    attn_layer_offset: Size = 0
    full_attention_interval: Count | None = None
    cross_attention_layers: list[int] | None = None
    block_configs: list[BlockConfig] | None = Field(default=None, max_length=MAX_LAYERS)
    sliding_window: Size | None = None
    sliding_window_pattern: Count | str | None = Field(default=None, union_mode="left_to_right")
    use_sliding_window: bool | None = True
    max_window_layers: int | None = None
    attention_chunk_size: Count | None = None
    no_rope_layers: list[int] | None = None
    no_rope_layer_interval: Count = 4

    # Layers with a shape of their own.
    per_layer_config: dict[int, dict[str, Any]] | None = None
    global_head_dim: Count | None = None
    num_global_key_value_heads: Count | None = None
    swa_num_attention_heads: Count | None = None
    swa_num_key_value_heads: Count | None = None
    swa_head_dim: Count | None = None
    swa_v_head_dim: Count | None = None
    attention_other_setting: dict[str, Any] | None = None
    attention_k_eq_v: bool | None = None
    num_kv_shared_layers: int | None = None

    # Latent and sparse attention.
    kv_lora_rank: Size | None = None
    qk_rope_head_dim: Size | None = None
    index_head_dim: Count | None = None
    index_n_heads: Count | None = None
    index_topk: Count | None = None
    sparse_attention_config: dict[str, Any] | None = None

    # Recurrent state.
    linear_attn_config: DeltaAttentionConfig | None = None
    linear_num_heads: Count | None = None
    linear_head_dim: Count | None = None
    linear_num_key_heads: Count | None = None
    linear_num_value_heads: Count | None = None
    linear_key_head_dim: Count | None = None
    linear_value_head_dim: Count | None = None
    linear_conv_kernel_dim: Count = 4
    mamba_d_state: Count | None = None
    mamba_d_ssm: Count | None = None
    mamba_n_heads: Count | None = None
    mamba_d_head: Count | Literal["auto"] | None = None
    mamba_n_groups: Count = 1
    mamba_d_conv: Count = 4
    mamba_expand: float = 2
    mamba_ssm_dtype: Keyword | None = None
    conv_L_cache: Count | None = None

    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float | None = None
    rope_local_base_freq: float | None = None
    partial_rotary_factor: float | None = None
    rotary_dim: Count | None = None
    attn_logit_softcapping: float | None = None
    query_pre_attn_scalar: float | None = None
    add_swa_attention_sink_bias: bool | None = None
    add_full_attention_sink_bias: bool | None = None
