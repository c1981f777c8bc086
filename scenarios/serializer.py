"""Serializes a case as a self-contained scenario file."""

import yaml

from stallscope.scenarios.cases import Case
from stallscope.scenarios.models.geometry import Geometry, load_presets


def serialize_scenario(case: Case, include_model: bool = True) -> str:
    """Without `include_model`, omits `model` and `layers`, which do not describe a server."""
    document: dict[str, object] = {"name": case.scenario}
    excluded_fields = {"scenario", "model", "tokens", "mode"}
    if include_model:
        preset = load_presets().get(case.model.name)
        is_preset = preset and Geometry(**preset) == case.model
        geometry = case.model.model_dump(mode="json", exclude_defaults=True)
        document["model"] = case.model.name if is_preset else geometry
    else:
        excluded_fields.add("layers")
    if not case.requests:
        document |= {"tokens": [case.tokens], "modes": [case.mode]}
    document |= case.model_dump(mode="json", exclude_defaults=True, exclude=excluded_fields)
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None)
