from collections import Counter
from pathlib import Path

import pytest

from stallscope.scenarios.errors import InputError
from stallscope.scenarios.models.config_geometry import build_geometry
from stallscope.scenarios.models.shapes import Attention
from stallscope.scenarios.models.source import load_model

CONFIGS = Path(__file__).parent / "configs"
UNKNOWN_SIZES = {"n_layer": 3, "n_head": 4, "num_key_value_heads": 2, "head_dim": 64}


def load_published(name):
    return load_model(str(CONFIGS / f"{name}.json"))


def read_config(model_type, **keys):
    return build_geometry({"model_type": model_type, **keys}, "config.json")


def list_windows(model):
    return [layer.attention.window for layer in model.get_attention_layers()]


@pytest.mark.parametrize(
    ("preset", "config"),
    [
        ("gemma-4-31b", "gemma-4-31B-it"),
        ("gemma-4-26b-a4b", "gemma-4-26B-A4B"),
        ("gemma-4-e4b", "gemma-4-E4B-it"),
        ("embeddinggemma-2", "embeddinggemma-2"),
        ("llama-3.1-8b", "llama-3.1-8B"),
        ("gpt-oss-20b", "gpt-oss-20b"),
        ("deepseek-v3", "deepseek-v3"),
        ("qwen3.5-27b", "qwen3.5-27B"),
        ("llama-4-scout", "llama-4-scout"),
    ],
)
def test_presets_agree_with_the_published_configs(preset, config):
    labels = {"name", "description"}
    expected = load_published(config).model_dump(exclude=labels)
    assert load_model(preset).model_dump(exclude=labels) == expected


def test_gemma_2_alternates_by_class_default():
    model = load_published("gemma-2-9b")
    assert list_windows(model) == [4096, None] * 21
    assert model.full == Attention(heads=16, kv_heads=8, head_dim=256, softcap=50)
    assert model.notes == ()


def test_gemma_3_takes_its_pattern_thetas_and_length_from_class_defaults():
    model = load_published("gemma-3-27b")
    assert list_windows(model) == ([1024] * 5 + [None]) * 10 + [1024] * 2
    assert model.sliding == Attention(heads=32, kv_heads=16, head_dim=128, window=1024)
    assert (model.full.rope_theta, model.position_limit) == (1e6, 131_072)
    for omission in ("RoPE scaling 'linear'", "query_pre_attn_scalar 168", "norm on Q and K"):
        assert sum(omission in note for note in model.notes) == 1


def test_qwen_3():
    model = load_published("qwen3-8B")
    assert list_windows(model) == [None] * 36
    assert model.full == Attention(heads=32, kv_heads=8, head_dim=128, rope_theta=1e6)


@pytest.mark.parametrize(
    ("config", "expected", "state_bytes"),
    [
        ("deepseek-v3.2", {("latent", 128, 1, 576, 512): 61}, []),
        ("kimi-k3", {("latent", 96, 1, 576, 512): 24}, [6_512_640] * 69),
        ("qwen3-next-80B-A3B", {("full", 16, 2, 256, 256): 12}, [1_097_728] * 36),
        ("nemotron-3-nano", {("full", 32, 2, 128, 128): 6}, [2_134_016] * 23),
        ("mimo-v2-flash", {("full", 64, 4, 192, 128): 9, ("sliding", 64, 8, 192, 128): 39}, []),
        ("minimax-m2.5", {("full", 48, 8, 128, 128): 62}, []),
        ("minimax-m3", {("full", 64, 4, 128, 128): 60}, []),
        ("chatglm3-6b", {("full", 32, 2, 128, 128): 28}, []),
    ],
)
def test_layer_shapes_of_published_models(config, expected, state_bytes):
    model = load_published(config)
    shapes = (layer.attention for layer in model.get_attention_layers())
    assert (
        Counter((s.kind, s.heads, s.kv_heads, s.head_dim, s.value_dim) for s in shapes) == expected
    )
    assert [layer.state.state_bytes for layer in model.get_recurrent_layers()] == state_bytes
    is_sparse = config in ("deepseek-v3.2", "minimax-m3")
    assert sum("runs dense" in note for note in model.notes) == is_sparse


def test_compressed_attention_is_refused():
    with pytest.raises(InputError, match=r"compress_ratios: .* is not modelled"):
        load_published("deepseek-v4-flash")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"num_attention_heads_per_layer": [4, 8, 8]}, [(4, 2), (8, 2), (8, 2)]),
        ({"num_key_value_heads": [1, 2, 4]}, [(4, 1), (4, 2), (4, 4)]),
        ({"per_layer_config": {"1": {"num_key_value_heads": 1}}}, [(4, 2), (4, 1), (4, 2)]),
        ({"multi_query": True}, [(4, 1)] * 3),
        (
            {"local_layer_ids": [1], "sliding_window_size": 64, "swa_num_key_value_heads": 4},
            [(4, 2), (4, 4), (4, 2)],
        ),
        (
            {
                "block_configs": [
                    {"attention": {"n_heads_in_group": 4}},
                    {"attention": {"no_op": True}},
                    {"attention": {"n_heads_in_group": 1}},
                ]
            },
            [(4, 1), (4, 4)],
        ),
    ],
)
def test_head_counts_that_differ_by_layer(keys, expected):
    model = read_config("novel", **UNKNOWN_SIZES | keys)
    assert [
        (each.attention.heads, each.attention.kv_heads) for each in model.get_attention_layers()
    ] == expected


@pytest.mark.parametrize(
    "keys",
    [
        {"global_attn_every_n_layers": 4},
        {"local_attention": 128},
        {"attention_chunk_size": 8192},
        {"blocksparse_block_size": 64},
        {"layer_group_size": 8},
        {"attn_config": {"kv_sharing_map": [0, 0, 2]}},
        {"mamba_d_state": 16},
        {"swa_head_dim": 32, "sliding_window": 64},
        {"max_window_layers": 2, "sliding_window": 64},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_an_unknown_architecture_refuses_a_geometry_key_that_is_not_understood(keys):
    key = next(iter(keys.get("attn_config", keys)))
    with pytest.raises(InputError, match=f"^config.json: {key}: "):
        read_config("novel", **UNKNOWN_SIZES | keys)


def test_sliding_keys_that_repeat_the_common_sizes_are_neutral():
    copies = {"swa_head_dim": 64, "swa_v_head_dim": 64, "swa_num_key_value_heads": 2}
    assert read_config("llama", **UNKNOWN_SIZES | copies) == read_config("llama", **UNKNOWN_SIZES)


def test_an_unknown_architecture_ignores_neutral_and_unset_keys():
    keys = {"attention_dropout": 0.1, "num_local_experts": 8, "local_attention": None}
    assert read_config("novel", **UNKNOWN_SIZES | keys) == read_config("novel", **UNKNOWN_SIZES)


def test_both_per_layer_forms_agree():
    shared = {"num_hidden_layers": 6, "attention_k_eq_v": True}
    from_global_keys = read_config(
        "gemma4_text", **shared, global_head_dim=128, num_global_key_value_heads=1
    )
    sparse = {"05": {"head_dim": 128, "num_key_value_heads": 1}}
    assert read_config("gemma4_text", **shared, per_layer_config=sparse) == from_global_keys
    assert (from_global_keys.full.head_dim, from_global_keys.full.kv_heads) == (128, 1)


def test_global_kv_heads_apply_only_where_k_is_v():
    assert read_config("gemma4_text", num_global_key_value_heads=1).full.kv_heads == 4


@pytest.mark.parametrize(
    ("model_type", "keys", "expected"),
    [
        ("mistral", {}, [4096] * 3),
        ("mistral", {"sliding_window": None}, [None] * 3),
        ("qwen2", {"sliding_window": 512, "max_window_layers": 1}, [None] * 3),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, [None, 4096, 4096]),
        ("qwen3_moe", {"use_sliding_window": True, "max_window_layers": 1}, [4096] * 3),
        ("llama", {"sliding_window": 512}, [None] * 3),
        ("mistral", {"sliding_window": [None, 512]}, [None, 512, None]),
        ("exaone4", {"sliding_window_pattern": "LG"}, [4096, None, 4096]),
        ("gemma4_text", {}, [512, 512, None]),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, [256, 256, None]),
        ("gemma3_text", {"sliding_window_pattern": 2}, [4096, None, 4096]),
    ],
)
def test_windows_without_layer_types(model_type, keys, expected):
    assert list_windows(read_config(model_type, num_hidden_layers=3, **keys)) == expected


def test_numbers_and_keywords_as_other_tools_write_them():
    keys = {"num_hidden_layers": 6.0, "head_dim": "64", "sliding_window_pattern": "2"}
    expected = read_config("gemma3", num_hidden_layers=6, head_dim=64, sliding_window_pattern=2)
    assert read_config("Gemma3 ", **keys, rope_scaling={"type": "DEFAULT"}) == expected


def test_bidirectional_flags():
    assert not read_config("gemma3_text", use_bidirectional_attention=True).causal
    assert not read_config("bert").causal
    assert read_config("gemma4_text", use_bidirectional_attention="vision").causal


def test_an_unknown_architecture_states_what_was_assumed():
    model = read_config("novel", n_layer=2, n_head=4, n_embd=256, partial_rotary_factor=0.5)
    assert model.full == Attention(heads=4, kv_heads=4, head_dim=64)
    assert "'novel' is not known" in model.notes[0]
    assert "partial RoPE (0.5) is not modelled" in model.notes[1]


@pytest.mark.parametrize(
    ("model_type", "keys", "message"),
    [
        ("novel", {}, "num_hidden_layers: Field required"),
        ("novel", {"n_layer": 1, "n_head": 1}, "head_dim: missing"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers: .* less than or equal to 512"),
        ("llama", {"num_attention_heads": True}, "num_attention_heads: .* valid integer"),
        ("llama", {"num_key_value_heads": 5}, r"full: kv_heads \(5\) must divide"),
        ("llama", {"head_dim": 100}, "full.head_dim: .* multiple of 16"),
        ("llama", {"v_head_dim": 100}, "full.v_head_dim: .* multiple of 16"),
        ("llama", {"layer_types": ["full_attention"]}, "layer_types lists 1 layers"),
        ("llama", {"layer_types": ["hybrid"]}, "layer_types: 'hybrid' layers are not modelled"),
        ("llama", {"layer_types": ["mamba", "attention"] * 16}, "layer_types: .* state's size"),
        ("llama", {"is_encoder_decoder": True}, "is_encoder_decoder: .* cross-attention"),
        ("llama", {"per_layer_config": {"3": {"head_dim": 64}}}, ".* layer 3 differs from layer 0"),
        ("llama", {"per_layer_config": {"32": {}}}, "per_layer_config: there is no layer 32"),
        ("llama", {"rope_scaling": {"factor": "big"}}, "rope_parameters: factor"),
        ("llama4_text", {"attention_chunk_size": -1}, "attention_chunk_size: .* greater than"),
    ],
)
def test_a_bad_config_names_the_key(model_type, keys, message):
    with pytest.raises(InputError, match=f"^config.json: {message}"):
        read_config(model_type, **keys)
