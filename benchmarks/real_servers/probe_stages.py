"""Stages for `run` and `shrink`: detection times, false alarms and the probe's cost."""

import os
import statistics
import subprocess
import time
from argparse import Namespace
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from server import SPIN_TOKENS, STALLSCOPE, Result, Server, Switch, read_cases, summarize_cases

_SPIN_DECISECONDS = 45


def run_command(
    server: Server,
    directory: Path,
    arguments: list[object],
    timeout: float | None = None,
    has_gpm: bool = True,
) -> None:
    environment = os.environ | ({} if has_gpm else {"STALLSCOPE_DISABLE_GPM": "1"})
    with directory.with_suffix(".log").open("w") as log:
        command = [*STALLSCOPE, *map(str, arguments), *server.arguments]
        subprocess.run(command, env=environment, stdout=log, stderr=log, timeout=timeout)


def run_lengths(server: Server, directory: Path, lengths: list[int], **keywords) -> Result:
    tokens = ", ".join(map(str, lengths))
    arguments = ["run", "--tokens", tokens, "--modes", "single", "--out", directory]
    run_command(server, directory, arguments, **keywords)
    return summarize_cases(directory)


def count_false_alarms(server: Server, directory: Path, options: Namespace) -> Result:
    """Lengths from 2 to 20,000, most of them short. `healthy_long` adds the last request."""
    count, max_tokens = options.count - 1, min(options.long_tokens, 20_000)
    lengths = [index + 1 + int(max_tokens ** (index / count)) for index in range(count)]
    return run_lengths(server, directory, lengths)


def run_long_request(server: Server, directory: Path, options: Namespace) -> Result:
    return run_lengths(server, directory, [options.long_tokens])


def measure_fault(
    switch: Switch,
    server: Server,
    directory: Path,
    options: Namespace,
    has_probe: bool = True,
    has_gpm: bool = True,
) -> Result:
    is_spin = switch is Switch.SPIN_DECISECONDS
    value, tokens = (_SPIN_DECISECONDS, SPIN_TOKENS) if is_spin else (1, options.stall_tokens)
    with server.enable_fault(switch, value), nullcontext() if has_probe else server.hide_probe():
        timeout = options.stage_timeout
        return run_lengths(server, directory, [tokens], timeout=timeout, has_gpm=has_gpm)


def count_shrink_trials(server: Server, directory: Path, options: Namespace) -> Result:
    """Shrinks the finding of the `admission` stage."""
    run_directory = directory.with_name(f"admission{options.suffix}")
    with server.enable_fault(Switch.ADMISSION):
        run_command(server, directory, ["shrink", run_directory], 2 * options.stage_timeout)
    minimal = read_cases(run_directory)[0]["minimal"]
    trials = [(trial["tokens"], trial["verdict"]) for trial in minimal["trials"]]
    return {"summary": minimal["summary"], "trial_count": len(trials), "trials": trials}


def measure_probe_cost(server: Server, _: Path, options: Namespace) -> Result:
    return {
        "prefill": measure_pairs(server, 8192, 1, options.seconds / 3),
        "decode": measure_pairs(server, 16, 16, options.seconds * 2 / 3),
    }


def measure_pairs(server: Server, prompt_tokens: int, output_tokens: int, seconds: float) -> Result:
    """Times a request with and without the probe's wrappers, in alternating order."""

    def time_request(is_probe_off: bool) -> float:
        server.switches[Switch.PROBE_OFF] = is_probe_off
        server.send_request(8)  # The server applies the switch between requests.
        return server.send_request(prompt_tokens, output_tokens)

    pairs: list[dict[bool, float]] = []
    try:
        time_request(False)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline or len(pairs) < 4:
            order = (True, False) if len(pairs) % 2 else (False, True)
            pairs.append({is_off: time_request(is_off) for is_off in order})
    finally:
        server.switches[Switch.PROBE_OFF] = 0
        server.send_request(8)
    percentages = [100 * (pair[False] / pair[True] - 1) for pair in pairs]
    lower, median, upper = statistics.quantiles(percentages)
    return {
        "pair_count": len(pairs),
        "seconds_without_probe": round(statistics.median(pair[True] for pair in pairs), 4),
        "median_cost_percent": round(median, 2),
        # The notch of a box plot: about a 95% confidence interval for the median.
        "margin_percent": round(1.57 * (upper - lower) / len(pairs) ** 0.5, 2),
    }


def measure_spin_under_serve(server: Server, _: Path, options: Namespace) -> Result:
    """The core dump that names the kernel ends the server."""
    deadline = time.monotonic() + options.stage_timeout
    with server.enable_fault(Switch.SPIN_DECISECONDS, 150):
        (server.directory / "forward").touch()
        while not (server.directory / "ended").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
    return summarize_cases(server.directory / "spin_serve")


STAGES = {
    "healthy": count_false_alarms,
    "healthy_long": run_long_request,
    "spin": partial(measure_fault, Switch.SPIN_DECISECONDS),
    "spin_pid": partial(measure_fault, Switch.SPIN_DECISECONDS, has_probe=False),
    "spin_no_gpm": partial(measure_fault, Switch.SPIN_DECISECONDS, has_gpm=False),
    "spin_serve": measure_spin_under_serve,
    "admission": partial(measure_fault, Switch.ADMISSION),
    "admission_pid": partial(measure_fault, Switch.ADMISSION, has_probe=False),
    "shrink": count_shrink_trials,
    "cost": measure_probe_cost,
}
