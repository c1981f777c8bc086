"""Stages for `monitor`: the time to an incident, `--once`, recovery, false alarms and cost."""

import json
import random
import socket
import subprocess
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import httpx
import psutil
from server import SPIN_TOKENS, STALLSCOPE, Result, Server, Switch, summarize_cases

_SPIN_DECISECONDS = 80
_RECOVERY_TIMEOUT_SECONDS = 15


class MonitorProcess:
    def __init__(self, server: Server, directory: Path) -> None:
        directory.mkdir()
        self.directory, self._log_path = directory, directory / "monitor.log"
        self._command = [*STALLSCOPE, "monitor", *server.arguments]
        options = ["--listen", "0", "--on-hang", "date +%s.%N >> hook.log", "--out", "run"]
        with self._log_path.open("w") as log:
            self.process = psutil.Popen(
                [*self._command, *options], cwd=directory, stdout=log, stderr=log
            )
        measure_wait(lambda: " idle" in (log := self.read_log()) or " busy" in log, 30)
        self._health_url = self.read_log().split("listening: ")[1].split()[0]
        self._client = httpx.Client(trust_env=False)

    def read_log(self) -> str:
        return self._log_path.read_text()

    def read_hook_times(self) -> list[float]:
        path = self.directory / "hook.log"
        return list(map(float, path.read_text().split())) if path.exists() else []

    def is_healthy(self) -> bool:
        return self._client.get(self._health_url).is_success

    def read_cpu_seconds(self) -> float:
        processes = [self.process, *self.process.children(recursive=True)]
        return sum(sum(process.cpu_times()[:4]) for process in processes)

    def read_memory_mb(self) -> Result:
        """Of the monitor, the NVML sampler and its subreaper. PSS counts a shared page once."""
        processes = [self.process, *self.process.children(recursive=True)]
        sizes = [process.memory_full_info() for process in processes]
        return {
            "rss_mb": [size.rss // 10**6 for size in sizes],
            "total_pss_mb": sum(size.pss for size in sizes) // 10**6,
        }

    def run_once(self) -> Result:
        start_time, command = time.monotonic(), [*self._command, "--once", "--out", "once"]
        completed = subprocess.run(command, cwd=self.directory, capture_output=True, text=True)
        (self.directory / "once.log").write_text(completed.stdout + completed.stderr)
        return {
            "once_seconds": round(time.monotonic() - start_time, 2),
            "once_exit_code": completed.returncode,
            "once_has_bundle": (self.directory / "once/bundle.zip").exists(),
        }

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()


def measure_wait(condition: Callable[[], object], timeout_seconds: float) -> float | None:
    """Returns the seconds until `condition` held, or None at the timeout."""
    start_time = time.monotonic()
    while (elapsed := time.monotonic() - start_time) < timeout_seconds:
        if condition():
            return round(elapsed, 2)
        time.sleep(0.03)
    return None


def measure_incident(
    switch: Switch, server: Server, directory: Path, options: Namespace, has_probe: bool = True
) -> Result:
    """`hook_seconds` is from sending another client's prompt to the start of --on-hang."""
    is_spin = switch is Switch.SPIN_DECISECONDS
    value, tokens = (_SPIN_DECISECONDS, SPIN_TOKENS) if is_spin else (1, options.stall_tokens)
    body = json.dumps(server.build_body(tokens) | {"stream": True})
    with (
        server.enable_fault(switch, value),
        nullcontext() if has_probe else server.hide_probe(),
        closing(MonitorProcess(server, directory)) as monitor,
    ):
        with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
            start_time = time.time()
            connection.request(
                "POST", "/v1/completions", body, {"Content-Type": "application/json"}
            )
            measure_wait(monitor.read_hook_times, options.stage_timeout)
            figures = {"is_healthy_in_stall": monitor.is_healthy()} | monitor.run_once()
            connection.sock.shutdown(socket.SHUT_RDWR)
        figures["recovery_seconds"] = measure_wait(monitor.is_healthy, _RECOVERY_TIMEOUT_SECONDS)
    delays = [round(hook_time - start_time, 2) for hook_time in monitor.read_hook_times()]
    return {"hook_seconds": delays, **figures, **summarize_cases(directory / "run")}


def send_mixed_load(server: Server, options: Namespace) -> None:
    """A burst, a long prefill, a cancelled prefill and an idle period."""
    long_tokens = options.long_tokens
    with ThreadPoolExecutor(8) as pool:
        lengths = [random.randint(8, long_tokens // 16) for _ in range(8)]
        list(pool.map(partial(server.send_request, output_tokens=32, timeout=600), lengths))
    server.send_request(random.randint(long_tokens // 2, long_tokens), 4, timeout=600)
    with suppress(httpx.TimeoutException):
        server.send_request(long_tokens // 2, 4, timeout=0.2)
    time.sleep(random.uniform(0, 2 * options.idle_seconds))


def measure_soak(
    send_load: Callable[[Server, Namespace], None],
    server: Server,
    directory: Path,
    options: Namespace,
) -> Result:
    with closing(MonitorProcess(server, directory)) as monitor:
        start_time, start_cpu_seconds = time.monotonic(), monitor.read_cpu_seconds()
        while (elapsed := time.monotonic() - start_time) < options.seconds:
            send_load(server, options)
        cpu_percent = 100 * (monitor.read_cpu_seconds() - start_cpu_seconds) / elapsed
        figures = {"cpu_percent": round(cpu_percent, 2)} | monitor.read_memory_mb()
    return figures | summarize_cases(directory / "run")


STAGES = {
    "monitor_admission": partial(measure_incident, Switch.ADMISSION),
    "monitor_admission_pid": partial(measure_incident, Switch.ADMISSION, has_probe=False),
    "monitor_spin": partial(measure_incident, Switch.SPIN_DECISECONDS),
    "monitor_spin_pid": partial(measure_incident, Switch.SPIN_DECISECONDS, has_probe=False),
    "monitor_soak": partial(measure_soak, send_mixed_load),
    "monitor_passive": partial(measure_soak, lambda *_: time.sleep(1)),
}
