"""Measures how quickly `fuzz` finds each scheduler fault of the engine, and how far it shrinks.

python benchmarks/fuzz_faults.py [--seeds 10] [--faults cancel-leak none]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from stallscope.harness.fuzzer.api import fuzz
from stallscope.harness.runner.listener import RunListener
from stallscope.reports.schema.report import CaseReport, Report

FAULTS = (
    "swa-admission",
    "resume-deadlock",
    "cancel-leak",
    "abort-in-prefill",
    "pinned-chunks",
    "starvation",
)


class FindingTimer(RunListener):
    start_time = finding_seconds = 0.0

    def on_run_start(self, report: Report, directory: Path) -> None:
        self.start_time = time.monotonic()

    def on_case_end(self, case: CaseReport) -> None:
        self.finding_seconds = time.monotonic() - self.start_time


def measure_fault(fault: str, seeds: range, budget_seconds: float, device: str) -> None:
    finding_seconds, total_seconds, request_counts, labels = [], [], [], set()
    for seed in seeds:
        timer = FindingTimer()
        with tempfile.TemporaryDirectory() as directory:
            report = fuzz(
                fault=fault,
                seed=seed,
                budget=budget_seconds,
                max_findings=1,
                device=device,
                out=directory,
                listener=timer,
            ).report
        if not report.findings:
            print(f"  {fault}, seed {seed}: {report.cases[-1].summary}", flush=True)
        for finding in report.findings:
            assert finding.minimal
            finding_seconds.append(timer.finding_seconds)
            total_seconds.append(report.seconds)
            entries = finding.minimal.requests or []
            request_counts.append(sum(int(str(entry.get("count", 1))) for entry in entries))
            labels.add(f"{finding.label}, {finding.minimal.outcome}")
    line = f"{fault}: a finding for {len(finding_seconds)} of {len(seeds)} seeds"
    if finding_seconds:
        line += (
            f"; found in {statistics.median(finding_seconds):.1f} s (median), "
            f"{max(finding_seconds):.1f} s (worst); shrunk by {max(total_seconds):.1f} s (worst); "
            f"requests {request_counts}; {' | '.join(sorted(labels))}"
        )
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", nargs="+", default=[*FAULTS, "none"])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--budget", type=float, default=120)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    for fault in arguments.faults:
        # With no fault, a search takes its whole budget.
        seeds = range(1 if fault == "none" else arguments.seeds)
        measure_fault(fault, seeds, arguments.budget, arguments.device)


if __name__ == "__main__":
    main()
