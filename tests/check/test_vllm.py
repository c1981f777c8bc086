"""The expected values come from vLLM's own KV planning and admission code, run on a CPU."""

import json
from pathlib import Path

import pytest

from stallscope.harness.check import ServerSettings, check_model, predict_admission
from stallscope.scenarios.models.geometry import Geometry, load_presets

CONFIGS = Path(__file__).parents[1] / "scenarios" / "configs"
GEMMA_CONFIG = json.loads((CONFIGS / "gemma-4-31B-it.json").read_text())["text_config"]
SIX_LAYER_CONFIG = GEMMA_CONFIG | {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "max_position_embeddings": 270_336,
}
TINY_CONFIG = SIX_LAYER_CONFIG | {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_global_key_value_heads": 1,
    "head_dim": 32,
    "global_head_dim": 64,
}
SIX_LAYERS = Geometry(**load_presets()["gemma-4-31b"] | {"layer_count": 6})
NARROW_VALUES = {"heads": 64, "head_dim": 192, "v_head_dim": 128}
UNEVEN_GROUPS = Geometry(
    layer_count=48,
    pattern=["sliding"] * 39 + ["full"] * 9,
    sliding=NARROW_VALUES | {"kv_heads": 8, "window": 128},
    full=NARROW_VALUES | {"kv_heads": 4},
)


@pytest.mark.parametrize(
    ("model", "settings", "minimum"),
    [
        (SIX_LAYERS, {"max_length": 270_336}, 3478),
        (SIX_LAYERS, {"max_length": 270_336, "block_size": 16}, 13_894),
        (SIX_LAYERS, {"max_length": "64K", "chunk_size": "4K", "kv_dtype": "fp8"}, 1238),
        (
            SIX_LAYERS,
            {
                "max_length": 100_000,
                "block_size": 32,
                "chunk_size": "2K",
                "async_scheduling": False,
            },
            2049,
        ),
        ("gemma-4-31b", {"block_size": 16}, 13_638),
        ("gemma-4-31b", {"tensor_parallel": 8}, 5462),
        ("gpt-oss-20b", {}, 2308),
        ("llama-4-scout", {"max_length": "256K"}, 5249),
        ("deepseek-v3", {}, 2561),
        ("qwen3.5-27b", {}, 326),
        (UNEVEN_GROUPS, {"max_length": "256K"}, 3344),
    ],
)
def test_the_minimum_pool_is_the_smallest_that_vllm_0_36_accepts(model, settings, minimum):
    settings = {"engine": "vllm==0.36.0", "block_size": 64} | settings
    report = check_model(model, pool_blocks=minimum, **settings)
    assert (report.minimum_pool_blocks, report.findings) == ({"shared": minimum}, ())
    (finding,) = check_model(model, pool_blocks=minimum - 1, **settings).findings
    assert "refuses to start" in finding.summary


@pytest.mark.parametrize(
    ("version", "config", "block_size", "block_count", "first_failing"),
    [
        ("0.19.1", TINY_CONFIG, 128, 800, 29_185),
        ("0.20.0", SIX_LAYER_CONFIG, 16, 16_000, 46_529),
        ("0.36.0", SIX_LAYER_CONFIG, 64, 16_000, 186_113),
    ],
)
def test_the_predicted_admission_boundary(
    version, config, block_size, block_count, first_failing, tmp_path
):
    revealed = ServerSettings(
        engine_name="vLLM",
        engine_version=version,
        model_config=config,
        block_size=block_size,
        block_count=block_count,
    )
    prediction = predict_admission(revealed)
    assert prediction.first_failing_tokens == first_failing
    assert prediction.blocks_required > prediction.blocks_usable == block_count - 1
    assert f"{first_failing:,}" in prediction.lines[-1]

    (tmp_path / "config.json").write_text(json.dumps(config))
    command = f"vllm serve . --block_size={block_size} --num-gpu-blocks-override {block_count}"
    from_flags = ServerSettings(
        engine_version=version, command_line=command.split(), working_directory=tmp_path
    )
    assert predict_admission(from_flags) == prediction


def test_flags_are_read_as_vllm_reads_them():
    command = (
        "python3 -m vllm.entrypoints.openai.api_server --max-model-len 32k -tp 2 "
        "--max-num-batched-tokens 4K --no-async-scheduling --kv-cache-dtype fp8_e4m3"
    )
    report = check_model("gemma-4-31b", server=ServerSettings(command_line=command.split()))
    assert (report.max_length, report.chunk_size, report.tensor_parallel) == (32_000, 4096, 2)
    assert (report.kv_dtype, report.block_size) == ("fp8", 64)
    assert report.minimum_pool_blocks == {"shared": 5 * 81 + 250 + 1}


def test_an_unrevealed_chunk_size_causes_no_false_finding():
    server = ServerSettings(
        engine_name="vllm", model_config=TINY_CONFIG, block_size=128, block_count=800
    )
    report = check_model(server=server, max_length=73_728)
    assert report.findings == ()
    assert "give --chunk-size" in report.not_evaluated[0].reason
    assert check_model(server=server, max_length=73_728, chunk_size="8K").findings
    assert check_model(server=server, max_length="128K").findings


def test_an_unrevealed_block_size_or_version_causes_no_false_finding():
    command = "vllm serve --num-gpu-blocks-override 800 --max-num-batched-tokens 2048"
    server = ServerSettings(model_config=TINY_CONFIG, command_line=command.split())
    report = check_model(server=server, max_length=73_728)
    assert report.findings == ()
    assert "--block-size" in report.not_evaluated[0].reason
    assert "does not reveal its version" in " ".join(report.notes)
    assert check_model(server=server, max_length=73_728, block_size=64).findings
    assert "assumed to be 64" in predict_admission(server).lines[1]


def test_a_prompt_that_fits_is_not_blamed_on_the_pool():
    server = ServerSettings(engine_name="vllm", model_config=TINY_CONFIG, block_count=10**6)
    prediction = predict_admission(server, prompt_tokens=4096)
    assert prediction.first_failing_tokens is None
    assert "does not explain the stall" in " ".join(prediction.lines)


def test_sglang_reserves_no_null_block():
    server = ServerSettings(engine_name="sglang", model_config=TINY_CONFIG, block_count=5000)
    assert predict_admission(server).first_failing_tokens == 5001


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"engine_name": "llama.cpp"}, "llama.cpp are not modelled"),
        ({"block_count": None}, "block count"),
        ({"model_config": None}, "neither its model's config nor its path"),
        ({"model_config": None, "model_path": "owner/absent"}, "not on this machine"),
        ({"model_config": {"model_type": "novel"}}, "num_hidden_layers"),
        ({"tensor_parallel": 3}, "3 ranks"),
    ],
)
def test_missing_settings_give_a_reason_and_no_boundary(settings, reason):
    complete = {"engine_name": "vllm", "model_config": TINY_CONFIG, "block_count": 800}
    prediction = predict_admission(ServerSettings(**complete | settings))
    assert prediction.first_failing_tokens is None
    assert reason in prediction.lines[0]
