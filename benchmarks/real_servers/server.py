"""A client of the server that serve.py runs, and of its fault switches."""

import json
import random
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parent / "plugin"))

import httpx
from stallscope_faults import switches
from stallscope_faults.switches import Switch

from stallscope.harness.probe.payload.stallscope_probe import layout
from stallscope.harness.watchdog.samplers.probe.discovery import list_tree_pids

PLUGIN_DIRECTORY = Path(switches.__file__).parents[1]
STALLSCOPE = [sys.executable, "-P", "-c", "from stallscope.harness.cli import main; main()"]
SPIN_TOKENS = 6000
Result = dict[str, object]


class Server:
    def __init__(self, directory: Path, start_timeout: float) -> None:
        """Waits until the server in `directory` answers."""
        self.directory, deadline = directory, time.monotonic() + start_timeout
        while True:
            with suppress(OSError, ValueError, httpx.HTTPError):
                self._connect()
                return
            if time.monotonic() > deadline or (directory / "ended").exists():
                sys.exit(f"the server does not answer; see {directory / 'server.log'}")
            time.sleep(0.2)

    def _connect(self) -> None:
        self.pid = int((self.directory / "pid").read_text())
        self.url = f"http://127.0.0.1:{(self.directory / 'port').read_text()}"
        self.arguments = ["--url", self.url, "--pid", str(self.pid)]
        self.switches = switches.open_switches(self.directory / "switches")
        self.client = httpx.Client(base_url=self.url, trust_env=False, timeout=60)
        if not (self.directory / "ready").exists():
            self.client.get("/health", timeout=5).raise_for_status()
            (self.directory / "ready").touch()
        self._model = self.client.get("/v1/models").json()["data"][0]["id"]

    def build_body(self, prompt_tokens: int, output_tokens: int = 1) -> dict[str, object]:
        return {
            "model": self._model,
            "prompt": random.choices(range(10, 250), k=prompt_tokens),
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
        }

    def send_request(
        self, prompt_tokens: int, output_tokens: int = 1, timeout: float = 60
    ) -> float:
        """Sends a cold prompt, and returns the seconds until its whole response."""
        body = self.build_body(prompt_tokens, output_tokens)
        request = self.client.build_request("POST", "/v1/completions", json=body, timeout=timeout)
        start_time = time.perf_counter()
        self.client.send(request).raise_for_status()
        return time.perf_counter() - start_time

    @contextmanager
    def enable_fault(self, switch: Switch, value: int = 1) -> Iterator[None]:
        """On exit, one more request makes the plugin release all that the fault held."""
        if switch is Switch.SPIN_DECISECONDS:
            self.switches[switch] = 1  # The kernel compiles on its first launch.
            self.send_request(SPIN_TOKENS)
        self.switches[switch] = value
        try:
            yield
        finally:
            self.switches[switch] = 0
            with suppress(httpx.TransportError):
                self.send_request(8)

    @contextmanager
    def hide_probe(self) -> Iterator[None]:
        """Clears each segment's magic number, so that stallscope does not find the probe."""
        paths = []
        for pid in list_tree_pids(self.pid):
            for path in Path(f"/proc/{pid}/fd").glob("*"):
                with suppress(OSError):
                    paths += [path] * (layout.SEGMENT_NAME in str(path.readlink()))

        def write_magic(number: int) -> None:
            for path in paths:
                with path.open("r+b") as file:
                    file.write(number.to_bytes(8, "little"))

        write_magic(0)
        try:
            yield
        finally:
            write_magic(layout.MAGIC)


def read_cases(run_directory: Path) -> list[dict]:
    return json.loads((run_directory / "report.json").read_bytes())["cases"]


def summarize_cases(run_directory: Path) -> Result:
    cases = read_cases(run_directory)
    keys = ("tokens", "verdict", "cause", "detect_seconds", "location", "summary", "why")
    others = [{key: case[key] for key in keys} for case in cases if case["verdict"] != "pass"]
    return {"pass_count": len(cases) - len(others), "other_cases": others[:3]}
