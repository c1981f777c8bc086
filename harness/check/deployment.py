"""The settings under which a model is checked."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from stallscope.harness.check.engines import EngineRelease
from stallscope.harness.check.gpus import GpuModel, resolve_gpu
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.lengths import MAX_TOKENS
from stallscope.scenarios.models.geometry import Geometry
from stallscope.scenarios.strict import Length, StrictModel
from stallscope.scenarios.units import GIB, parse_count, parse_gib

Count = Annotated[int, BeforeValidator(parse_count)]
_DEFAULT_STEP_TOKENS = 8192
_KV_DTYPES = {
    **dict.fromkeys(("auto", "bf16", "bfloat16"), "bf16"),
    **dict.fromkeys(("fp16", "float16", "half"), "fp16"),
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"), "fp8"),
}


class Deployment(StrictModel):
    engine: EngineRelease = EngineRelease()
    gpu: GpuModel | None = None
    block_size: Count = Field(default=16, ge=1, le=MAX_TOKENS)
    pool_blocks: Count | None = Field(default=None, ge=2, le=2**32)
    chunk_size: Length | None = None
    max_length: Length | None = None
    tensor_parallel: int = Field(default=1, ge=1)
    kv_memory_gib: Annotated[float, BeforeValidator(parse_gib)] | None = Field(
        default=None, gt=0, le=2**20
    )
    kv_dtype: Literal["bf16", "fp16", "fp8"] = "bf16"
    async_scheduling: bool = True
    pipeline_parallel: int = Field(default=1, ge=1)
    is_running: bool = False
    """True for a running server, whose unrevealed settings may differ from the defaults."""
    is_block_size_assumed: bool = False
    """True if `block_size` is the engine's default, which a running server may have changed."""
    recycles_blocks: bool = True
    """False if local attention layers keep their blocks, as full attention layers do."""
    reserves_whole_prompt: bool = True
    """False if admission considers only a prompt's first chunk."""

    @field_validator("engine", mode="before")
    @classmethod
    def _parse_engine(cls, value: object) -> EngineRelease:
        return value if isinstance(value, EngineRelease) else EngineRelease.parse(str(value))

    @field_validator("gpu", mode="before")
    @classmethod
    def _resolve_gpu(cls, value: object) -> GpuModel | None:
        return None if value is None else resolve_gpu(str(value))

    @field_validator("kv_dtype", mode="before")
    @classmethod
    def _normalize_kv_dtype(cls, value: object) -> object:
        return _KV_DTYPES.get(str(value).lower(), value)

    @property
    def element_bytes(self) -> int:
        return 1 if self.kv_dtype == "fp8" else 2

    @property
    def memory_bytes(self) -> int | None:
        """The memory for KV on one rank. Taken from the GPU alone, it is an upper bound."""
        gib = self.kv_memory_gib or (self.gpu and self.gpu.memory_gib)
        return int(gib * GIB) if gib else None

    @property
    def step_tokens(self) -> int:
        """`chunk_size`, else the default of vLLM's API server on this GPU."""
        if self.chunk_size:
            return self.chunk_size
        if self.engine.name != "vllm" or not self.gpu or not self.gpu.memory_gib:
            return _DEFAULT_STEP_TOKENS
        if self.gpu.memory_gib < 70 or self.gpu.name in ("a100", "gb10"):
            return 2048
        is_large = self.gpu.memory_gib >= 160 and self.engine.is_vllm_since((0, 36))
        return 16_384 if is_large else _DEFAULT_STEP_TOKENS

    @property
    def is_chunk_size_unknown(self) -> bool:
        return self.is_running and not self.chunk_size

    @property
    def in_flight_tokens(self) -> int:
        """The tokens that may be scheduled before the blocks behind a window are released.

        If the chunk size is unknown, this is a lower bound, which cannot cause a false finding.
        """
        if self.is_chunk_size_unknown:
            return 1
        if not self.engine.is_vllm_since((0, 26)):
            return self.step_tokens
        return (self.pipeline_parallel + self.async_scheduling) * self.step_tokens

    def resolve_max_length(self, model: Geometry) -> tuple[int, str]:
        """The maximum length, and a description of its source."""
        for length, source in (
            (self.max_length, "given"),
            (model.max_seq_length, "max_seq_length in sentence_bert_config.json"),
            (model.intended_length, "the architecture's known default"),
            (model.position_limit, "the config's position limit"),
        ):
            if length and length > MAX_TOKENS:
                raise InputError(f"{source}, {length:,}, is over {MAX_TOKENS:,}; give --max-length")
            if length:
                return length, source
        raise InputError(f"{model.name} states no position limit; give --max-length")
