"""The schema of a scenario file. docs/scenarios.md describes each key."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from stallscope.scenarios.catalog import list_reproductions
from stallscope.scenarios.errors import describe_unknown
from stallscope.scenarios.lengths import split_list
from stallscope.scenarios.models.geometry import Geometry, Layer, LayerChoice, Name, load_presets
from stallscope.scenarios.models.shapes import define_optional_field
from stallscope.scenarios.strict import Length, StrictModel
from stallscope.scenarios.sweep import MAX_LENGTHS, Sweep
from stallscope.scenarios.traces import (
    MAX_REQUESTS,
    Trace,
    get_longest_prompt,
    validate_trace,
    validate_trace_size,
)

Mode = Literal["single", "chunked", "incremental", "decode", "trace"]
MODES: tuple[Mode, ...] = tuple(mode for mode in get_args(Mode) if mode != "trace")
"""The modes that apply to `tokens`. A scenario with `requests` has the mode `trace`."""
Architecture = Literal["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]
DEFAULT_MODEL = "gemma-4-31b"
MAX_POOL_BLOCKS = 2**24
MAX_BLOCK_SIZE = 2**16
BACKENDS = ("sdpa", "flex", "flash-attn")


class Neighbour(StrictModel):
    """Another request, already decoding when the case's own request arrives."""

    tokens: Length
    decode_tokens: Length = 64


class EngineSettings(StrictModel):
    dtype: Literal["bf16", "fp16"] = "bf16"
    block_size: Annotated[Length, Field(le=MAX_BLOCK_SIZE)] = 16
    token_budget: Length | None = None
    increment: Length = 2048
    decode_tokens: Length = 64
    max_length: Length | None = None
    full_pool_blocks: int | None = Field(default=None, ge=2, le=MAX_POOL_BLOCKS)
    sliding_pool_blocks: int | None = Field(default=None, ge=2, le=MAX_POOL_BLOCKS)
    state_pool_blocks: int | None = define_optional_field(ge=2, le=MAX_POOL_BLOCKS)
    tensor_parallel: int = Field(default=1, ge=1)
    neighbours: tuple[Neighbour, ...] = Field(default=(), max_length=256)
    admit_only: bool = False
    compile_for: Architecture | None = None


class Settings(StrictModel):
    """The fields that all cases of a scenario share."""

    model: Geometry = Field(default_factory=lambda: Geometry(**load_presets()[DEFAULT_MODEL]))
    layers: LayerChoice = "period"
    engine: EngineSettings = Field(default_factory=EngineSettings)
    backend: str | None = None
    """None selects our own kernels."""
    fault: str | None = None
    seed: int = Field(default=0, ge=0, lt=2**31)
    repeats: int = Field(default=1, ge=1, le=1_000_000)
    budget_seconds: float = Field(default=3600, gt=0)
    # Omitted at their defaults, because a saved plan's digest is a hash of this model's JSON.
    requests: Trace = Field(default=(), exclude_if=lambda requests: not requests)
    concurrency: int = Field(default=1, ge=1, le=MAX_REQUESTS, exclude_if=lambda count: count == 1)

    @field_validator("requests", mode="before")
    @classmethod
    def _validate_request_list(cls, value: object) -> object:
        if not isinstance(value, list | tuple):
            raise ValueError("expected a list, such as `[{tokens: 4K, output_tokens: 8}]`")
        validate_trace_size(len(value), 0)
        return value

    @field_validator("requests")
    @classmethod
    def _validate_requests(cls, requests: Trace) -> Trace:
        validate_trace(requests)
        return requests

    # Presets only. `load_scenario` resolves other models, so opening a saved case reads no file.
    @field_validator("model", mode="before")
    @classmethod
    def _resolve_preset(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        if value.strip().lower() not in load_presets():
            raise ValueError(describe_unknown("model", value, load_presets()))
        return load_presets()[value.strip().lower()]

    @field_validator("layers", mode="before")
    @classmethod
    def _parse_layers(cls, value: object) -> object:
        if value in ("period", "all"):
            return value
        if not str(value).isdecimal() or not int(str(value)):
            raise ValueError("must be period, all, or a number of layers")
        return int(str(value))

    @field_validator("backend")
    @classmethod
    def _validate_backend(cls, backend: str | None) -> str | None:
        if backend is None:
            return None
        module, colon, function = backend.partition(":")
        if not colon:
            if backend.lower() not in BACKENDS:
                raise ValueError(
                    describe_unknown("backend", backend, [*BACKENDS, "module:function"])
                )
            return backend.lower()
        if not all(name.isidentifier() for name in (*module.split("."), function)):
            raise ValueError(f"{backend[:80]!r} is not of the form package.module:function")
        return backend

    @model_validator(mode="after")
    def _validate_layers(self) -> Self:
        self.get_layer_stack()
        return self

    def _validate_workload(self, lengths: tuple[int, ...], modes: tuple[Mode, ...]) -> None:
        """Checks `tokens` and `modes` against `requests`, and the limits on the whole trace."""
        if self.requests:
            if (lengths, modes) != ((get_longest_prompt(self.requests),), ("trace",)):
                raise ValueError("`requests` replaces `tokens` and `modes`; give one or the other")
        elif "trace" in modes:
            raise ValueError("modes: the mode `trace` needs `requests`")
        elif self.concurrency == 1:
            return
        request_count = sum(request.count for request in self.requests) or 1
        token_count = sum(request.count * request.final_length for request in self.requests)
        neighbours = self.engine.neighbours
        try:
            validate_trace_size(
                self.concurrency * request_count + len(neighbours),
                self.concurrency * (token_count or max(lengths))
                + sum(neighbour.tokens + neighbour.decode_tokens for neighbour in neighbours),
            )
        except ValueError as error:
            key = "concurrency" if self.concurrency > 1 else "neighbours"
            raise ValueError(f"{key}: {error}") from None

    def get_layer_stack(self) -> list[Layer]:
        return self.model.get_attention_layers(self.layers, self.engine.tensor_parallel)


def _get_default_tokens(fields: dict[str, Any]) -> tuple[int, ...]:
    return (get_longest_prompt(fields["requests"]),) if fields["requests"] else ()


def _get_default_modes(fields: dict[str, Any]) -> tuple[Mode, ...]:
    return ("trace",) if fields["requests"] else MODES


class Scenario(Settings):
    name: Name
    description: str = ""
    tokens: tuple[Length, ...] = Field(default_factory=_get_default_tokens)
    """With `requests`, the longest prompt."""
    modes: tuple[Mode, ...] = Field(default_factory=_get_default_modes, min_length=1)

    @model_validator(mode="after")
    def _validate_tokens_or_requests(self) -> Self:
        if not self.tokens:
            raise ValueError("tokens: Field required, unless `requests` is given")
        self._validate_workload(self.tokens, self.modes)
        return self

    @field_validator("tokens", mode="before")
    @classmethod
    def _parse_tokens(cls, value: object) -> object:
        if isinstance(value, dict):
            return Sweep.model_validate(value).generate_lengths()
        lengths = split_list(value)
        if not 1 <= len(lengths) <= MAX_LENGTHS:
            raise ValueError(
                f"has {len(lengths):,} lengths; a scenario takes 1 to {MAX_LENGTHS:,}, "
                f"which is up to {MAX_LENGTHS * len(MODES):,} cases"
            )
        return lengths

    @field_validator("modes", mode="before")
    @classmethod
    def _parse_modes(cls, value: object) -> object:
        modes = [str(mode).lower() for mode in split_list(value)]
        for mode in modes:
            if mode not in get_args(Mode):
                raise ValueError(describe_unknown("mode", mode, MODES))
        return modes

    # Checked here and not in Settings, so that a saved case with an unknown fault still opens.
    @field_validator("fault")
    @classmethod
    def _validate_fault(cls, fault: str | None) -> str | None:
        if fault is None or fault.lower() == "none":
            return None
        if fault not in list_reproductions():
            raise ValueError(describe_unknown("fault", fault, ["none", *list_reproductions()]))
        return fault
