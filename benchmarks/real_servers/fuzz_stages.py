"""Stages for `fuzz` and trace shrinking, and for the reproducers that they write."""

import random
import subprocess
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import httpx
from monitor_stages import MonitorProcess
from server import Result, Server, Switch

from stallscope.harness.fuzzer.api import fuzz
from stallscope.harness.shrinker.api import shrink
from stallscope.reports.schema.report import CaseReport

_INCIDENT_REQUEST_COUNT = 220
_FAULTS = {
    "admission": Switch.ADMISSION,
    "concurrency": Switch.CONCURRENCY,
    "abort": Switch.ABORT,
    "leak": Switch.CANCELLATION,
    "wrong_slice": Switch.WRONG_SLICE,
}


def run_fuzz(server: Server, directory: Path, options: Namespace, max_findings: int | None = None):
    return fuzz(
        url=server.url,
        pid=server.pid,
        seed=options.seed,
        budget=options.seconds,
        max_findings=max_findings,
        out=directory,
    ).report


def count_false_findings(server: Server, directory: Path, options: Namespace) -> Result:
    report = run_fuzz(server, directory, options)
    return {"cases": [(case.label, case.summary) for case in report.cases]}


def find_fault(switch: Switch, server: Server, directory: Path, options: Namespace) -> Result:
    with server.enable_fault(switch):
        report = run_fuzz(server, directory, options, max_findings=1)
    return {
        "search": report.cases[-1].summary,
        "findings": [*map(describe_finding, report.findings)],
    }


def shrink_incident(server: Server, directory: Path, options: Namespace) -> Result:
    """Mixed traffic, then one prompt that the admission fault never admits, then more."""

    def send_request(index: int, tokens: int, timeout: float) -> None:
        with suppress(httpx.TimeoutException):
            server.send_request(tokens, 1 + index % 8, 0.02 if index % 10 == 9 else timeout)

    lengths = [int(2 * 500 ** random.random()) for _ in range(_INCIDENT_REQUEST_COUNT)]
    with server.enable_fault(Switch.ADMISSION):
        with closing(MonitorProcess(server, directory)), ThreadPoolExecutor(8) as pool:
            for batch, timeout in ((lengths, 60), ([options.stall_tokens, *lengths[:7]], 4)):
                list(pool.map(partial(send_request, timeout=timeout), range(len(batch)), batch))
        run = shrink(directory / "run", url=server.url, pid=server.pid, budget=options.seconds)
    return {"findings": [*map(describe_finding, run.report.findings)]}


def describe_finding(finding: CaseReport) -> Result:
    minimal = finding.minimal
    if not minimal:
        return {"label": finding.label}
    details = minimal.model_dump(include={"outcome", "summary", "requests"})
    return {"label": finding.label, "trial_count": len(minimal.trials), **details}


def run_reproducer(name: str, server: Server, directory: Path, options: Namespace) -> Result:
    """Runs the script of a `fuzz_NAME` stage, which may be copied from another server's run."""
    [script] = directory.parent.glob(f"fuzz_{name}{options.suffix}/cases/*/reproduce.py")

    def run_script() -> tuple[int, str]:
        # -I and -S leave the script only the standard library.
        command = [sys.executable, "-IS", script, server.url]
        process = subprocess.run(command, capture_output=True, text=True, timeout=300)
        return process.returncode, (process.stdout + process.stderr).strip().rpartition("\n")[2]

    with server.enable_fault(_FAULTS[name]):
        with_fault = run_script()
    return {"with_fault": with_fault, "without_fault": run_script()}


STAGES = {
    "fuzz_healthy": count_false_findings,
    **{f"fuzz_{name}": partial(find_fault, switch) for name, switch in _FAULTS.items()},
    **{f"reproduce_{name}": partial(run_reproducer, name) for name in _FAULTS},
    "shrink_incident": shrink_incident,
}
