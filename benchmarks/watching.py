"""Measures the watchdog's overhead: the same case with and without it, alternately.

python benchmarks/watching.py [--device cuda --model gemma-4-31b --tokens 32K --pairs 20]
"""

import argparse
import contextlib
import gc
import math
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from stallscope.harness.engine.observer import Observer
from stallscope.harness.targets.base import CaseContext
from stallscope.harness.targets.engine.fork_server import OPENMP_WAIT_SETTINGS
from stallscope.harness.targets.engine.target import EngineTarget
from stallscope.scenarios.cases import Case


class StepTimer(Observer):
    """Replaces the worker's publisher, and only times the step phase."""

    seconds = 0.0

    @contextlib.contextmanager
    def track_phase(self, phase: str) -> Any:
        started = time.monotonic()
        yield
        if phase == "step":
            self.seconds = time.monotonic() - started


def read_watchdog_cpu_seconds(samplers: list[psutil.Process]) -> float:
    return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in samplers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--tokens", default="8K")
    parser.add_argument("--pairs", type=int, default=200)
    arguments = parser.parse_args()

    os.environ.update(OPENMP_WAIT_SETTINGS | os.environ)
    import torch

    from stallscope.harness.engine.core import Engine
    from stallscope.kernels.beacon import beacon_file
    from stallscope.kernels.beacon.writer import Beacon

    gc.freeze()  # As the worker does.
    observer = StepTimer()
    engine = Engine(
        Beacon(beacon_file.create_beacon_file(), torch.device(arguments.device)), observer
    )
    with EngineTarget(arguments.device) as target, tempfile.TemporaryDirectory() as directory:
        descendants = psutil.Process().children(recursive=True)
        samplers = [each for each in descendants if "nvml" in str(each.cmdline())]
        for mode in ("single", "incremental"):
            fields = {"scenario": "cost", "model": arguments.model, "tokens": arguments.tokens}
            case = Case.model_validate(fields | {"mode": mode})
            ratios, cpu_seconds, seconds = [], 0.0, 0.0
            target.run_case(case, CaseContext(Path(directory)))  # Warms the worker.
            engine.run_case(case)
            for pair in range(arguments.pairs):
                # The order alternates, because the previous run affects caches and clocks.
                if pair % 2 == 0:
                    engine.run_case(case)
                before = read_watchdog_cpu_seconds(samplers)
                result = target.run_case(case, CaseContext(Path(directory)))
                cpu_seconds += read_watchdog_cpu_seconds(samplers) - before
                seconds += result.seconds
                if pair % 2:
                    engine.run_case(case)
                ratios.append(math.log(result.phase_seconds["step"] / observer.seconds))
            margin = 2 * statistics.stdev(ratios) / math.sqrt(len(ratios))
            print(
                f"{target.environment.device_name}, {mode}: stepping {observer.seconds:.2f} s; "
                f"watched {math.expm1(statistics.mean(ratios)):+.1%} ± {margin:.1%} (two standard "
                f"errors); the watchdog uses {cpu_seconds / seconds:.1%} of a core"
            )
    gc.unfreeze()  # Otherwise Triton reports leaks at exit.


if __name__ == "__main__":
    main()
