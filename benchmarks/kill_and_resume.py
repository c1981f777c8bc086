"""Kills runs at random moments, resumes each, and compares it with a run that was not killed.

    python benchmarks/kill_and_resume.py [--kills 50] [--seed 0] [--device cpu]

Exits with 1 if any kill leaves an invalid report, loses or repeats a finished case, changes a
result, or leaves a process, a shared-memory file or a temporary file. It cannot tell whose a new
file in /dev/shm is, so run it on a quiet machine, or with a /dev/shm of its own.
"""

import argparse
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.cli import run_stallscope, start_stallscope

from stallscope.reports.store.run_directory import RunDirectory

FAULTS = ["swa-admission", "mixed-batch", "worker-killed", "kernel-barrier"]
HEALTHY = "model: tiny\ntokens: [17, 1K+1, 2K+1]\n"
KILL_METHODS = [
    ("SIGKILL to the supervisor", os.kill, signal.SIGKILL),
    ("SIGKILL to the job", os.killpg, signal.SIGKILL),
    ("SIGTERM to the job", os.killpg, signal.SIGTERM),
    ("SIGKILL to the supervisor", os.kill, signal.SIGKILL),
    ("SIGINT to the job", os.killpg, signal.SIGINT),
]
SHARED_MEMORY = Path("/dev/shm")


def read_results(directory):
    cases = RunDirectory.open(directory).read_report().cases
    return [(case.id, case.label, case.location and case.location.layer) for case in cases]


def list_case_files(directory):
    """A case that ran again would have a new file."""
    return {path: path.stat().st_mtime_ns for path in directory.glob("cases/*/case.json")}


def kill_and_resume(arguments, directory, delay, method, expected):
    """Returns how many cases were finished at the kill, or None if the run ended before it.

    `start_stallscope` checks that no process remains.
    """
    _, send_signal, number = method
    temporary = directory.with_suffix(".tmp")
    temporary.mkdir()
    variables, shared_before = {"TMPDIR": str(temporary)}, set(SHARED_MEMORY.glob("*"))
    with start_stallscope(
        *arguments, "--out", directory, env=variables, start_new_session=True
    ) as process:
        while not directory.exists() and process.poll() is None:
            time.sleep(0.0005)
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=delay)
            return None
        send_signal(process.pid, number)
        process.communicate()
    report, finished = RunDirectory.open(directory).read_report(), list_case_files(directory)
    assert len(report.cases) <= len(finished), "the report has a case that is not on disk"

    resumed = run_stallscope("run", "--resume", directory, env=variables)
    assert resumed.returncode == 1, f"resuming ended with {resumed.returncode}: {resumed.stderr}"
    assert finished.items() <= list_case_files(directory).items(), "a finished case was run again"
    assert read_results(directory) == expected, (
        f"results differ: {set(read_results(directory)) ^ set(expected)}"
    )
    assert RunDirectory.open(directory).read_report().state == "finished", (
        "the run is not marked finished"
    )
    assert not (leftovers := list(temporary.glob("stallscope*"))), f"left behind: {leftovers}"
    assert not (leftovers := set(SHARED_MEMORY.glob("*")) - shared_before), (
        f"left behind: {leftovers}"
    )
    return len(finished)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    random_source, failures, finished = random.Random(options.seed), 0, Counter()
    with tempfile.TemporaryDirectory() as scratch:
        healthy, baseline = Path(scratch, "healthy.yaml"), Path(scratch, "baseline")
        healthy.write_text(HEALTHY)
        arguments = ["run", *FAULTS[:2], healthy, *FAULTS[2:], "--device", options.device]
        run_stallscope(*arguments, "--out", baseline)
        report = RunDirectory.open(baseline).read_report()
        expected, seconds = read_results(baseline), report.seconds
        print(f"Baseline: {report.verdict_summary} in {seconds:.1f} s")
        for attempt in itertools.count():
            if (number := failures + finished.total()) == options.kills:
                break
            # The first comes just as the directory appears.
            delay, method = (
                random_source.uniform(0, seconds) * bool(number),
                KILL_METHODS[number % len(KILL_METHODS)],
            )
            try:
                directory = Path(scratch, str(attempt))
                if (
                    count := kill_and_resume(arguments, directory, delay, method, expected)
                ) is None:
                    seconds = RunDirectory.open(directory).read_report().seconds
                    continue
                finished[count] += 1
                outcome = f"{count} cases kept, same result"
            except Exception as failure:
                failures += 1
                outcome = f"FAILED: {failure}"
            print(f"{method[0]} after {delay:.2f} s: {outcome}", flush=True)
    print(f"{options.kills - failures} of {options.kills} kills were survived")
    print("Kills by the number of cases finished:", dict(sorted(finished.items())))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
