"""Slow but healthy runs. Each measures its slowdown, so that an ineffective control is visible."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import psutil

from stallscope.harness.drill import load
from stallscope.harness.drill.job import CLOCK_JUMP_MARKER, CLOCK_JUMP_SIGNAL
from stallscope.harness.targets.engine.samples import EngineDetectorConfig, EngineSample
from stallscope.reports.schema.report import CaseReport

_DISTURBANCE_SECONDS = 3
_STALL_TIMEOUT_SECONDS = EngineDetectorConfig.model_fields["stall_timeout_seconds"].default


@dataclass(frozen=True)
class ControlRun:
    case: CaseReport
    samples: list[EngineSample]
    directory: Path


@dataclass(frozen=True)
class JobProcesses:
    supervisor: psutil.Process
    worker: psutil.Process


Effect = tuple[bool, str]
"""Whether the control had its effect, and the measurement as text."""


@dataclass(frozen=True)
class Control:
    scenario: str
    measure_effect: Callable[[ControlRun], Effect]
    disturb_job: Callable[[JobProcesses], None] | None = None
    """Called once the engine has started its steps."""
    has_cold_cache: bool = False
    shares_device: bool = False
    lowers_priority: bool = False
    """Of the worker, which cannot raise it again without privileges."""

    @property
    def scenario_path(self) -> str:
        return str(files("stallscope.scenarios") / "builtin" / "controls" / f"{self.scenario}.yaml")


def _measure_compile_time(run: ControlRun) -> Effect:
    seconds = run.case.phase_seconds.get("compile", 0)
    return seconds > _STALL_TIMEOUT_SECONDS, f"compiled for {seconds:.1f} s"


def _measure_longest_launch(run: ControlRun) -> Effect:
    running = [sample for sample in run.samples if sample.tiles and sample.tiles.open]
    by_launch = itertools.groupby(running, lambda sample: sample.tiles and sample.tiles.launch)
    times = ([sample.seconds for sample in samples] for _, samples in by_launch)
    seconds = max((each[-1] - each[0] for each in times), default=0)
    return seconds > 2 * _STALL_TIMEOUT_SECONDS, f"one launch took {seconds:.1f} s"


def _measure_excused_time(run: ControlRun) -> Effect:
    seconds = run.case.excused_seconds
    return seconds > _STALL_TIMEOUT_SECONDS, f"could not run for {seconds:.1f} s"


def _measure_step_time(run: ControlRun) -> Effect:
    seconds = run.case.phase_seconds.get("step", 0)
    return seconds > _STALL_TIMEOUT_SECONDS, f"stepped for {seconds:.1f} s beside another process"


def _check_clock_jump(run: ControlRun) -> Effect:
    return (
        run.directory / CLOCK_JUMP_MARKER
    ).exists(), "Python's wall clock was moved a day, and then back two"


def _starve_worker(job: JobProcesses) -> None:
    core = {min(os.sched_getaffinity(0))}
    threads = [thread.id for thread in job.worker.threads()]
    with load.occupy_cores(4) as competitor_pids:
        for thread in threads:
            os.setpriority(os.PRIO_PROCESS, thread, 19)
        for thread in (*threads, *competitor_pids):
            os.sched_setaffinity(thread, core)
        time.sleep(_DISTURBANCE_SECONDS)
    for thread in threads:
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, os.sched_getaffinity(0))


def _suspend_job(job: JobProcesses) -> None:
    processes = [job.supervisor, *job.supervisor.children(recursive=True)]
    for action, pause in (
        (psutil.Process.suspend, _DISTURBANCE_SECONDS),
        (psutil.Process.resume, 0),
    ):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)
        time.sleep(pause)


def _jump_clock(job: JobProcesses) -> None:
    for _ in range(2):
        job.supervisor.send_signal(CLOCK_JUMP_SIGNAL)
        time.sleep(0.2)


CONTROLS = {
    "cold-compile": Control("cold-compile", _measure_compile_time, has_cold_cache=True),
    "long-kernel": Control("long-kernel", _measure_longest_launch),
    "starved-worker": Control(
        "many-steps", _measure_excused_time, _starve_worker, lowers_priority=True
    ),
    "shared-device": Control("many-steps", _measure_step_time, shares_device=True),
    "suspended-job": Control("many-steps", _measure_excused_time, _suspend_job),
    "clock-jump": Control("many-steps", _check_clock_jump, _jump_clock),
}
