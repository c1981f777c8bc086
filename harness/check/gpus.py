"""Resolves a GPU's name, as `nvidia-smi` prints it or in a short form."""

import re
from typing import NamedTuple

from stallscope.kernels.tiles import SHARED_MEMORY
from stallscope.scenarios.errors import describe_unknown


class GpuModel(NamedTuple):
    name: str
    capability: int
    memory_gib: int | None
    """Nominal, so an upper bound. None for an architecture."""


_MEMORY_GIB_BY_CAPABILITY = {
    80: {"a100": 80, "a800": 80, "a30": 24},
    86: {"a10": 24, "a10g": 24, "a40": 48, "rtx-3090": 24, "rtx-a5000": 24, "rtx-a6000": 48},
    89: {"l4": 24, "l20": 48, "l40": 48, "l40s": 48, "rtx-4080": 16, "rtx-4090": 24}
    | {"rtx-6000-ada": 48},
    90: {"h100": 80, "h100-nvl": 94, "h800": 80, "h20": 96, "h20-3e": 141, "h200": 141}
    | {"gh200": 96},
    100: {"b200": 180, "gb200": 186, "b300": 288, "gb300": 288},
    120: {"rtx-5080": 16, "rtx-5090": 32, "rtx-pro-6000": 96, "gb10": 128},
}
_GPUS = {
    name: GpuModel(name, capability, memory_gib)
    for capability, models in _MEMORY_GIB_BY_CAPABILITY.items()
    for name, memory_gib in models.items()
} | {f"sm_{number}": GpuModel(f"sm_{number}", number, None) for number in SHARED_MEMORY}
_MEMORY_SUFFIX = re.compile(r"\b(\d{2,3}) ?g(?:i?b)?\b")
# Brands, form factors and memory types, which change neither the capability nor the capacity.
_IGNORED_WORDS = re.compile(
    r"\b(nvidia|geforce|tesla|sxm\d?|pcie|hbm\de?|ac|ti|super|generation|blackwell"
    r"|server|workstation|max q|edition|(?<=h200 )nvl)\b"
)
_LARGEST_GPU_MEMORY_GIB = 400


def _compact_name(name: str) -> str:
    return re.sub(r"rtx|[\W_]", "", name)


_GPUS_BY_COMPACT_NAME = {_compact_name(name): gpu for name, gpu in _GPUS.items()}


def resolve_gpu(text: str) -> GpuModel:
    """A size in `text`, as in `A100-SXM4-40GB`, replaces the model's usual memory."""
    words = " ".join(re.split(r"[\s_-]+", text.lower()))
    size = _MEMORY_SUFFIX.search(words)
    compact = _compact_name(_IGNORED_WORDS.sub("", _MEMORY_SUFFIX.sub("", words)))
    gpu = _GPUS_BY_COMPACT_NAME.get(re.sub(r"^(sm\d+)[af]$", r"\1", compact))
    if gpu is None:
        raise ValueError(
            f"{describe_unknown('GPU', text, _GPUS)} (for another GPU, give its architecture, "
            "such as sm_89, and --kv-memory-gib)"
        )
    # "GH200 480GB" states the host's memory.
    if size and int(size[1]) <= _LARGEST_GPU_MEMORY_GIB:
        return gpu._replace(memory_gib=int(size[1]))
    return gpu
