"""Stages for the output check: false mismatches, and a wrong slice in mixed batches."""

import math
import random
from argparse import Namespace
from collections import Counter
from pathlib import Path

from server import Result, Server, Switch

from stallscope.harness import run
from stallscope.reports.schema.report import CaseReport

_COMPARISONS_PER_LENGTH = 7
_MAX_COMPARED_TOKENS = 4096
_MIXED_BATCH = """
requests:
  - {tokens: 100, output_tokens: 200}
  - {tokens: 1000, output_tokens: 4, start_after: 0, start_on: first_token}
"""
_ALONE = "requests: [{tokens: 1000, output_tokens: 4}]"


def run_scenario(server: Server, directory: Path, text: str, **keywords) -> list[CaseReport]:
    scenario = directory.with_suffix(".yaml")
    scenario.write_text(text)
    return run(scenario, url=server.url, out=directory, **keywords).report.cases


def count_false_mismatches(server: Server, directory: Path, options: Namespace) -> Result:
    """Compares cold, incremental and concurrent cases with their repeats."""
    directory.mkdir()
    max_tokens = min(options.long_tokens, _MAX_COMPARED_TOKENS)
    length_count = math.ceil(options.count / _COMPARISONS_PER_LENGTH) + 1
    lengths = random.Random(options.seed).sample(range(32, max_tokens), length_count)
    text = f"tokens: {lengths}\nengine: {{increment: {max_tokens // 4}, decode_tokens: 8}}"
    cases = [
        *run_scenario(server, directory / "alone", text, modes="single,incremental,decode"),
        *run_scenario(server, directory / "batched", text, modes="decode", concurrency=4),
    ]
    checks = [case.check for case in cases if case.check]
    return {
        "verdicts": Counter(case.label for case in cases),
        "comparison_count": sum(check.rows for check in checks),
        "max_distance": max(check.worst_error or 0 for check in checks),
        "other_cases": [case.summary for case in cases if case.verdict != "pass"][:3],
    }


def check_wrong_slice(server: Server, directory: Path, _: Namespace) -> Result:
    directory.mkdir()
    with server.enable_fault(Switch.WRONG_SLICE):
        cases = {
            "mixed": run_scenario(server, directory / "mixed", _MIXED_BATCH),
            "alone": run_scenario(server, directory / "alone", _ALONE),
        }
    cases["without_fault"] = run_scenario(server, directory / "without_fault", _MIXED_BATCH)
    return {name: (case.label, case.summary) for name, [case] in cases.items()}


STAGES = {"comparisons": count_false_mismatches, "wrong_slice": check_wrong_slice}
