"""Resolves a model reference: a preset, a config or GGUF file, a directory or a hub id."""

import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stallscope.scenarios.errors import InputError, describe_unknown
from stallscope.scenarios.files import expand_user_path, path_exists, read_json_object
from stallscope.scenarios.models.config_geometry import build_geometry
from stallscope.scenarios.models.geometry import Geometry, load_presets, sanitize_name
from stallscope.scenarios.strict import validate_input

_CONFIG = "config.json"
_PARAMS = "params.json"
_SENTENCE_CONFIG = "sentence_bert_config.json"
_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_FILE_SUFFIXES = (".json", ".yaml", ".yml", ".gguf")
_GGUF_MAGIC = b"GGUF"
# The later parts of a split model, and multimodal projectors.
_SECONDARY_GGUF = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$|mmproj")


def load_model(reference: str | Path, relative_to: Path = Path()) -> Geometry:
    """Only an `owner/name` that cannot be a local path causes a network request."""
    if isinstance(reference, Path):
        return _load_local_model(relative_to / expand_user_path(str(reference)))
    reference = reference.strip()
    if reference.lower() in load_presets():
        return validate_input(Geometry, load_presets()[reference.lower()], reference)
    path = relative_to / expand_user_path(reference)
    if reference and path_exists(path):
        return _load_local_model(path)
    has_file_suffix = path.suffix.lower() in _FILE_SUFFIXES
    if "/" not in reference and not has_file_suffix:
        raise InputError(describe_unknown("model", reference, load_presets()))
    if not _HUB_ID.fullmatch(reference) or has_file_suffix:
        raise InputError(f"{path}: no such file or directory")
    if path_exists(path.parent):
        raise InputError(
            f"{path}: no such file or directory (not tried as a hub id, since {path.parent} exists)"
        )
    return _load_hub_model(reference)


def load_offline_model(reference: str, relative_to: Path) -> Geometry:
    """Reads a local path, or a hub id that is in the Hugging Face cache. Never uses the network."""
    path = relative_to / expand_user_path(reference)
    if path_exists(path):
        return _load_local_model(path)
    if _HUB_ID.fullmatch(reference) and find_spec("huggingface_hub"):
        from huggingface_hub import try_to_load_from_cache

        with suppress(ValueError):
            if isinstance(cached := try_to_load_from_cache(reference, _CONFIG), str):
                return _build_geometry(reference, reference.partition("/")[2], Path(cached), None)
    raise InputError(f"the config of the model {reference[:200]!r} is not on this machine")


def _load_local_model(path: Path) -> Geometry:
    """Only a file with a standard name is combined with the other files in its directory."""
    config_path = _find_config_file(path) if path.is_dir() else path
    if config_path.name not in (_CONFIG, _PARAMS):
        return _build_geometry(str(config_path), config_path.stem, config_path, None)
    sentence_path = config_path.with_name(_SENTENCE_CONFIG)
    name = config_path.parent.resolve().name
    return _build_geometry(
        str(config_path), name, config_path, sentence_path if path_exists(sentence_path) else None
    )


def _find_config_file(directory: Path) -> Path:
    for name in (_CONFIG, _PARAMS):
        if path_exists(directory / name):
            return directory / name
    paths = [path for path in directory.glob("*.gguf") if not _SECONDARY_GGUF.search(path.name)]
    if len(paths) > 1:
        raise InputError(f"{directory}: has {len(paths)} GGUF models; give the path of one")
    return paths[0] if paths else directory / _CONFIG


def _load_hub_model(hub_id: str) -> Geometry:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
    except ImportError:
        raise InputError(
            f"{hub_id} is not a local path; to fetch it from the Hugging Face hub, "
            "run: pip install 'stallscope[hub]'"
        ) from None
    try:
        try:
            config_path = Path(hf_hub_download(hub_id, _CONFIG))
        except LocalEntryNotFoundError:
            raise
        except EntryNotFoundError:
            config_path = Path(hf_hub_download(hub_id, _PARAMS))
        sentence_path = None
        with suppress(EntryNotFoundError):
            sentence_path = Path(hf_hub_download(hub_id, _SENTENCE_CONFIG))
    # The client also propagates the errors of its HTTP library, which differs by version.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{hub_id}: not a local path, and the hub gave no {_CONFIG} ({reason}); "
            f"check the name, log in with `hf auth login` if it is gated, or give a local {_CONFIG}"
        ) from None
    return _build_geometry(hub_id, hub_id.partition("/")[2], config_path, sentence_path)


def _build_geometry(
    source: str, name: str, config_path: Path, sentence_path: Path | None
) -> Geometry:
    sentence_config = read_json_object(sentence_path) if sentence_path else {}
    return build_geometry(
        _read_config(config_path),
        source,
        name=sanitize_name(name, "custom"),
        max_seq_length=sentence_config.get("max_seq_length"),
    )


def _read_config(path: Path) -> dict[str, Any]:
    if not _is_gguf(path):
        return read_json_object(path)
    from stallscope.scenarios.models.gguf_file import read_gguf_config

    return read_gguf_config(path)


def _is_gguf(path: Path) -> bool:
    """Ollama's model files have no suffix. A pipe is not opened, since it can be read only once."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_GGUF_MAGIC)) == _GGUF_MAGIC
    return False
