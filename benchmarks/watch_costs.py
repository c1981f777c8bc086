"""Measures the overhead of `watch` and the pytest plugin, and the time to a deadlock verdict.

python benchmarks/watch_costs.py [watch] [pytest] [deadlocks]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.stuck_programs import STUCK

STALLSCOPE = [str(Path(sys.executable).with_name("stallscope"))]
PYTEST = [sys.executable, "-m", "pytest", "-q"]
LARGE_SUITE_TEST_COUNT = 5000
TIME_PROGRESS_CALL = """
import timeit
from stallscope.harness import progress
print(round(min(timeit.repeat(progress, number=10**5)) * 10**4), "ns")
"""


def time_command(command: list[str], directory: Path) -> float:
    start_time = time.perf_counter()
    subprocess.run(
        command, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True, process_group=0
    )
    return time.perf_counter() - start_time


def measure_overhead(
    baseline: list[str], command: list[str], directory: Path, pair_count: int = 11
) -> float:
    """The median difference over `pair_count` pairs of runs."""
    return statistics.median(
        time_command(command, directory) - time_command(baseline, directory)
        for _ in range(pair_count)
    )


def measure_watch(directory: Path) -> None:
    for command in (["true"], ["sleep", "1"]):
        for options in ([], ["--stall-after", "60"]):
            arguments = ["watch", *options, "--", *command]
            seconds = measure_overhead(command, [*STALLSCOPE, *arguments], directory)
            print(f"{' '.join(arguments)}: {seconds:+.3f} s", flush=True)
    for label, prefix in (("unwatched", []), ("watched", [*STALLSCOPE, "watch"])):
        print(f"progress(), {label}: ", end="", flush=True)
        subprocess.run([*prefix, sys.executable, "-c", TIME_PROGRESS_CALL], cwd=directory)


def measure_pytest(directory: Path) -> None:
    suite = directory / "test_suite.py"
    suite.write_text("def test_one(): pass\n")
    seconds = measure_overhead([*PYTEST, "-p", "no:stallscope"], PYTEST, directory)
    print(f"the plugin, not enabled: {seconds:+.3f} s", flush=True)
    seconds = measure_overhead(PYTEST, [*PYTEST, "--stallscope"], directory)
    print(f"--stallscope, one test: {seconds:+.3f} s", flush=True)
    suite.write_text("".join(f"def test_{n}(): pass\n" for n in range(LARGE_SUITE_TEST_COUNT)))
    time_command([*PYTEST, "--collect-only"], directory)  # Caches the rewritten module.
    for options in ([], ["--junitxml=junit.xml"]):
        baseline = [*PYTEST, *options]
        seconds = measure_overhead(baseline, [*baseline, "--stallscope"], directory, 3)
        milliseconds = 1000 * seconds / LARGE_SUITE_TEST_COUNT
        print(f"{' '.join(['--stallscope', *options])}: {milliseconds:+.2f} ms a test", flush=True)


def measure_deadlocks(directory: Path) -> None:
    total_seconds, detect_seconds = [], []
    for name, program in STUCK.items():
        options = ["--out", name, "--kill-after", "0.1"]
        command = [*STALLSCOPE, "watch", *options, "--", *program.build_command(directory)]
        total_seconds.append(time_command(command, directory))
        (case,) = json.loads((directory / name / "report.json").read_bytes())["cases"]
        detect_seconds.append(case["detect_seconds"])
    for label, values in (("verdict", detect_seconds), ("start to exit", total_seconds)):
        print(f"{len(STUCK)} deadlocks, {label}: {min(values):.2f} to {max(values):.2f} s")


if __name__ == "__main__":
    benchmarks = {"watch": measure_watch, "pytest": measure_pytest, "deadlocks": measure_deadlocks}
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}")
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as temporary_directory:
            benchmarks[name](Path(temporary_directory))
