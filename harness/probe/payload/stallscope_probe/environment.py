"""Publishes the server's command line, library versions, model config and settings."""

import json
import platform
import sys
from typing import Any

from .segment import get_segment

_LIBRARY_MODULES = ("torch", "triton", "transformers", "flashinfer", "sgl_kernel", "flash_attn")


def publish_command(server: str) -> None:
    segment = get_segment()
    segment.update_environment(server=server, command=sys.orig_argv)


def publish_versions(server: str) -> None:
    """Reports only modules that the server has loaded."""
    versions = {"python": platform.python_version()}
    for name in (server, *_LIBRARY_MODULES):
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    if cuda_version := getattr(sys.modules.get("torch.version"), "cuda", None):
        versions["cuda"] = cuda_version
    publish_command(server)
    get_segment().update_environment(versions=versions)


def publish_model(hf_config: Any, settings: dict[str, object]) -> None:
    model = json.loads(hf_config.to_json_string(use_diff=False))
    get_segment().update_environment(model=model, settings=settings)


def collect_settings(owner: Any, *names: str) -> dict[str, object]:
    """Returns those of the attributes `names` that this version of the server has."""
    return {name: getattr(owner, name) for name in names if hasattr(owner, name)}
