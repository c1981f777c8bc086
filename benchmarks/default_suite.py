"""Splits the default GPU suite's time into start-up, attention and the remainder.

Run `stallscope run` once before it, so that the compile cache is warm.
"""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from measuring import CLI
from torch.profiler import ProfilerActivity, profile

from stallscope.harness import open_run
from stallscope.harness.engine.core import Engine
from stallscope.harness.engine.worker.publisher import StatusPublisher
from stallscope.kernels.beacon import beacon_file
from stallscope.kernels.beacon.writer import Beacon
from stallscope.scenarios.cases import expand_scenario
from stallscope.scenarios.loader import load_scenario

ATTENTION_KERNELS = (
    "hopper_paged_attention",
    "hopper_latent_attention",
    "cluster_paged_attention",
    "two_pass_paged_attention",
    "paged_attention",
    "merge_splits",
)


def time_command() -> tuple[float, float]:
    """Total seconds, and start-up seconds: the time outside the cases, plus kernel loading."""
    with tempfile.TemporaryDirectory() as directory:
        out, started = Path(directory, "run"), time.monotonic()
        subprocess.run([sys.executable, "-P", "-c", CLI, "run", "--out", out], check=True)
        seconds, cases = time.monotonic() - started, open_run(out).report.cases
    phases = Counter[str]()
    for case in cases:
        phases.update(case.phase_seconds)
    print("Phases:", ", ".join(f"{name} {total:.1f} s" for name, total in phases.items()))
    outside_cases = seconds - sum(case.seconds for case in cases)
    return seconds, outside_cases + cases[0].phase_seconds["compile"]


def profile_kernels() -> Counter[str]:
    """The same cases again in this process, since a profiler would slow the command."""
    beacon = Beacon(beacon_file.create_beacon_file(), torch.device("cuda"))
    engine = Engine(beacon, StatusPublisher.create())
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        for case in expand_scenario(load_scenario("default").on_gpu):
            engine.run_case(case)
    durations = Counter[str]()
    for event in profiled.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            durations[event.name()] += event.duration_ns()
    return Counter({name: nanoseconds / 1e9 for name, nanoseconds in durations.items()})


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a CUDA GPU")
    seconds, start_up = time_command()
    kernels = profile_kernels()
    for name, total in kernels.most_common(12):
        print(f"{total:6.2f} s {name[:140]}")
    attention = sum(kernels[name] for name in ATTENTION_KERNELS)
    rest = seconds - start_up - attention
    print(
        f"{torch.cuda.get_device_name()}: {seconds:.1f} s, of which start-up {start_up:.1f} s, "
        f"attention {attention:.1f} s and the rest {rest:.1f} s ({rest / seconds:.0%})"
    )


if __name__ == "__main__":
    main()
