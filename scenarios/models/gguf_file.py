"""Reads a GGUF file's metadata, and translates it to the keys of a config.json."""

import struct
from pathlib import Path
from typing import Any

from gguf import GGUFReader, GGUFValueType

from stallscope.scenarios.errors import InputError
from stallscope.scenarios.models.geometry import MAX_LAYERS

_MAX_KEYS = 1024
_MAX_ARRAY_ELEMENTS = 2**23
_MODEL_TYPES = {
    "deepseek2": "deepseek_v3",
    "glm-dsa": "glm_moe_dsa",
    "glm4moe": "glm4_moe",
    "gpt-oss": "gpt_oss",
    "gptoss": "gpt_oss",
    "minimax-m2": "minimax_m2",
    "nemotron_h_moe": "nemotron_h",
    "falcon-h1": "falcon_h1",
    "qwen3moe": "qwen3_moe",
    "qwen3next": "qwen3_next",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
}
_GATED_DELTA_TYPES = ("qwen3_next", "qwen3_5", "qwen3_5_moe")
# Their layer pattern is in code. In any other, a window without a pattern is ambiguous.
_IMPLIED_WINDOW_TYPES = ("gemma2", "gemma3", "gemma3n", "gpt_oss", "cohere2", "exaone4", "phi3")
_CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "v_head_dim",
    "attention.key_length_swa": "swa_head_dim",
    "attention.value_length_swa": "swa_v_head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.causal": "is_causal",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.key_length_mla": "qk_head_dim",
    "attention.indexer.key_length": "index_head_dim",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.inner_size": "mamba_d_ssm",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_n_heads",
    "shortconv.l_cache": "conv_L_cache",
}


class _MetadataReader(GGUFReader):
    """Skips the tensors, and the vocabulary arrays, which the base class takes seconds to index."""

    def _build_fields(self, offs: int, count: int) -> int:
        if count > _MAX_KEYS:
            raise ValueError(f"it has more than {_MAX_KEYS:,} metadata keys")
        self._remaining_elements = _MAX_ARRAY_ELEMENTS
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[Any]]:
        return offs, []

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        order = ">" if self.endianess.name == "BIG" else "<"
        buffer = memoryview(self.data)
        header = struct.Struct(f"{order}IQ")
        element_type, element_count = header.unpack_from(buffer, orig_offs)
        self._remaining_elements -= element_count
        if self._remaining_elements < 0:
            raise ValueError(f"its metadata arrays exceed {_MAX_ARRAY_ELEMENTS:,} elements")
        if element_count <= MAX_LAYERS:
            return super()._get_field_parts(orig_offs, raw_type)
        end = orig_offs + header.size
        if element_type == GGUFValueType.STRING:
            length = struct.Struct(f"{order}Q")
            for _ in range(element_count):
                end += length.size + length.unpack_from(buffer, end)[0]
        else:
            end += element_count * self.gguf_scalar_to_np[element_type]().itemsize
        return end - orig_offs, [], [], []


def read_gguf_config(path: Path) -> dict[str, Any]:
    try:
        fields = _MetadataReader(path).fields
        if "general.architecture" not in fields:
            raise ValueError("general.architecture is missing; of a split model, give part 1")
        architecture = str(fields["general.architecture"].contents())
        metadata = {
            name.removeprefix(f"{architecture}."): field.contents()
            for name, field in fields.items()
            if name.startswith(f"{architecture}.")
        }
        return _translate_metadata(_MODEL_TYPES.get(architecture, architecture), metadata)
    except (IndexError, struct.error):
        raise InputError(f"{path}: the GGUF metadata is truncated") from None
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path}: unusable GGUF metadata: {error}") from None


def _translate_metadata(model_type: str, metadata: dict[str, Any]) -> dict[str, Any]:
    """A key without a translation is kept, so that an unknown architecture can refuse it."""
    for key in ("block_count", "attention.head_count"):
        if key not in metadata:
            raise ValueError(f"{key} is missing")
    # GGUF states these itself, so the defaults of the transformers class must not apply.
    config: dict[str, Any] = dict.fromkeys(
        ("num_key_value_heads", "multi_query", "head_dim", "global_head_dim")
    )
    config |= {_CONFIG_KEYS.get(key, key): value for key, value in metadata.items()}
    config["model_type"] = model_type
    config["num_hidden_layers"] -= metadata.get("nextn_predict_layers", 0)
    config["num_nextn_predict_layers"] = metadata.get("nextn_predict_layers", 0)
    if config.get("kv_lora_rank"):
        config["qk_rope_head_dim"] = metadata.get("rope.dimension_count")
        config.pop("attention.value_length_mla", None)
    elif model_type == "deepseek_v3":
        config["kv_lora_rank"] = None
    if (scaling := metadata.get("rope.scaling.type", "none")) != "none":
        config["rope_scaling"] = {"rope_type": scaling}
    if model_type in _GATED_DELTA_TYPES:
        config |= {
            "linear_num_value_heads": config["mamba_n_heads"],
            "linear_value_head_dim": config["mamba_d_ssm"] // max(config["mamba_n_heads"], 1),
            "linear_key_head_dim": config["mamba_d_state"],
            "linear_num_key_heads": config["mamba_n_groups"],
            "linear_conv_kernel_dim": config["mamba_d_conv"],
            "mamba_ssm_dtype": "float32",
        }
    elif "mamba_d_state" in config:
        config["mamba_d_head"] = "auto"
        if not config.get("mamba_n_groups"):  # In Mamba 1, time_step_rank is not a head count.
            config |= {"mamba_n_groups": 1, "mamba_n_heads": None}
    return config | _translate_layer_types(config)


def _translate_layer_types(config: dict[str, Any]) -> dict[str, Any]:
    pattern, kv_heads = config.get("sliding_window_pattern"), config["num_key_value_heads"]
    if isinstance(pattern, list):
        types = ["sliding_attention" if is_sliding else "full_attention" for is_sliding in pattern]
        return {"layer_types": types, "sliding_window_pattern": None}
    if isinstance(kv_heads, list) and 0 in kv_heads:
        has_state = "mamba_d_state" in config or "conv_L_cache" in config
        types = ["attention" if count else "mamba" if has_state else "mlp" for count in kv_heads]
        if config["model_type"] == "nemotron_h":
            widths = config["feed_forward_length"]
            types = ["mlp" if width else name for name, width in zip(types, widths, strict=True)]
        return {"layer_types": types}
    window = config.get("sliding_window")
    if config["model_type"] == "llama4":  # A window of 0 turns chunked attention off.
        return {"attention_chunk_size": None} if window == 0 else {}
    if window and not pattern and config["model_type"] not in _IMPLIED_WINDOW_TYPES:
        raise ValueError("attention.sliding_window: the layers that it applies to are not known")
    return {"sliding_window": window}
