"""Diagnoses for hangs in a kernel, a back end or the host code of our engine."""

from stallscope.harness.targets.engine.samples import (
    EngineSample,
    EngineStatus,
    ExternalLaunch,
)
from stallscope.harness.watchdog import classifier
from stallscope.harness.watchdog.samplers.tile_sample import TileSample
from stallscope.harness.watchdog.stall_window import StallWindow
from stallscope.reports.schema.report import Diagnosis, Location
from stallscope.reports.schema.verdicts import Cause

EngineStallWindow = StallWindow[EngineSample]
_HOST_SUMMARIES: dict[Cause, str] = {
    "host_deadlock": "Every thread of the worker is blocked.",
    "host_spin": "The worker's host code is in an infinite loop.",
}


def make_stall_hang(
    window: EngineStallWindow,
    cause: Cause,
    summary: str,
    why: list[str],
    location: Location | None = None,
) -> Diagnosis:
    excused_seconds = window.last.seconds - window.first.seconds - window.seconds
    not_slow = [
        f"No token and no tile was finished in {window.seconds:.2f} s.",
        "That does not count time in which the worker was starved or the job was suspended "
        f"({max(excused_seconds, 0):.2f} s).",
    ]
    if (status := window.last.status) and status.phase == "step":
        not_slow.append("It was stepping: not importing, compiling, allocating or checking.")
    return classifier.make_hang(window, cause, summary, why, not_slow, location)


def _format_span(noun: str, span: tuple[int, int]) -> str:
    return f"{noun} {span[0]:,}" if span[0] == span[1] else f"{noun}s {span[0]:,} to {span[1]:,}"


def describe_stop(window: EngineStallWindow) -> Diagnosis:
    why = ["The system showed it as stopped throughout, while the watchdog itself kept running."]
    return make_stall_hang(window, "process_stopped", "The worker was stopped by a signal.", why)


def describe_open_tile(window: EngineStallWindow, tiles: TileSample, on_gpu: bool) -> Diagnosis:
    tile = tiles.first_open
    parts = [f"layer {tiles.layer}"] * (tiles.layer is not None) + [f"kernel {tiles.kernel}"]
    if tile and tile.queries[1] >= tile.queries[0]:
        parts.append(_format_span("query row", tile.queries))
    if tile and tile.kv_tiles and tile.keys:
        parts.append(f"{_format_span('KV tile', tile.kv_tiles)} ({_format_span('key', tile.keys)})")
    location = Location(
        summary=", ".join(parts),
        layer=tiles.layer,
        kernel=tiles.kernel,
        query_rows=tile.queries if tile else None,
        kv_tiles=tile.kv_tiles if tile else None,
    )
    why = [
        f"Of the launch's {tiles.programs:,} programs, {tiles.done:,} finished, and "
        f"{tiles.open:,} started and stopped advancing."
    ]
    if not on_gpu and classifier.is_cpu_idle(window):
        return make_stall_hang(
            window, "host_deadlock", "The worker is blocked inside a tile.", why, location
        )
    return make_stall_hang(
        window, "kernel_spin", f"The kernel {tiles.kernel} never finishes.", why, location
    )


def describe_overdue_launch(
    window: EngineStallWindow, launch: ExternalLaunch, on_gpu: bool
) -> Diagnosis:
    location = Location(
        summary=f"layer {launch.layer}, back end {launch.kernel}, "
        + _format_span("query row", launch.queries),
        layer=launch.layer,
        kernel=launch.kernel,
        query_rows=launch.queries,
    )
    why = [
        f"Its earlier launches give a limit of {launch.suspicion_seconds:.1f} s, and this "
        f"launch has taken {window.seconds:.1f} s."
    ]
    cause: Cause = "kernel_spin"
    gpu_percent = window.last.gpu.utilisation if window.last.gpu else None
    if not launch.returned:
        why.append("In that time it allocated no memory and started no process, unlike a compiler.")
        if not on_gpu or gpu_percent == 0:
            busy_cause: Cause = "host_spin" if on_gpu else "kernel_spin"
            cause = "host_deadlock" if classifier.is_cpu_idle(window) else busy_cause
    return make_stall_hang(
        window, cause, f"A launch of {launch.kernel} never finishes.", why, location
    )


def describe_unmarked_kernel(window: EngineStallWindow) -> Diagnosis:
    why = ["The worker waits for a busy GPU, and no kernel with beacons is running."]
    return make_stall_hang(window, "kernel_spin", "A kernel with no beacons never finishes.", why)


def describe_stuck_host(window: EngineStallWindow, status: EngineStatus) -> Diagnosis:
    stage = f"in step {status.steps:,}" if status.phase == "step" else f"in {status.phase}"
    why = [
        f"The engine's loop stopped {stage}, with no tile open.",
        *classifier.describe_cpu(window),
    ]
    cause = classifier.classify_host(window)
    summary = _HOST_SUMMARIES.get(cause, "The worker stopped making progress.")
    return make_stall_hang(window, cause, summary, why)


def describe_overdue_phase(window: EngineStallWindow, status: EngineStatus) -> Diagnosis:
    if classifier.is_cpu_idle(window):
        return describe_stuck_host(window, status)
    activity = f"a call to {status.launch.kernel}" if status.launch else f"its {status.phase} phase"
    return Diagnosis(
        verdict="inconclusive",
        summary=f"The worker was still busy in {activity} after {window.seconds:.0f} s; the "
        "samples do not distinguish slow work from a hang.",
    )
