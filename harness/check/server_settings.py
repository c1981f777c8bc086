"""Turns what a running server reveals into a geometry and deployment settings."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stallscope.harness.check.engines import EngineRelease
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.models.config_geometry import build_geometry
from stallscope.scenarios.models.geometry import Geometry, sanitize_name
from stallscope.scenarios.models.source import load_offline_model
from stallscope.scenarios.units import GIB

# The flags of vLLM and of SGLang that set each field of `Deployment`.
_NUMERIC_FLAGS = {
    "block_size": ("block-size", "page-size"),
    "pool_blocks": ("num-gpu-blocks-override",),
    "chunk_size": ("max-num-batched-tokens", "chunked-prefill-size"),
    "max_length": ("max-model-len", "context-length"),
    "tensor_parallel": ("tensor-parallel-size", "tp-size", "tp"),
    "pipeline_parallel": ("pipeline-parallel-size", "pp-size", "pp"),
    "kv_memory_gib": ("kv-cache-memory-bytes",),
}
_DISABLING_FLAGS = {
    "async_scheduling": ("no-async-scheduling",),
    "recycles_blocks": ("disable-hybrid-kv-cache-manager", "disable-hybrid-swa-memory"),
    "reserves_whole_prompt": ("no-scheduler-reserve-full-isl",),
}


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Every field is optional. One that is None is taken from `command_line` where possible."""

    engine_name: str | None = None
    engine_version: str | None = None
    model_config: Mapping[str, Any] | None = None
    """The contents of the model's config.json."""
    model_path: str | None = None
    """A local path, or the id of a model in the local Hugging Face cache."""
    block_size: int | None = None
    block_count: int | None = None
    step_tokens: int | None = None
    max_length: int | None = None
    tensor_parallel: int | None = None
    kv_dtype: str | None = None
    command_line: Sequence[str] = ()
    working_directory: Path = Path()

    def load_geometry(self) -> Geometry:
        """Never uses the network. Raises `InputError` if the config is unavailable or refused."""
        flags = _parse_flags(self.command_line)
        path = self.model_path or flags.get("model") or flags.get("model-path")
        if self.model_config:
            name = sanitize_name(Path(path or "").name, "served-model")
            return build_geometry(dict(self.model_config), "the server's config", name=name)
        if not path:
            raise InputError("the server reveals neither its model's config nor its path")
        return load_offline_model(path, self.working_directory)

    def get_deployment_options(self) -> dict[str, object]:
        """The fields of `Deployment` that are known."""
        flags = _parse_flags(self.command_line)
        options: dict[str, Any] = {
            field: number
            for field, names in _NUMERIC_FLAGS.items()
            for name in names
            if (number := _parse_flag_number(flags.get(name, "")))
        }
        if "kv_memory_gib" in options:
            options["kv_memory_gib"] /= GIB
        options |= {
            field: False for field, names in _DISABLING_FLAGS.items() if flags.keys() & names
        }
        revealed = {
            "block_size": self.block_size,
            "pool_blocks": self.block_count,
            "chunk_size": self.step_tokens,
            "max_length": self.max_length,
            "tensor_parallel": self.tensor_parallel,
            "kv_dtype": self.kv_dtype or flags.get("kv-cache-dtype"),
        }
        options |= {field: value for field, value in revealed.items() if value}
        engine = self._resolve_engine()
        defaults = {"engine": engine, "block_size": engine.default_block_size, "is_running": True}
        return defaults | options | {"is_block_size_assumed": "block_size" not in options}

    def _resolve_engine(self) -> EngineRelease:
        description = self.engine_name or " ".join(self.command_line[:4])
        match = re.search("vllm|sglang", description.lower())
        if not match:
            name = self.engine_name or "this server"
            raise InputError(f"the KV pools of {name} are not modelled, only vLLM's and SGLang's")
        try:
            return EngineRelease.parse(f"{match[0]}=={self.engine_version}")
        except ValueError:
            return EngineRelease.parse(match[0])


def _parse_flags(command_line: Sequence[str]) -> dict[str, str]:
    """Maps each flag's name to the argument after it. `serve MODEL` counts as `--model MODEL`."""
    flags = {}
    for argument, following in zip(command_line, [*command_line[1:], ""], strict=False):
        if argument.startswith("-"):
            name, separator, value = argument.lstrip("-").partition("=")
            flags[name.replace("_", "-")] = value if separator else following
        elif argument == "serve" and not following.startswith("-"):
            flags.setdefault("model", following)
    return flags


def _parse_flag_number(text: str) -> int | None:
    """In vLLM's flags, `k` is 1,000 and `K` is 1,024. None for `auto`, `-1` and the like."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)([kmgKMG]?)", text)
    if not match:
        return None
    number, unit = match.groups()
    exponent = " kmg".index(unit.lower() or " ")
    return round(float(number) * math.pow(1024 if unit.isupper() else 1000, exponent))
