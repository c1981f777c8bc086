import os
import struct

import gguf
import numpy as np
import pytest

from stallscope.scenarios.errors import InputError
from stallscope.scenarios.models.source import load_model

LLAMA = {
    "block_count": 32,
    "context_length": 131_072,
    "embedding_length": 4096,
    "attention.head_count": 32,
    "attention.head_count_kv": 8,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
GEMMA_4 = {
    "block_count": 60,
    "attention.head_count": 32,
    "attention.head_count_kv": ([16] * 5 + [4]) * 10,
    "attention.key_length": 512,
    "attention.value_length": 512,
    "attention.key_length_swa": 256,
    "attention.value_length_swa": 256,
    "attention.sliding_window": 1024,
    "attention.sliding_window_pattern": ([True] * 5 + [False]) * 10,
}
GPT_OSS = {
    "block_count": 24,
    "attention.head_count": 64,
    "attention.head_count_kv": 8,
    "attention.key_length": 64,
    "attention.sliding_window": 128,
}
DEEPSEEK = {
    "block_count": 62,
    "nextn_predict_layers": 1,
    "attention.head_count": 128,
    "attention.head_count_kv": 1,
    "attention.key_length": 576,
    "attention.value_length": 512,
    "attention.kv_lora_rank": 512,
    "rope.dimension_count": 64,
}
QWEN_3_5 = {
    "block_count": 64,
    "attention.head_count": 24,
    "attention.head_count_kv": 4,
    "attention.key_length": 256,
    "full_attention_interval": 4,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 48,
    "ssm.inner_size": 6144,
}
LLAMA_4 = LLAMA | {"block_count": 48, "attention.head_count": 40, "attention.key_length": 128}


def write_gguf(path, architecture, metadata, **options):
    """The vocabulary comes first, so that the geometry is found only if it is skipped exactly."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_token_list([f"token{index}" for index in range(2000)])
    writer.add_token_scores([0.5] * 2000)
    for key, value in metadata.items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_tensor("weights", np.zeros(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def list_shapes(model):
    fields = {"heads", "kv_heads", "head_dim", "v_head_dim", "window", "chunk"}
    attention = [
        (each.index, each.attention.model_dump(include=fields))
        for each in model.get_attention_layers()
    ]
    return attention, model.get_recurrent_layers()


@pytest.mark.parametrize(
    ("architecture", "metadata", "preset"),
    [
        ("llama", LLAMA, "llama-3.1-8b"),
        ("novel", LLAMA, "llama-3.1-8b"),
        ("gemma4", GEMMA_4, "gemma-4-31b"),
        ("gpt-oss", GPT_OSS, "gpt-oss-20b"),
        ("deepseek2", DEEPSEEK, "deepseek-v3"),
        ("qwen35", QWEN_3_5, "qwen3.5-27b"),
        ("llama4", LLAMA_4, "llama-4-scout"),
    ],
)
def test_metadata_gives_the_geometry_of_the_preset(tmp_path, architecture, metadata, preset):
    model = load_model(write_gguf(tmp_path / "model.gguf", architecture, metadata))
    assert list_shapes(model) == list_shapes(load_model(preset))


def test_layers_without_kv_heads_are_recurrent_or_omitted(tmp_path):
    metadata = QWEN_3_5 | {
        "block_count": 3,
        "attention.head_count_kv": [0, 0, 2],
        "feed_forward_length": [0, 1024, 0],
    }
    model = load_model(write_gguf(tmp_path / "model.gguf", "nemotron_h", metadata))
    assert (model.pattern, model.full.kv_heads) == (("recurrent", "full"), 2)
    assert (model.recurrent.heads, model.recurrent.head_dim) == (48, 128)


def test_a_large_big_endian_file_without_a_suffix(tmp_path):
    path = write_gguf(tmp_path / "sha256-0", "llama", LLAMA, endianess=gguf.GGUFEndian.BIG)
    os.truncate(path, 100 * 2**30)
    assert load_model(path).position_limit == 131_072


def test_a_directory_with_a_split_model(tmp_path):
    write_gguf(tmp_path / "model-00001-of-00002.gguf", "llama", LLAMA)
    (tmp_path / "model-00002-of-00002.gguf").touch()
    (tmp_path / "mmproj-f16.gguf").touch()
    assert load_model(tmp_path).layer_count == 32
    (tmp_path / "other.gguf").touch()
    with pytest.raises(InputError, match="has 2 GGUF models"):
        load_model(tmp_path)


@pytest.mark.parametrize("key", ["attention.sliding_window", "attention.block_stride"])
def test_an_unknown_architecture_refuses_a_key_that_is_not_understood(tmp_path, key):
    with pytest.raises(InputError, match=f"{key}: "):
        load_model(write_gguf(tmp_path / "model.gguf", "novel", LLAMA | {key: 128}))


@pytest.mark.parametrize("size", [4, 20, 60, 5000, 40_000])
def test_a_truncated_file_is_refused(tmp_path, size):
    path = write_gguf(tmp_path / "model.gguf", "llama", LLAMA)
    os.truncate(path, size)
    with pytest.raises(InputError, match=r"model\.gguf: .*GGUF metadata"):
        load_model(path)


def test_an_oversized_array_is_refused_without_being_read(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(struct.pack("<4sIQQQcIIQ", b"GGUF", 3, 0, 1, 1, b"k", 9, 8, 2**40))
    with pytest.raises(InputError, match="arrays exceed"):
        load_model(path)
