"""plan.json: the cases of a run, saved for resuming, merging and shrinking."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from pydantic import ValidationError, field_validator, model_validator

from stallscope.reports.schema.record import Record, Text
from stallscope.reports.schema.report import CaseIdentity, CaseResult, Environment, Report
from stallscope.reports.store import paths
from stallscope.reports.store.run_directory import MAX_REPORT_BYTES, RunDirectory
from stallscope.scenarios.cases import Case, make_case
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.files import read_bytes
from stallscope.scenarios.lengths import format_length
from stallscope.scenarios.schema import MODES, Mode, Settings
from stallscope.scenarios.strict import Length

# A `Case` requires a geometry. A server's is unknown, so only its name is saved.
_PLACEHOLDER_GEOMETRY = {"layer_count": 1, "full": {"heads": 1, "kv_heads": 1, "head_dim": 64}}


@dataclass(frozen=True, slots=True)
class PlannedCase:
    case: Case
    command: str
    """Runs the case's scenario, once a length and modes are appended."""

    def build_identity(self, result: CaseResult) -> CaseIdentity:
        case, rerun = self.case, self.command
        if case.mode != "trace":
            modes: list[Mode] = [case.mode]
            # A difference between two modes appears only when both run.
            if result.verdict == "mismatch" and result.check:
                modes[:0] = [mode for mode in MODES if mode == result.check.compared_with]
            rerun += f" --tokens {format_length(case.tokens)} --modes {','.join(modes)}"
        return CaseIdentity(
            id=case.id,
            scenario=case.scenario,
            model=case.model.name,
            mode=case.mode,
            tokens=case.tokens,
            rerun=rerun,
        )


class SavedTarget(Record):
    """A run directory is untrusted, so `url` and `serve` are displayed and never used."""

    device: Text
    url: Text | None = None
    serve: Text | None = None
    devices: Text | None = None
    """The user's --device, if any. `device` is only the kind."""
    api: Text | None = None
    served_model: Text | None = None


class PlannedScenario(Record):
    settings: Settings
    command: Text

    @field_validator("settings", mode="before")
    @classmethod
    def _add_placeholder_geometry(cls, settings: Any) -> Any:
        model = settings.get("model") if isinstance(settings, dict) else None
        if isinstance(model, dict) and model.keys() == {"name"}:
            return settings | {"model": model | _PLACEHOLDER_GEOMETRY}
        return settings

    def dump_settings(self, is_server: bool) -> dict[str, Any]:
        """For a server, omits the geometry and the engine's defaults, which do not describe it."""
        # `settings` may be a `Case`, which has more fields.
        fields = set(Settings.model_fields) - ({"model", "layers"} if is_server else set())
        settings = self.settings.model_dump(
            mode="json", include=fields, exclude_none=True, exclude_defaults=is_server
        )
        return {"model": {"name": self.settings.model.name}} | settings


class Plan(Record):
    target: SavedTarget
    notes: list[Text]
    scenarios: dict[str, PlannedScenario]
    cases: list[tuple[str, Mode, Length]]
    """Scenario, mode and length. A shard has only its own cases, but every scenario."""
    stall_after_seconds: float | None = None

    @model_validator(mode="after")
    def _validate_scenario_names(self) -> Self:
        if not self.scenarios.keys() >= {name for name, _, _ in self.cases}:
            raise ValueError("a case names a scenario that is not in `scenarios`")
        return self

    @classmethod
    def load(cls, directory: RunDirectory) -> Self:
        path = directory.plan_path
        if not path.exists():
            raise InputError(
                f"{directory.path} has no {paths.PLAN_FILE}, so no case of it can be run"
            )
        try:
            return cls.from_saved(read_bytes(path, MAX_REPORT_BYTES))
        except ValidationError as error:
            raise InputError(f"{path} is damaged: {error.errors()[0]['msg']}") from None

    @cached_property
    def planned_cases(self) -> list[PlannedCase]:
        return [
            PlannedCase(
                make_case(self.scenarios[name].settings, name, mode, tokens),
                self.scenarios[name].command,
            )
            for name, mode, tokens in self.cases
        ]

    def create_report(
        self, command: str, environment: Environment, plan_id: str, shard: tuple[int, int] | None
    ) -> Report:
        return Report(
            command=command,
            notes=self.notes,
            shard=shard,
            plan_id=plan_id,
            planned=len(self.cases),
            environment=environment,
        )

    def replace_cases(self, cases: Iterable[tuple[str, Mode, int]]) -> "Plan":
        fields: dict[str, Any] = {name: getattr(self, name) for name in Plan.model_fields}
        fields["cases"] = list(cases)
        return Plan.model_construct(**fields)

    def dump_settings(self) -> dict[str, dict[str, Any]]:
        is_server = self.target.url is not None
        return {
            name: scenario.dump_settings(is_server) for name, scenario in self.scenarios.items()
        }

    def serialize(self) -> str:
        fields = self.model_dump(mode="json", exclude_none=True)
        for name, settings in self.dump_settings().items():
            fields["scenarios"][name]["settings"] = settings
        return json.dumps(fields, separators=(",", ":")) + "\n"

    def compute_digest(self) -> str:
        """Equal wherever the same cases are planned."""
        text = self.model_dump_json(include={"cases": True, "scenarios": {"__all__": {"settings"}}})
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def require_backend_named(cases: Iterable[Settings], named_backends: Iterable[str | None]) -> None:
    """Raises `InputError` if running `cases` would import a module that only their plan names."""
    backends = {case.backend for case in cases if case.backend and ":" in case.backend}
    if unconfirmed := sorted(backends.difference(named_backends)):
        raise InputError(
            f"--backend: the run used {unconfirmed[0]}, and a run directory cannot make stallscope "
            f"import code; to confirm it, add --backend {unconfirmed[0]}"
        )
