"""Runs the drill, and compares each diagnosis with the expected one."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from stallscope.harness.drill import load
from stallscope.harness.drill.controls import CONTROLS, ControlRun, JobProcesses
from stallscope.harness.drill.expectations import EXPECTED
from stallscope.harness.drill.job import DrillJob
from stallscope.harness.engine.worker.protocol import CACHE_VARIABLE
from stallscope.harness.runner.options import Overrides, RunOptions
from stallscope.harness.targets.base import TargetConfig
from stallscope.harness.targets.engine.samples import EngineSample
from stallscope.harness.watchdog.timeline import CHECKPOINT_PREFIX
from stallscope.reports.schema.report import CaseReport
from stallscope.reports.store.case_directory import CaseDirectory
from stallscope.reports.store.run_directory import RunDirectory
from stallscope.scenarios.errors import InputError, describe_unknown

_MAX_DETECTION_SECONDS = 1
_POLL_INTERVAL_SECONDS = 0.05


@dataclass(frozen=True)
class DrillResult:
    name: str
    expected: str
    case: CaseReport
    """The case that must fail, or the control's only case."""
    is_correct: bool | None
    """None if it was skipped, or if a control had too little effect."""
    remark: str = ""


def select_drills(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The reproductions and the controls in `names`, or all of them if `names` is empty."""
    known_names = [*EXPECTED, *CONTROLS]
    for name in names:
        if name not in known_names:
            raise InputError(describe_unknown("reproduction or control", name, known_names))
    selected = set(names or known_names)
    return [name for name in EXPECTED if name in selected], [
        name for name in CONTROLS if name in selected
    ]


def run_drill(
    names: Sequence[str], job: DrillJob, device: str, directory: Path
) -> Iterator[DrillResult]:
    """The controls come first: they need few kernels, and the others compile in the meantime."""
    reproductions, controls = select_drills(names)
    control_scenarios = [
        CONTROLS[name].scenario_path for name in controls if not CONTROLS[name].has_cold_cache
    ]
    job.start_compiling([*control_scenarios, *reproductions])
    shares_device = any(CONTROLS[name].shares_device for name in controls)
    with load.prepare_device_load(device if shares_device else "cpu") as start_load:
        for name in controls:
            options = RunOptions([CONTROLS[name].scenario_path], target=TargetConfig(device))
            with start_load() if CONTROLS[name].shares_device else contextlib.nullcontext():
                result = _run_control(name, job, options, directory / name)
                case = result.case
                if result.is_correct is None and case.verdict == "pass" and case.tokens:
                    # The scenarios are short, so a fast machine may finish one too early.
                    longer = replace(options, overrides=Overrides(tokens=2 * case.tokens))
                    result = _run_control(name, job, longer, directory / f"{name}-longer")
            yield result
    if reproductions:
        reports = []
        for fault, out in ((None, directory / "faults"), ("none", directory / "faults-off")):
            overrides = Overrides(fault=fault)
            job.start_run(RunOptions(reproductions, overrides, TargetConfig(device), out=out))
            job.wait_for_run()
            reports.append(RunDirectory(out).read_report())
        for name in reproductions:
            faulty_cases, healthy_cases = (
                [case for case in report.cases if case.scenario == name] for report in reports
            )
            yield _check_reproduction(name, faulty_cases, healthy_cases)


def _check_reproduction(
    name: str, faulty_cases: list[CaseReport], healthy_cases: list[CaseReport]
) -> DrillResult:
    expected = EXPECTED[name]
    (case,) = (case for case in faulty_cases if re.search(expected.case_id_pattern, case.id))
    if case.verdict == "skipped":
        return DrillResult(name, expected.label, case, None, case.summary)
    text = f"{case.summary} {case.location.summary if case.location else ''}"
    if case.label != expected.label or not re.search(expected.text_pattern, text):
        return DrillResult(name, expected.label, case, False, text)
    if (case.detect_seconds or 0) - case.excused_seconds > _MAX_DETECTION_SECONDS:
        return DrillResult(name, expected.label, case, False, "detected too late")
    for other in (*faulty_cases, *healthy_cases):
        if other is not case and other.verdict not in ("pass", "skipped"):
            remark = f"{other.id} should pass: {other.label}"
            return DrillResult(name, expected.label, case, False, remark)
    return DrillResult(name, expected.label, case, True, "passes with the fault off")


def _check_control(name: str, run_directory: RunDirectory) -> DrillResult:
    control = CONTROLS[name]
    (case,) = run_directory.read_report().cases
    if case.verdict != "pass":
        is_correct = None if case.verdict == "skipped" else False
        return DrillResult(name, "pass", case, is_correct, case.summary)
    samples = [EngineSample.from_saved(line) for line in _read_sample_lines(run_directory)]
    is_effective, remark = control.measure_effect(ControlRun(case, samples, run_directory.path))
    if is_effective:
        return DrillResult(name, "pass", case, True, remark)
    return DrillResult(name, "pass", case, None, f"{remark}, which is below the stall timeout")


def _read_sample_lines(run_directory: RunDirectory) -> list[str]:
    """The complete sample lines of the run's only case, which may still be running."""
    for case_path in run_directory.cases_path.glob("*"):
        with contextlib.suppress(FileNotFoundError):
            lines = CaseDirectory(case_path).timeline_path.read_text("utf-8").split("\n")[1:-1]
            return [line for line in lines if not line.startswith(CHECKPOINT_PREFIX)]
    return []


def _has_started_steps(run_directory: RunDirectory) -> bool:
    samples = map(EngineSample.from_saved, _read_sample_lines(run_directory)[-1:])
    return any(sample.status and sample.status.steps for sample in samples)


def _run_control(name: str, job: DrillJob, options: RunOptions, out: Path) -> DrillResult:
    control, run_directory = CONTROLS[name], RunDirectory(out)
    if control.has_cold_cache:
        job.replace_worker({CACHE_VARIABLE: str(job.scratch / out.name)})
    processes = JobProcesses(psutil.Process(job.pid), psutil.Process(job.get_worker_pid()))
    job.start_run(replace(options, out=out))
    disturb_job = control.disturb_job
    while not job.wait_for_run(_POLL_INTERVAL_SECONDS):
        if disturb_job and _has_started_steps(run_directory):
            with contextlib.suppress(psutil.NoSuchProcess):
                disturb_job(processes)
            disturb_job = None
    if control.has_cold_cache or control.lowers_priority:
        job.replace_worker({})
    return _check_control(name, run_directory)
