"""A fixture that runs a test on each kernel implementation: CPU, portable and Hopper."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

import pytest
import torch

from stallscope.kernels.attention.gluon_support import is_gluon_supported
from stallscope.kernels.attention.triton_backend import TritonBackend, describe_gpu
from stallscope.kernels.beacon import beacon_file
from stallscope.kernels.beacon.writer import Beacon
from stallscope.kernels.cpu import CpuBackend
from stallscope.kernels.interface import Backend, KernelComponents
from stallscope.kernels.problems import AttentionProblem
from stallscope.kernels.tiles import (
    SHARED_MEMORY,
    Gpu,
    HeadShape,
    choose_portable_tiles,
    choose_tiles,
)

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@dataclass
class Implementation:
    name: str
    beacon: Beacon

    @property
    def device(self) -> torch.device:
        return self.beacon.device

    @property
    def is_interpreted(self) -> bool:
        return IS_INTERPRETED and self.name != "cpu"

    def create_backend(self, components: KernelComponents | None = None) -> Backend:
        components = components or KernelComponents()
        if self.name == "cpu":
            return CpuBackend(components, self.beacon)
        if self.name == "portable" and components.choose_tiles is choose_tiles:
            components = replace(components, choose_tiles=choose_portable_tiles)
        gpu = Gpu(90, SHARED_MEMORY[90], 8) if IS_INTERPRETED else describe_gpu(self.device)
        return TritonBackend(gpu, components, self.beacon)

    def get_supported_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Triton's interpreter has no bf16 arithmetic."""
        return torch.float16 if self.is_interpreted else dtype

    def create_problem(
        self,
        lengths,
        head_dim=128,
        value_dim=None,
        is_latent=False,
        dtype=torch.bfloat16,
        **options,
    ) -> AttentionProblem:
        shape = HeadShape(head_dim, value_dim or head_dim, is_latent)
        dtype = self.get_supported_dtype(dtype)
        return AttentionProblem.generate(lengths, shape, self.device, dtype=dtype, **options)

    def assert_matches_reference(self, problem: AttentionProblem, out=None) -> None:
        """Runs `problem`, unless `out` is given."""
        out = problem.run_attention(self.create_backend()) if out is None else out
        errors, epsilon = problem.compute_errors(out), torch.finfo(out.dtype).eps
        assert errors.max() < epsilon
        assert errors.square().mean().sqrt() < epsilon / 2


@pytest.fixture(params=["cpu", "portable", pytest.param("hopper", marks=pytest.mark.gpu)])
def implementation(request: pytest.FixtureRequest) -> Iterator[Implementation]:
    uses_gpu = request.param != "cpu" and not IS_INTERPRETED
    if uses_gpu and not torch.cuda.is_available():
        pytest.skip("needs a GPU, or TRITON_INTERPRET=1")
    if request.param == "hopper" and not (
        uses_gpu and torch.cuda.get_device_capability() == (9, 0) and is_gluon_supported()
    ):
        pytest.skip("needs a Hopper GPU, and a Triton that passes the self-test")
    beacon = Beacon(beacon_file.create_beacon_file(), torch.device("cuda" if uses_gpu else "cpu"))
    yield Implementation(request.param, beacon)
    beacon.close()
    os.close(beacon.descriptor)


@pytest.fixture
def gpu_implementation(implementation: Implementation) -> Implementation:
    if implementation.device.type != "cuda":
        pytest.skip("needs compiled kernels")
    return implementation
