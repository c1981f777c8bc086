"""Loads a built-in name or a path, applies overrides, and validates it for each device."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from stallscope.scenarios.catalog import SUITES, list_built_in
from stallscope.scenarios.errors import InputError, describe_unknown
from stallscope.scenarios.files import expand_user_path, path_exists
from stallscope.scenarios.models.geometry import sanitize_name
from stallscope.scenarios.models.source import load_model
from stallscope.scenarios.schema import Scenario
from stallscope.scenarios.strict import validate_input
from stallscope.scenarios.yaml_file import read_yaml


@dataclass(frozen=True)
class LoadedScenario:
    source: str
    on_gpu: Scenario
    on_cpu: Scenario


def load_scenario(source: str, overrides: Mapping[str, Any] | None = None) -> LoadedScenario:
    """Precedence: `overrides`, then the file's `cpu` section, then the rest of the file."""
    path = list_built_in().get(source) or expand_user_path(source)
    if path.name == source and not path.suffix and not path_exists(path):
        raise InputError(describe_unknown("scenario", source, [*SUITES, *list_built_in()]))
    document = read_yaml(path)
    if not document:
        raise InputError(
            f"{source}: the file is empty; a scenario needs at least `tokens` or `requests`"
        )
    if not isinstance(document, dict):
        raise InputError(f"{source}: expected keys and values, such as `tokens: [4K+1]`")
    cpu_section = document.pop("cpu", None) or {}
    if not isinstance(cpu_section, dict):
        raise InputError(f"{source}: cpu: expected keys and values, such as `model: tiny`")

    # In the cpu section, either form of the workload replaces the other.
    replaced_keys: tuple[str, ...] = ("tokens", "modes") if cpu_section.get("requests") else ()
    replaced_keys += ("requests",) if cpu_section.get("tokens") else ()

    base_settings = _merge_settings({"name": sanitize_name(path.stem, "scenario")}, document)
    overrides = overrides or {}
    model_directory = Path() if overrides.get("model") is not None else path.parent
    # Cached, so that a hub id is fetched once and not per device.
    find_model = cache(partial(load_model, relative_to=model_directory))

    def build_scenario(settings: Mapping[str, Any], label: str) -> Scenario:
        settings = _merge_settings(settings, overrides)
        if isinstance(settings.get("model"), str | Path):
            try:
                settings["model"] = find_model(settings["model"])
            except InputError as error:
                raise InputError(f"{label}: model: {error}") from None
        return validate_input(Scenario, settings, label)

    on_gpu = build_scenario(base_settings, source)
    inherited = {key: value for key, value in base_settings.items() if key not in replaced_keys}
    return LoadedScenario(
        source, on_gpu, build_scenario(_merge_settings(inherited, cpu_section), f"{source}: cpu")
    )


def _merge_settings(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A null value in `changes` is ignored, and `engine` is merged key by key."""
    merged = {**base, **{key: value for key, value in changes.items() if value is not None}}
    if isinstance(base.get("engine"), dict) and isinstance(changes.get("engine"), dict):
        merged["engine"] = base["engine"] | changes["engine"]
    return merged
