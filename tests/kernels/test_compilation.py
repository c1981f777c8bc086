"""Tiles fit every supported GPU, and the compiled code does not depend on a length."""

import itertools
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

from stallscope.harness.engine.faults.kernel import choose_128_tiles
from stallscope.kernels.attention import gluon_support, planner
from stallscope.kernels.attention.planner import TritonPlanner
from stallscope.kernels.interface import KernelComponents
from stallscope.kernels.problems import AttentionProblem
from stallscope.kernels.spec import Projection
from stallscope.kernels.tiles import (
    SHARED_MEMORY,
    Gpu,
    HeadShape,
    HopperClusterTiles,
    HopperTiles,
    Tiles,
    TwoPassTiles,
    choose_tiles,
    workspace_bytes,
)

# By default Triton specializes on an integer that is 1 or a multiple of 16.
LENGTHS = [[(2, 2)], [(16, 16)], [(1024, 2048)], [(17, 4097)] * 16, [(1, 1)], [(1, 4096)] * 3]
LATENT = {"head_dim": 576, "value_dim": 512, "is_latent": True}


class LaunchRecorder(TritonPlanner):
    def __init__(self, gpu):
        super().__init__(gpu, KernelComponents())
        self.launches = []

    def submit_launch(self, launch):
        self.launches.append(launch)

    def supports_gluon(self):
        return True


@pytest.fixture
def plan_attention(monkeypatch):
    """A function that returns the launches of a call with 8 heads, for 4 multiprocessors."""
    # Gluon kernels cannot be hashed while `TRITON_INTERPRET` is set.
    hopper_kernels = SimpleNamespace(
        by_tile_type=defaultdict(lambda: planner.paged_attention),
        get_cache_descriptor=lambda cache, cta_count: None,
    )
    monkeypatch.setattr(planner, "_import_hopper_kernels", lambda: hopper_kernels)

    def list_launches(capability, shape, lengths, page_size):
        recorder = LaunchRecorder(Gpu(capability, SHARED_MEMORY[capability], 4))
        problem = AttentionProblem.generate(lengths, shape, torch.device("cpu"), 8, 1, page_size)
        problem.run_attention(recorder)
        return recorder.launches

    return list_launches


def run_batches(implementation, backend, batches, **options):
    for lengths in batches:
        problem = implementation.create_problem(lengths, head_count=2, kv_head_count=1, **options)
        problem.run_attention(backend)
        indices = torch.arange(len(problem.q), device=implementation.device)
        backend.write_cache(problem.q, problem.q, indices, indices, Projection())


def record_compilations(monkeypatch):
    compilations = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **event: compilations.append(event["repr"])
    )
    return compilations


@pytest.mark.parametrize("implementation", ["cpu"], indirect=True)
@pytest.mark.parametrize("capability", [80, 90])
def test_lengths_are_unspecialized_arguments(implementation, capability):
    recorder = LaunchRecorder(Gpu(capability, SHARED_MEMORY[capability]))
    run_batches(implementation, recorder, LENGTHS, head_dim=32)
    # Prefill, decode, the merge and the write.
    assert len({launch.variant for launch in recorder.launches}) == 4
    for launch in recorder.launches:
        kernel = launch.kernel
        unspecialized = (
            getattr(kernel, "do_not_specialize", None) or kernel.kwargs["do_not_specialize"]
        )
        integers = {
            name
            for name, value in launch.arguments.items()
            if isinstance(value, int) and name.islower()
        }
        assert integers | {"launch"} == set(unspecialized)
        assert launch.compiler_options["enable_fp_fusion"] is True


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{"head_dim": 64}, {"head_dim": 512}, LATENT], ids=["64", "512", "latent"]
)
def test_new_length_does_not_compile(gpu_implementation, monkeypatch, options):
    backend = gpu_implementation.create_backend()
    run_batches(gpu_implementation, backend, [[(40, 40)], [(1, 40)]], **options)
    compilations = record_compilations(monkeypatch)
    run_batches(gpu_implementation, backend, LENGTHS, **options)
    assert compilations == []


@pytest.mark.parametrize(
    ("capability", "version", "page_size", "expected_type"),
    [
        (90, "3.9.0", 64, HopperClusterTiles),
        (90, "3.10.0", 128, HopperClusterTiles),
        (90, "3.9.0", 32, HopperTiles),
        (90, "3.6.0", 64, HopperTiles),
        (90, "3.9.0", 24, TwoPassTiles),
        (80, "3.9.0", 64, Tiles),
    ],
)
def test_kernel_selection_at_head_size_512(
    plan_attention, monkeypatch, capability, version, page_size, expected_type
):
    monkeypatch.setattr(gluon_support, "triton", SimpleNamespace(__version__=version))
    (launch,) = plan_attention(capability, HeadShape(512, 512), [(2, 2)], page_size)
    assert type(launch.constants["CONFIG"].tiles) is expected_type


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize(
    "shape",
    [HeadShape(328, 328), HeadShape(512, 512), HeadShape(576, 512, is_latent=True)],
    ids=["328", "512", "latent"],
)
def test_planned_buffers_are_within_workspace_bound(plan_attention, capability, shape):
    bound = workspace_bytes(8, 1, shape.head_dim, 1, Gpu(capability, SHARED_MEMORY[capability], 4))
    for lengths, page_size in itertools.product([[(2, 2)], [(1, 1024)]], [24, 16, 64]):
        tensors = plan_attention(capability, shape, lengths, page_size)[-1].tensors
        buffers = [tensors.get(name) for name in ("spill", "partials", "log_sums")]
        assert sum(buffer.nbytes for buffer in buffers if buffer is not None) <= bound


@pytest.fixture(scope="module")
def compile_layer():
    """Compiles in a subprocess, because Triton cannot compile while `TRITON_INTERPRET` is set."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-P", Path(__file__).with_name("compile_server.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:

        def send_request(**request):
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield send_request


# One tight fit for each architecture family. A compile takes 20 to 50 s of a core.
DEFAULT_TARGETS = {(86, 512), (89, 576), (100, 256), (120, 64)}


@pytest.mark.parametrize(
    ("capability", "head_dim"),
    [
        pytest.param(*target, marks=() if target in DEFAULT_TARGETS else pytest.mark.exhaustive)
        for target in itertools.product(SHARED_MEMORY, [64, 96, 128, 192, 256, 512, 576])
    ],
)
def test_kernels_fit_architecture(compile_layer, capability, head_dim):
    kernels = compile_layer(capability=capability, head_dim=head_dim)
    assert len(kernels) == 4, kernels
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_MEMORY[capability]


@pytest.mark.parametrize(
    ("head_dim", "page_size", "fault", "expected_name"),
    [
        (64, 16, None, "hopper_paged_attention"),
        (128, 16, "int32-offset", "hopper_paged_attention"),
        (256, 16, None, "hopper_paged_attention"),
        (512, 16, "kernel-barrier", "hopper_paged_attention"),
        pytest.param(
            512,
            64,
            "kernel-barrier",
            "cluster_paged_attention",
            marks=pytest.mark.skipif(not gluon_support.has_multicast(), reason="needs Triton 3.9"),
        ),
        (576, 16, "kernel-barrier", "hopper_latent_attention"),
    ],
)
def test_hopper_kernel_fits_and_invalidates_barriers(
    compile_layer, head_dim, page_size, fault, expected_name
):
    (kernel,) = compile_layer(
        capability=90,
        head_dim=head_dim,
        page_size=page_size,
        fault=fault,
        use_gluon=True,
        prefill_only=True,
    )
    assert (kernel["name"], kernel["valid_barrier_count"]) == (expected_name, 0)
    assert kernel["shared_bytes"] <= SHARED_MEMORY[90]


@pytest.mark.parametrize(("capability", "fault"), [(90, "kernel-barrier"), (120, "int32-offset")])
def test_kernel_faults_compile(compile_layer, capability, fault):
    kernels = compile_layer(capability=capability, head_dim=128, fault=fault, prefill_only=True)
    assert "paged_attention" in kernels[0]["name"], kernels


def test_oversized_tiles_are_rejected_ahead_of_time(compile_layer):
    response = compile_layer(capability=86, head_dim=256, fault="tile-overflow")
    assert "shared memory" in response["error"]


@pytest.mark.gpu
def test_oversized_tiles_are_rejected_at_launch(gpu_implementation):
    backend = gpu_implementation.create_backend(KernelComponents(choose_tiles=choose_128_tiles))
    with pytest.raises(triton.OutOfResources):
        gpu_implementation.create_problem([(40, 40)], head_dim=512).run_attention(backend)


@pytest.mark.parametrize(
    ("shape", "message"),
    [(HeadShape(1024, 1024), "head size 1024"), (HeadShape(576, 576), "V size 576")],
)
def test_head_size_above_maximum_is_rejected(shape, message):
    with pytest.raises(ValueError, match=message):
        choose_tiles(shape, Gpu(90, SHARED_MEMORY[90]), False)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"head_dim": 512}, LATENT], ids=["512", "latent"])
@pytest.mark.parametrize("lengths", [[(40, 40)], [(1, 70_000)], [(1, 300)] * 200])
def test_allocation_is_within_workspace_bound(gpu_implementation, lengths, options):
    problem = gpu_implementation.create_problem(lengths, head_count=8, kv_head_count=1, **options)
    backend, out = gpu_implementation.create_backend(), problem.q.new_empty(len(problem.q), 8, 512)
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_stats()["requested_bytes.all.current"]
    backend.compute_attention(
        problem.q, problem.k_cache, problem.v_cache, out, problem.batch, problem.spec
    )
    allocated_bytes = torch.cuda.memory_stats()["requested_bytes.all.peak"] - initial_bytes
    bound = workspace_bytes(8, 1, options["head_dim"], len(lengths), backend.gpu)
    assert allocated_bytes <= bound
