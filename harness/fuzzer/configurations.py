"""The settings under which each kind of target is fuzzed."""

from stallscope.harness.targets.base import Target
from stallscope.scenarios.cases import make_case
from stallscope.scenarios.schema import EngineSettings, Scenario, Settings
from stallscope.scenarios.strict import validate_input

_ENGINE_MODEL = "tiny"
# Two run the scheduler alone, each limited by a different pool. The last also checks the output.
_ENGINE_SETTINGS = (
    EngineSettings(
        token_budget=2048,
        max_length=16_384,
        full_pool_blocks=1025,
        sliding_pool_blocks=257,
        admit_only=True,
    ),
    EngineSettings(
        token_budget=512,
        max_length=8192,
        full_pool_blocks=513,
        sliding_pool_blocks=513,
        admit_only=True,
    ),
    EngineSettings(
        token_budget=1024, max_length=4608, full_pool_blocks=385, sliding_pool_blocks=257
    ),
)


def build_base_settings(seed: int, fault: str | None, backend: str | None) -> Settings:
    """Raises `InputError` for an unknown fault or back end, or a seed out of range."""
    fields = {"name": "fuzz", "tokens": 1, "model": _ENGINE_MODEL}
    return validate_input(
        Scenario, fields | {"seed": seed, "fault": fault, "backend": backend}, "fuzz"
    )


def list_configurations(target: Target, settings: Settings) -> list[Settings]:
    """A server has one, its own. None of them depends on `settings.fault`."""
    if not target.capabilities.applies_engine_settings:
        return [target.adapt_cases([make_case(settings, "fuzz", "single", 1)])[0]]
    return [
        settings.model_copy(update={"engine": engine})
        for engine in _ENGINE_SETTINGS
        if not (settings.backend and engine.admit_only)
    ]
