"""Times each command on a usual input and a far larger one, and on input past each limit.

python benchmarks/commands.py
"""

import contextlib
import resource
import tempfile
from pathlib import Path

from measuring import CLI, measure_command

CAPPED = f"import resource; resource.setrlimit({resource.RLIMIT_AS}, (2**31, 2**31)); {CLI}"
ALIASES = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 30))
PAST_A_LIMIT = {
    "size": "#" * 2**28,
    "nesting": "tokens: " + "[" * 100_000,
    "aliases": "a0: &a0 1\n" + "".join(ALIASES),
    "length": "tokens: " + "9" * 100_000,
    "cases": "tokens: {random: 1000000000, shortest: 1, longest: 16M}",
}
SIMULATED_DAY = """
from pathlib import Path
from stallscope.harness.process.tree import ProcessSample
from stallscope.harness.targets.command.detector import CommandDetector
from stallscope.harness.targets.command.sampler import INTERVAL
from stallscope.harness.targets.command.samples import CommandDetectorConfig, CommandSample
from stallscope.harness.watchdog.samples import GpuSample
from stallscope.harness.watchdog.timeline import Timeline
from stallscope.reports.environment import describe_environment
from stallscope.reports.schema.report import CaseReport, Report
from stallscope.reports.store.run_directory import RunDirectory

directory = RunDirectory.create(Path("day"))
detector = CommandDetector(CommandDetectorConfig(snapshot_seconds=10))
with Timeline(directory.get_case_directory("watch"), detector) as timeline:
    for tick in range(int(86400 / INTERVAL)):
        now, gpu = tick * INTERVAL, GpuSample(utilisation=99, watts=500)
        process = ProcessSample(cpu_seconds=now, resident_bytes=2**30, processes=3)
        fields = {"seconds": now, "runnable": now, "progress": tick, "process": process}
        timeline.add_sample(CommandSample(gpu=gpu, **fields))
fields = {"verdict": "inconclusive", "summary": "A day.", "evidence": timeline.build_evidence()}
case = CaseReport(id="watch", scenario="watch", rerun="true", **fields)
environment = describe_environment("command")
directory.save_report(Report(command="true", planned=1, environment=environment, cases=[case]))
"""


def build_run_arguments(name: str, cases: int) -> list[str]:
    lengths = ", ".join(str(100 + length) for length in range(cases // 4))
    Path(f"{name}.yaml").write_text(f"model: tiny\nlayers: 1\ntokens: {lengths}")
    return ["run", f"{name}.yaml", "--device", "cpu", "--out", name]


def main() -> None:
    for command in ("--help", "list", "check --model gemma-4-31b"):
        measure_command(command, CLI, *command.split())
    measure_command("a usage error", CLI, "run", "--tokens", "4q", exit_codes=(2,))
    for limit, text in PAST_A_LIMIT.items():
        Path("past.yaml").write_text(text)
        measure_command(
            f"past the limit on {limit}, within 2 GB", CAPPED, "run", "past.yaml", exit_codes=(2,)
        )

    for cases in (40, 400):
        measure_command(
            f"run, {cases} short cases", CLI, *build_run_arguments(f"run-{cases}", cases)
        )
        for command in ("report", "bundle", "run --resume"):
            measure_command(f"{command}, {cases} cases", CLI, *command.split(), f"run-{cases}")
    api = "from stallscope.harness import run; run('run-40.yaml', device='cpu')"
    measure_command("run(), 40 short cases", api)
    for cases in (4000, 40_000):
        arguments = [*build_run_arguments(f"plan-{cases}", cases), "--budget", "15"]
        measure_command(f"run for 15 s, of {cases:,} cases", CLI, *arguments, exit_codes=(3,))
        arguments = ["run", "--resume", f"plan-{cases}", "--budget", "15"]
        measure_command(f"resume for 15 s, of {cases:,} cases", CLI, *arguments, exit_codes=(3,))

    measure_command(
        "watch, 2 GB of output", CLI, "watch", "dd", "if=/dev/zero", "bs=1M", "count=2K"
    )
    measure_command("watch, a simulated day", SIMULATED_DAY)
    measure_command("report, of that day", CLI, "report", "day", exit_codes=(3,))
    saved_bytes = sum(path.stat().st_size for path in Path("day").rglob("*"))
    print(f"The day's directory holds {saved_bytes / 1e6:.1f} MB.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        main()
