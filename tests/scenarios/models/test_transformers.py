"""Compares every known architecture with its config class in transformers."""

import json

import pytest
from transformers import AutoConfig

from stallscope.scenarios.models.architectures import ARCHITECTURES
from stallscope.scenarios.models.config_geometry import build_geometry

# Published with their own code, under the geometry keys of another entry.
REMOTE_CODE_TYPES = {"kimi_k2", "mimo_v2", "minimax_m3", "minimax_m3_vl"}
# Keys that every published config of the class states.
REQUIRED_KEYS = {
    "gpt2": {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 1024},
    "glm4_moe": {"head_dim": 128},
    "mimo_v2_flash": {"sliding_window": 128},
    "kimi_linear": {
        "num_hidden_layers": 4,
        "linear_attn_config": {
            "kda_layers": [1, 2, 3],
            "full_attn_layers": [4],
            "num_heads": 32,
            "head_dim": 128,
        },
    },
}
KINDS = {
    "sliding_attention": "sliding",
    "hybrid_sliding": "sliding",
    "chunked_attention": "chunked",
    "linear_attention": "recurrent",
}
MODEL_TYPES = sorted(ARCHITECTURES.keys() - REMOTE_CODE_TYPES)


def build_both(model_type):
    keys = REQUIRED_KEYS.get(model_type, {})
    reference = AutoConfig.for_model(model_type, **keys)
    return build_geometry({"model_type": model_type, **keys}, "sparse"), reference


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_omitted_keys_take_the_defaults_of_the_class(model_type):
    model, reference = build_both(model_type)
    complete = build_geometry(json.loads(reference.to_json_string(use_diff=False)), "complete")
    assert model.model_dump(exclude={"notes"}) == complete.model_dump(exclude={"notes"})


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_layer_kinds_and_counts_equal_those_of_the_class(model_type):
    model, reference = build_both(model_type)
    kinds = [model.pattern[index % len(model.pattern)] for index in range(model.layer_count)]
    layer_types = getattr(reference, "layer_types", None)
    if ARCHITECTURES[model_type].has_parallel_recurrence:
        assert kinds == ["recurrent", "full"] * reference.num_hidden_layers
    elif layer_types:
        attention = "latent" if getattr(reference, "kv_lora_rank", None) else "full"
        cached_types = [name for name in layer_types if name not in ("mlp", "moe")]
        assert kinds == [KINDS.get(name, attention) for name in cached_types]
    else:
        assert model.layer_count == reference.num_hidden_layers
    assert {layer.attention.heads for layer in model.get_attention_layers()} == {
        reference.num_attention_heads
    }
