"""What a config omits: its class's defaults, and the properties that only its code shows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Architecture:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Values of the keys that a config omits, as in the transformers config class."""
    is_known: bool = True
    """If false, an unrecognised key that resembles attention geometry is refused."""
    causal: bool = True
    qkv_norm: bool = False
    sinks: bool = False
    starts_with_full_layers: bool = False
    """As many as `max_window_layers`, a key that other classes carry and ignore."""
    ends_with_full_layer: bool = False
    has_chunked_layers: bool = False
    has_parallel_recurrence: bool = False
    """Every layer runs attention and Mamba side by side."""
    attentions_per_layer: int = 1
    scales_sliding_rope: bool = True
    intended_length: int | None = None
    notes: tuple[str, ...] = ()

    @property
    def reads_sliding_window(self) -> bool:
        """A known class that does not declare the key ignores it."""
        return not self.is_known or "sliding_window" in self.defaults


def _define_sizes(
    layers: int,
    hidden: int,
    heads: int,
    kv_heads: int | None,
    head_dim: int | None,
    positions: int,
    **others: Any,
) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": positions,
        **others,
    }


def _define_latent(
    layers: int, hidden: int, heads: int, positions: int, **others: Any
) -> Architecture:
    sizes = _define_sizes(layers, hidden, heads, None, None, positions)
    return Architecture(sizes | {"kv_lora_rank": 512, "qk_rope_head_dim": 64} | others)


def _define_window(window: int, period: int) -> dict[str, Any]:
    return {"sliding_window": window, "sliding_window_pattern": period}


_QK_NORM = ("the RMS norm on Q and K is not modelled",)
_NO_ROPE = ("layers without RoPE are not modelled; plain RoPE runs on every layer",)
_NO_WINDOW = {"sliding_window": None}
_QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN_VL = Architecture(
    _define_sizes(80, 8192, 64, 8, None, 32_768, rope_theta=1e6, max_window_layers=80)
    | _QWEN_WINDOW,
    starts_with_full_layers=True,
)
_GATED_DELTA = {
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "partial_rotary_factor": 0.25,
}
_MAMBA_2 = {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256}
_GEMMA_THETAS = {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
_GEMMA_4 = {**_define_window(512, 6), **_GEMMA_THETAS, "global_head_dim": 512}
_GEMMA_4_ROPE = {
    "sliding_attention": {},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
}
_ENCODER = Architecture(
    _define_sizes(12, 768, 12, None, None, 512),
    causal=False,
    notes=("learned positions are not modelled; plain RoPE runs in their place",),
)
_DEEPSEEK_V3 = _define_latent(61, 7168, 128, 4096)
_MIMO_V2 = Architecture(
    _define_sizes(48, 4096, 64, 4, 192, 131_072, v_head_dim=128, sliding_window=128)
    | {"swa_num_key_value_heads": 8, "rope_theta": 5e6, "rope_local_base_freq": 1e4}
    | {"hybrid_layer_pattern": [int(index > 0 and index % 6 != 5) for index in range(48)]}
    | {"add_swa_attention_sink_bias": True, "partial_rotary_factor": 0.334}
)
_MINIMAX_M3 = Architecture(
    _define_sizes(60, 6144, 64, 4, 128, 524_288, rope_theta=5e6), notes=_QK_NORM
)

ARCHITECTURES = {
    "llama": Architecture(_define_sizes(32, 4096, 32, None, None, 2048)),
    "llama4_text": Architecture(
        _define_sizes(48, 5120, 40, 8, 128, 131_072, rope_theta=5e5, attention_chunk_size=8192),
        has_chunked_layers=True,
        notes=_QK_NORM + _NO_ROPE,
    ),
    "mistral": Architecture(_define_sizes(32, 4096, 32, 8, None, 131_072, sliding_window=4096)),
    "mixtral": Architecture(
        _define_sizes(32, 4096, 32, 8, None, 131_072, rope_theta=1e6) | _NO_WINDOW
    ),
    "phi3": Architecture(_define_sizes(32, 3072, 32, None, None, 4096) | _NO_WINDOW),
    "qwen2": Architecture(
        _define_sizes(32, 4096, 32, 32, None, 32_768, max_window_layers=28) | _QWEN_WINDOW,
        starts_with_full_layers=True,
    ),
    "qwen2_vl_text": _QWEN_VL,
    "qwen2_5_vl_text": _QWEN_VL,
    "qwen3": Architecture(
        _define_sizes(32, 4096, 32, 32, 128, 32_768, max_window_layers=28) | _QWEN_WINDOW,
        starts_with_full_layers=True,
        notes=_QK_NORM,
    ),
    "qwen3_moe": Architecture(
        _define_sizes(24, 2048, 32, 4, None, 32_768) | _QWEN_WINDOW, notes=_QK_NORM
    ),
    "qwen3_vl_text": Architecture(
        _define_sizes(32, 4096, 32, 32, 128, 128_000, rope_theta=5e5), notes=_QK_NORM
    ),
    "qwen3_vl_moe_text": Architecture(
        _define_sizes(24, 2048, 16, 16, None, 128_000, rope_theta=5e5), notes=_QK_NORM
    ),
    "qwen3_next": Architecture(
        _define_sizes(48, 2048, 16, 2, 256, 32_768) | _GATED_DELTA, notes=_QK_NORM
    ),
    "qwen3_5_text": Architecture(
        _define_sizes(32, 4096, 16, 4, 256, 32_768) | _GATED_DELTA, notes=_QK_NORM
    ),
    "qwen3_5_moe_text": Architecture(
        _define_sizes(40, 2048, 16, 2, 256, 32_768) | _GATED_DELTA, notes=_QK_NORM
    ),
    "gpt_oss": Architecture(
        _define_sizes(36, 2880, 64, 8, 64, 131_072, rope_theta=150_000)
        | _define_window(128, 2)
        | {"rope_scaling": {"rope_type": "yarn"}},
        sinks=True,
    ),
    "gemma": Architecture(_define_sizes(28, 3072, 16, 16, 256, 8192)),
    "gemma2": Architecture(
        _define_sizes(26, 2304, 8, 4, 256, 8192)
        | _define_window(4096, 2)
        | {"query_pre_attn_scalar": 256, "attn_logit_softcapping": 50.0}
    ),
    "gemma3_text": Architecture(
        _define_sizes(26, 2304, 8, 4, 256, 131_072, query_pre_attn_scalar=256)
        | _define_window(4096, 6)
        | _GEMMA_THETAS,
        scales_sliding_rope=False,
        notes=_QK_NORM,
    ),
    "gemma3n_text": Architecture(
        _define_sizes(35, 2048, 8, 2, 256, 32_768, num_kv_shared_layers=15)
        | _define_window(512, 5)
        | _GEMMA_THETAS,
        qkv_norm=True,
    ),
    "gemma4_text": Architecture(
        _define_sizes(30, 2304, 8, 4, 256, 131_072)
        | _GEMMA_4
        | {"attention_k_eq_v": False, "rope_parameters": _GEMMA_4_ROPE},
        qkv_norm=True,
        ends_with_full_layer=True,
    ),
    "embedding_gemma2_text": Architecture(
        _define_sizes(24, 512, 4, 2, 256, 262_144, num_global_key_value_heads=1) | _GEMMA_4,
        causal=False,
        qkv_norm=True,
        ends_with_full_layer=True,
        intended_length=8192,
    ),
    "cohere2": Architecture(
        _define_sizes(40, 8192, 64, None, None, 8192) | _define_window(4096, 4), notes=_NO_ROPE
    ),
    "olmo3": Architecture(
        _define_sizes(32, 4096, 32, None, None, 2048, rope_theta=5e5) | _define_window(4096, 4),
        scales_sliding_rope=False,
        notes=_QK_NORM,
    ),
    "exaone4": Architecture(
        _define_sizes(32, 4096, 32, 32, None, 2048) | _define_window(4096, 4), notes=_QK_NORM
    ),
    "falcon": Architecture(_define_sizes(32, 4544, 71, None, None, 2048, multi_query=True)),
    "glm4_moe": Architecture(
        _define_sizes(46, 4096, 96, 8, None, 131_072, partial_rotary_factor=0.5)
    ),
    "deepseek_v2": _define_latent(32, 4096, 32, 2048),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "deepseek_v32": _define_latent(61, 7168, 128, 163_840, index_head_dim=128),
    "glm4_moe_lite": _define_latent(47, 2048, 20, 202_752),
    "glm_moe_dsa": _define_latent(78, 6144, 64, 202_752, index_head_dim=128),
    "minicpm3": _define_latent(62, 2560, 40, 32_768, kv_lora_rank=256, qk_rope_head_dim=32),
    "kimi_linear": replace(
        _define_latent(27, 2304, 32, 1_048_576, mamba_ssm_dtype="float32"), notes=_NO_ROPE
    ),
    "longcat_flash": replace(
        _define_latent(28, 6144, 64, 131_072, rope_theta=1e7), attentions_per_layer=2
    ),
    "minimax_m2": Architecture(
        _define_sizes(62, 3072, 48, 8, 128, 196_608, rope_theta=5e6), notes=_QK_NORM
    ),
    "minimax_m3": _MINIMAX_M3,
    "minimax_m3_vl": _MINIMAX_M3,
    "minimax_m3_vl_text": _MINIMAX_M3,
    "mimo_v2_flash": _MIMO_V2,
    "mimo_v2": _MIMO_V2,
    "inkling_text": Architecture(
        _define_sizes(66, 6144, 64, 8, 128, 131_072, swa_num_attention_heads=64)
        | {"swa_num_key_value_heads": 16, "swa_head_dim": 128}
        | _define_window(512, 6),
        notes=("the short convolutions and relative position biases are not modelled",),
    ),
    "nemotron_h": Architecture(
        _define_sizes(4, 4096, 32, 8, 128, 4096, hybrid_override_pattern="ME*-")
        | {"mamba_n_heads": 128, "mamba_d_head": 64, "mamba_n_groups": 8, "mamba_d_state": 128}
        | {"mamba_ssm_dtype": "float32"},
        notes=_NO_ROPE,
    ),
    "jamba": Architecture(
        _define_sizes(32, 4096, 32, 8, None, 262_144, mamba_d_state=16)
        | {"attn_layer_period": 8, "attn_layer_offset": 4},
        notes=_NO_ROPE,
    ),
    "falcon_h1": Architecture(
        _define_sizes(32, 4096, 32, 8, None, 8192, mamba_d_ssm=1024) | _MAMBA_2,
        has_parallel_recurrence=True,
        notes=("each layer is listed as two: its recurrent part, then its attention part",),
    ),
    "bert": _ENCODER,
    "roberta": _ENCODER,
    "xlm-roberta": _ENCODER,
    "gpt2": replace(_ENCODER, defaults={}, causal=True),
}


def get_architecture(model_type: str) -> Architecture:
    """A multimodal config's type is its text model's without the `_text` suffix."""
    known = ARCHITECTURES.get(model_type) or ARCHITECTURES.get(f"{model_type}_text")
    subject = f"model_type {model_type[:40]!r} is not known" if model_type else "no model_type"
    return known or Architecture(
        is_known=False,
        notes=(
            f"{subject}, so only the standard keys are read; where they are absent, the model is "
            "assumed to be causal, with plain RoPE, as many KV heads as heads, and any window on "
            "every layer",
        ),
    )
