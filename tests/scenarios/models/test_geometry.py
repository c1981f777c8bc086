import json
from pathlib import Path

import pytest

from stallscope.scenarios.errors import InputError
from stallscope.scenarios.models.geometry import Geometry
from stallscope.scenarios.models.source import load_model
from stallscope.scenarios.strict import validate_input

SHAPE = {"heads": 8, "kv_heads": 2, "head_dim": 64}
STATE = {"heads": 4, "head_dim": 64, "state_size": 16}


def build_geometry(**fields):
    return validate_input(Geometry, {"layer_count": 4, "full": SHAPE} | fields, "")


def test_a_geometry_of_schema_version_1_serialises_unchanged():
    saved = json.loads(Path(__file__).with_name("geometry-1.json").read_text())
    compact = json.dumps(saved, separators=(",", ":"))
    assert Geometry.model_validate(saved).model_dump_json() == compact


@pytest.mark.parametrize("preset", ["deepseek-v3", "qwen3.5-27b", "llama-4-scout"])
def test_new_layer_kinds_round_trip(preset):
    model = load_model(preset)
    assert Geometry.model_validate_json(model.model_dump_json()) == model
    assert Geometry.model_validate(model.model_dump(exclude_defaults=True)) == model


def test_latent_layers_replicate_one_cache_on_every_rank():
    (layer,) = load_model("deepseek-v3").get_attention_layers("period", 8)
    shape = layer.attention
    assert (shape.kind, shape.heads, shape.kv_heads) == ("latent", 16, 1)
    assert (shape.head_dim, shape.value_dim, shape.cache_width) == (576, 512, 576)


@pytest.mark.parametrize(
    ("choice", "attention", "recurrent"),
    [("period", [3], [0, 1, 2]), (2, [3, 7], [0, 1, 2, 4, 5, 6])],
)
def test_layer_selection_in_a_hybrid_model(choice, attention, recurrent):
    model = load_model("qwen3.5-27b")
    assert [layer.index for layer in model.get_attention_layers(choice)] == attention
    assert [layer.index for layer in model.get_recurrent_layers(choice)] == recurrent


def test_recurrent_state_sets_the_block_size():
    model = load_model("qwen3.5-27b")
    assert model.recurrent.state_bytes == 2 * 3 * 10_240 + 4 * 48 * 128 * 128
    assert model.align_block_size(16) == 784
    assert model.align_block_size(16, element_bytes=1) == 1568
    assert load_model("tiny").align_block_size(16) == 16


def test_head_patterns_override_single_layers():
    model = build_geometry(pattern=["full"] * 2, heads_pattern=[None, 4], kv_heads_pattern=[1, 4])
    shapes = [layer.attention for layer in model.get_attention_layers()]
    assert [(shape.heads, shape.kv_heads) for shape in shapes] == [(8, 1), (4, 4)] * 2
    assert model.features == {"per_layer_heads"}


def test_unsupported_features_give_a_skip_reason():
    assert load_model("gemma-4-31b").describe_unsupported(()) is None
    assert load_model("deepseek-v3").describe_unsupported({"latent"}) is None
    assert "chunked local attention" in load_model("llama-4-scout").describe_unsupported({"latent"})
    assert build_geometry(full=SHAPE | {"v_head_dim": 32}).features == {"v_head_dim"}


def test_arithmetic_that_is_not_run_is_noted():
    (note,) = build_geometry(pattern=["recurrent", "full"], recurrent=STATE).notes
    assert "arithmetic is not run" in note
    latent = {"heads": 8, "head_dim": 96, "v_head_dim": 64, "indexer_dim": 128}
    (note,) = build_geometry(pattern=["latent"], latent=latent).notes
    assert "runs dense" in note


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pattern": ["chunked"], "chunked": SHAPE}, "chunked.chunk is required"),
        ({"full": SHAPE | {"chunk": 64}}, "full.chunk must be left out"),
        ({"pattern": ["recurrent"], "recurrent": STATE}, "every layer is recurrent"),
        ({"pattern": ["recurrent", "full"], "recurrent": STATE, "causal": False}, "causal must"),
        ({"heads_pattern": [4, 4]}, "heads_pattern has 2 entries"),
        ({"heads_pattern": [3]}, "layer 0: .* 3 heads and 2 KV heads"),
        ({"full": SHAPE | {"v_head_dim": 32, "k_eq_v": True}}, "k_eq_v requires"),
        ({"latent": {"heads": 8, "head_dim": 64, "v_head_dim": 96}}, "must not exceed"),
    ],
)
def test_an_inconsistent_geometry_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        build_geometry(**fields)
