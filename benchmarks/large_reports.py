"""Times merge, compare, rendering and bundle on a large synthetic run, and redaction.

    python benchmarks/large_reports.py [--cases 10000] [--failing 100] [--timelines]

Each step is a process of its own, so its time includes Python's start. The cases are copies of
those in the saved run under tests/, evidence and all, with other lengths.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

from measuring import CLI, measure_command

from stallscope.reports.redaction.text import redact
from stallscope.reports.store.run_directory import RunDirectory

SAVED_RUN = RunDirectory(Path(__file__).parent.parent / "tests/reports/saved-run-1")
SHARD_COUNT = 4
RENDER_SCRIPT = (
    "import sys, pathlib; from stallscope.reports.store.run_directory import RunDirectory; "
    "directory = RunDirectory(pathlib.Path(sys.argv[1])); "
    "directory.render_report(directory.read_report())"
)
ADVERSARIAL_UNITS = [
    "a",
    "a.",
    "1.",
    "token=",
    "token=5,",
    "://a:",
    "eyJ-",
    "prompt:['",
    "--api-key ",
    "/home/",
    "a@b.",
    "1.2.3.4 ",
    "key a",
    "text='a' ... ",
    "Received request ",
]


def write_shard(path: Path, index: int, cases: int, failing_count: int, timelines: bool) -> None:
    saved = SAVED_RUN.read_report()
    plan = json.loads((SAVED_RUN.path / "plan.json").read_bytes())
    passed = next(case for case in saved.cases if case.verdict == "pass")
    directory, shard_cases = RunDirectory.create(path), []
    for tokens in range(index, cases + 1, SHARD_COUNT):
        template = saved.findings[0] if tokens > cases - failing_count else passed
        case_id = template.id.replace(str(template.tokens), str(tokens))
        # Shrinking takes the shortest failure of a kind, so only a few have trials.
        minimal = template.minimal if tokens <= cases - failing_count + 20 else None
        shard_cases.append(
            template.model_copy(update={"id": case_id, "tokens": tokens, "minimal": minimal})
        )
        case_path = directory.get_case_directory(case_id)
        case_path.mkdir()
        (case_path / "case.json").write_text(shard_cases[-1].model_dump_json(indent=1))
        # Without --timelines it is empty, which costs merge the same.
        (case_path / "timeline.jsonl").touch()
        if timelines:
            shutil.copy(SAVED_RUN.get_case_directory(template.id) / "timeline.jsonl", case_path)
    plan["cases"] = [(case.scenario, case.mode, case.tokens) for case in shard_cases]
    (path / "plan.json").write_text(json.dumps(plan))
    shard = {"cases": shard_cases, "planned": len(shard_cases), "shard": (index, SHARD_COUNT)}
    directory.save_report(saved.model_copy(update=shard))


def measure_redaction() -> None:
    for size in (100_000, 1_000_000):
        times = []
        for unit in ADVERSARIAL_UNITS:
            start = time.process_time()
            redact(unit * (size // len(unit)))
            times.append(time.process_time() - start)
        print(f"redact   {max(times):6.2f} s of CPU for the worst text of {size:,} characters")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--failing", type=int, default=100)
    parser.add_argument("--timelines", action="store_true", help="also time `stallscope report`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        shards, merged = (
            [Path(scratch, str(n + 1)) for n in range(SHARD_COUNT)],
            Path(scratch, "all"),
        )
        for index, path in enumerate(shards, 1):
            write_shard(path, index, options.cases, options.failing, options.timelines)
        print(
            f"{options.cases:,} cases, {options.failing:,} failing; load {os.getloadavg()[0]:.1f}"
        )
        measure_command("merge", CLI, "merge", *shards, "--out", merged)
        measure_command("compare", CLI, "compare", merged, merged)
        measure_command("render", RENDER_SCRIPT, merged)
        measure_command("bundle", CLI, "bundle", merged)
        if options.timelines:
            measure_command("report", CLI, "report", merged)
    measure_redaction()


if __name__ == "__main__":
    main()
