"""Times our attention beside FlashAttention-4, FlashMLA and vLLM's Triton kernel.

docs/kernels.md describes the method and how to install the peers.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path

import torch
import triton
from attention_shapes import GRID_SHAPES, LATENT_SHAPES, UNTUNED_SHAPES, Inputs, Shape

from stallscope.kernels.attention.triton_backend import TritonBackend, describe_gpu
from stallscope.kernels.beacon import beacon_file
from stallscope.kernels.beacon.writer import Beacon
from stallscope.kernels.interface import KernelComponents
from stallscope.kernels.tiles import choose_portable_tiles

AttentionCall = Callable[[], torch.Tensor]
OURS = "ours"
BASELINES = NO_BEACONS, PORTABLE, FA4, FLASH_MLA, VLLM = (
    "no-beacons",
    "portable",
    "fa4",
    "flash-mla",
    "vllm",
)
# Two correct kernels differ by about 0.005 in their worst row.
TOLERANCE = 0.02
ROUND_SECONDS = 0.1
LONG_CALL_SECONDS = 0.4
# From this size on a call takes 0.5 s or more, and several seconds on the slow baselines.
LARGE_SHAPE_FLOPS = 3e14


@dataclass(frozen=True)
class Result:
    shape: Shape
    seconds: dict[str, float]
    max_difference: float
    """The largest relative difference between a row of ours and that of a baseline."""

    def compute_speedup(self, baseline: str) -> float:
        return self.seconds[baseline] / self.seconds[OURS]


@cache
def get_backends() -> dict[str, TritonBackend]:
    device = torch.device("cuda")
    gpu, beacon = describe_gpu(device), Beacon(beacon_file.create_beacon_file(), device)
    return {
        OURS: TritonBackend(gpu, KernelComponents(), beacon),
        NO_BEACONS: TritonBackend(gpu, KernelComponents(), None),
        PORTABLE: TritonBackend(gpu, KernelComponents(choose_portable_tiles), beacon),
    }


def run_backend(backend: TritonBackend, inputs: Inputs) -> torch.Tensor:
    out = inputs.q.new_empty(inputs.out_shape)
    backend.compute_attention(inputs.q, inputs.k, inputs.v, out, inputs.batch, inputs.spec)
    return out


def create_peer_calls(shape: Shape, inputs: Inputs) -> dict[str, AttentionCall]:
    import peer_kernels  # type: ignore[import-not-found]

    batch, spec = inputs.batch, inputs.spec
    paging = (batch.kv_lens_on_device, batch.block_table)
    if shape in LATENT_SHAPES:
        return {FLASH_MLA: partial(peer_kernels.flash_mla, inputs.q, inputs.k, *paging, spec.scale)}
    tensors = (inputs.q, inputs.k, inputs.v, batch.query_starts, *paging)
    arguments = (*tensors, max(batch.query_lens), max(batch.kv_lens), spec.scale, spec.window)
    calls: dict[str, AttentionCall] = {
        FA4: partial(peer_kernels.fa4, *arguments, num_splits=0 if shape.is_decode else 1)
    }
    if not shape.is_decode and inputs.k.shape == inputs.v.shape:
        calls[VLLM] = partial(peer_kernels.vllm_triton, *arguments)
    return calls


def create_calls(shape: Shape, options: argparse.Namespace) -> dict[str, AttentionCall]:
    """Returns our call first, then each of `options.baselines` that supports `shape`."""
    inputs, names = Inputs(shape), {OURS, *options.baselines}
    if shape.count_flops() >= LARGE_SHAPE_FLOPS and not options.slow:
        names -= {PORTABLE, VLLM}
    calls: dict[str, AttentionCall] = {
        name: partial(run_backend, backend, inputs) for name, backend in get_backends().items()
    }
    if names - calls.keys() and inputs.spec.causal:
        calls |= create_peer_calls(shape, inputs)
    return {name: call for name, call in calls.items() if name in names}


def time_call(call: AttentionCall, repeat_count: int = 1) -> tuple[float, torch.Tensor]:
    """Returns the wall-clock seconds per call, host overhead included, and the last output."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeat_count):
        out = call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeat_count, out


def compute_max_difference(actual: torch.Tensor, expected: torch.Tensor) -> float:
    differences = [
        ((actual_rows - rows).float().norm(dim=-1) / rows.float().norm(dim=-1)).max()
        for actual_rows, rows in zip(
            torch.split(actual, 8192), torch.split(expected, 8192), strict=True
        )
    ]
    return float(torch.stack(differences).nan_to_num(torch.inf).max())


def measure_calls(shape: Shape, calls: dict[str, AttentionCall]) -> Result:
    first_output, max_difference, estimates = None, 0.0, {}
    for name, call in calls.items():
        # The first call loads the compiled kernel, which is negligible only for a large shape.
        if shape.count_flops() < LARGE_SHAPE_FLOPS:
            call()
        estimates[name], out = time_call(call)
        first_output = out if first_output is None else first_output
        max_difference = max(max_difference, compute_max_difference(out, first_output))
    samples = {
        name: [seconds] if seconds > LONG_CALL_SECONDS else []
        for name, seconds in estimates.items()
    }
    # The GPU's clock depends on its recent load, so each round has a warm-up and both orders run.
    short_names = [name for name in calls if not samples[name]]
    for name in short_names + short_names[::-1]:
        repeat_count = int(ROUND_SECONDS / estimates[name]) + 1
        time_call(calls[name], repeat_count)
        samples[name].append(time_call(calls[name], repeat_count)[0])
    mean_seconds = {name: statistics.fmean(seconds) for name, seconds in samples.items()}
    return Result(shape, mean_seconds, max_difference)


def fill_compile_caches(options: argparse.Namespace, shape: Shape) -> None:
    for call in create_calls(shape, options).values():
        time_call(call)


def format_row(result: Result, baselines: list[str]) -> str:
    shape, seconds = result.shape, result.seconds[OURS]
    cells = [shape.name, f"{1e3 * seconds:.3f}", f"{shape.count_flops() / seconds / 1e12:.0f}"]
    cells += [
        f"{result.compute_speedup(name):.2f}" if name in result.seconds else ""
        for name in baselines
    ]
    return f"| {' | '.join(cells)} | {result.max_difference:.4f} |"


def print_summary(results: list[Result]) -> None:
    prefills = [
        result for result in results if result.shape in GRID_SHAPES and not result.shape.is_decode
    ]
    for name in BASELINES:
        speedups = [result.compute_speedup(name) for result in prefills if name in result.seconds]
        if speedups:
            print(
                f"Prefill speedup over {name}, {len(speedups)} grid shapes: geometric mean "
                f"{statistics.geometric_mean(speedups):.3f}, minimum {min(speedups):.3f}"
            )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern to find in 'LAYER/BATCH/PAGE_SIZE'")
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=list(BASELINES))
    parser.add_argument(
        "--no-peers",
        dest="baselines",
        action="store_const",
        const=[NO_BEACONS, PORTABLE],
        help="time only this project's kernels",
    )
    parser.add_argument("--slow", action="store_true", help="time slow baselines on large shapes")
    parser.add_argument("--compile-jobs", type=int, default=0, help="compile first, in parallel")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a CUDA GPU")
    all_shapes = GRID_SHAPES + LATENT_SHAPES + UNTUNED_SHAPES
    shapes = [shape for shape in all_shapes if re.search(options.only, shape.name)]
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    if options.compile_jobs:
        short_shapes = [shape for shape in shapes if shape.batch not in ("64K", "256K")]
        with multiprocessing.get_context("spawn").Pool(options.compile_jobs) as pool:
            pool.map(partial(fill_compile_caches, options), short_shapes, chunksize=1)

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}")
    columns = ["shape", "ms", "TFLOP/s", *(f"x {name}" for name in options.baselines), "difference"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    results = []
    for shape in shapes:
        results.append(measure_calls(shape, create_calls(shape, options)))
        print(format_row(results[-1], options.baselines), flush=True)
        if options.json:
            options.json.write_text(json.dumps([asdict(result) for result in results], indent=1))
    print_summary(results)
    print("Kernels:", ", ".join(get_backends()[OURS].get_attention_kernel_names()))
    mismatches = [result.shape.name for result in results if result.max_difference > TOLERANCE]
    if mismatches:
        print(f"The outputs differ by more than {TOLERANCE} on {mismatches}", file=sys.stderr)
    return int(bool(mismatches))


if __name__ == "__main__":
    sys.exit(main())
