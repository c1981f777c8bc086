import pytest

from stallscope.harness.check import check_model
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.models.geometry import Geometry
from stallscope.scenarios.models.source import load_model


def get_findings(check, model="gemma-4-31b", engine="generic", **settings):
    report = check_model(model, engine=engine, **settings)
    return [each.figures for each in report.findings if each.check == check]


def modify_preset(preset, **fields):
    return Geometry.model_validate(load_model(preset).model_dump() | fields)


def get_shared_wall(model, **settings):
    (wall,) = get_findings("admission-wall", model, "vllm==0.19.1", **settings)
    assert wall["pool"] == "shared"
    return wall["last_admitted"], wall["first_hang"]


def test_the_shared_wall_is_where_real_vllm_hangs():
    """Measured on vLLM 0.19.1's CPU back end, whose block size is 128."""
    settings = {"block_size": 128, "pool_blocks": 800, "chunk_size": 2048, "max_length": 73_728}
    assert get_shared_wall(modify_preset("tiny", layer_count=6), **settings) == (29_184, 29_185)


def test_layers_that_share_kv_are_not_charged():
    # 20 sliding layers in 5 groups at block 32, and 4 full ones at 16: 7 blocks for 32 tokens.
    assert get_shared_wall("gemma-4-e4b", pool_blocks=7001) == (32_000, 32_001)


def test_nearly_equal_layer_counts_make_one_group_each():
    assert (
        get_shared_wall(modify_preset("gpt-oss-20b", layer_count=25), pool_blocks=2001)[0] == 16_000
    )


@pytest.mark.parametrize("model", ["llama-3.1-8b", "embeddinggemma-2"])
def test_no_wall_without_recycling(model):
    assert get_findings("admission-wall", model) == []


def test_one_block_short_at_full_context():
    assert get_findings("null-block", pool_blocks=16_384) == [
        {
            "pool": "full",
            "pool_blocks": 16_384,
            "needed_blocks": 16_384,
            "free_blocks": 16_383,
            "longest_that_fits": 262_128,
        }
    ]
    assert get_findings("null-block", pool_blocks=16_385) == []


def test_a_pool_that_is_too_small():
    (found,) = get_findings("pool-size", "llama-3.1-8b", pool_blocks=101)
    assert found["longest_that_fits"] == 1600


def test_tiles_against_shared_memory():
    (on_a100,) = get_findings("tile-overflow", gpu="A100")
    assert (on_a100["head_dim"], on_a100["needed_bytes"]) == (512, 294_912)
    assert (on_a100["limits"], on_a100["fitting_tile"]) == ({"sm_80": 166_912}, 64)
    _, narrower = get_findings("tile-overflow")
    assert (narrower["head_dim"], narrower["needed_bytes"]) == (256, 163_840)
    assert narrower["limits"] == dict.fromkeys(["sm_86", "sm_89", "sm_120"], 101_376)


@pytest.mark.parametrize(
    ("length", "width", "good_width", "good_length"),
    [("8192+1024+200", 295, 296, 9472), ("1024+1024+20", 65, 68, 2176)],
)
def test_table_width(length, width, good_width, good_length):
    assert get_findings("table-width", max_length=length, block_size=32) == [
        {"width": width, "multiple": 4, "good_width": good_width, "next_good_length": good_length}
    ]
    assert get_findings("table-width", max_length=good_length, block_size=32) == []


def test_int32_wrap():
    (found,) = get_findings("int32-wrap", max_length="128K+1")
    assert (found["tensor"], found["stride"], found["first_wrapped_row"]) == ("Q", 16_384, 131_072)
    for safe in ({"max_length": "128K"}, {"chunk_size": "8K"}, {"tensor_parallel": 2}):
        assert get_findings("int32-wrap", **safe) == []
    (cache,) = get_findings("int32-wrap", chunk_size="8K", pool_blocks=40_000)
    assert (cache["rows"], cache["first_wrapped_row"]) == (640_000, 524_288)


@pytest.mark.parametrize(
    ("fields", "explicit_length", "length", "overstated"),
    [
        ({"max_seq_length": 2048}, 100, 100, False),
        ({"max_seq_length": 2048}, None, 2048, True),
        ({}, None, 8192, True),
        ({"intended_length": None}, None, 262_144, False),
    ],
)
def test_length_resolution(fields, explicit_length, length, overstated):
    model = modify_preset("embeddinggemma-2", **fields)
    assert check_model(model, max_length=explicit_length).max_length == length
    expected = [{"max_length": length, "position_limit": 262_144}] * overstated
    assert get_findings("max-length", model, max_length=explicit_length) == expected


def test_kv_that_cannot_fit():
    # Llama 3.1 8B holds 128 KiB a token, and the null block occupies 16 tokens.
    (found,) = get_findings("kv-memory", "llama-3.1-8b", kv_memory_gib=8)
    assert found["needed_bytes"] == (131_072 + 16) * 128 * 1024
    assert found["longest_that_fits"] == 65_536 - 16
    assert get_findings("kv-memory", gpu="RTX 4090")
    assert get_findings("kv-memory", gpu="RTX 4090", tensor_parallel=2) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpu": "rtx-409"}, "did you mean 'rtx-4090'"),
        ({"block_size": 0}, "block_size: .* greater than or equal to 1"),
        ({"engine": "vlm"}, "did you mean 'vllm'"),
        ({"engine": "vllm>=0.19"}, "NAME==VERSION"),
        ({"engine": "vllm==new"}, "'new' is not a version"),
        ({"kv_dtype": "int4"}, "kv_dtype: .* 'fp8'"),
        ({"model": None}, "give --model"),
        ({"pool_blocks": 0}, "pool_blocks: .* greater than or equal to 2"),
        ({"max_length": "8,192"}, "max_length: '8,192' is not a length"),
        ({"tensor_parallel": 3}, "3 ranks cannot share"),
        ({"kv_memory_gib": float("nan")}, "kv_memory_gib"),
        ({"model": modify_preset("tiny", position_limit=None)}, "give --max-length"),
        ({"model": modify_preset("tiny", position_limit=2**31)}, "give --max-length"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        check_model(**{"model": "tiny", **settings})
