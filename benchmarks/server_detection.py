"""Stops or kills a llama.cpp server during a prefill, and times the verdict."""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support import llama_servers

from stallscope.harness import api
from stallscope.harness.runner.listener import RunListener
from stallscope.reports.schema.report import CaseReport

TRIALS = [(signal.SIGSTOP, False), (signal.SIGSTOP, True), (signal.SIGKILL, False)]


class PrefillSignaller(RunListener):
    def __init__(self, server: subprocess.Popen[bytes], signal_number: signal.Signals) -> None:
        self.server, self.signal_number = server, signal_number
        self.signal_time = self.seconds = 0.0

    def on_activity(self, case_id: str, text: str) -> None:
        if not self.signal_time and text.endswith("12,288 done"):
            self.server.send_signal(self.signal_number)
            self.signal_time = time.monotonic()

    def on_case_end(self, case: CaseReport) -> None:
        self.seconds = time.monotonic() - self.signal_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as directory:
        model = llama_servers.write_model(Path(directory, "tiny.gguf"))
        for signal_number, has_pid in TRIALS * rounds:
            with llama_servers.start_server(model, "--metrics") as server:
                signaller = PrefillSignaller(server, signal_number)
                target = {"url": server.url, "pid": server.pid if has_pid else None}
                out = tempfile.mkdtemp(dir=directory)
                run = api.run(tokens="30K", modes="single", out=out, listener=signaller, **target)
            trial_name = f"{signal_number.name}{', with --pid' * has_pid}"
            print(f"{trial_name}: {run.report.cases[0].label} after {signaller.seconds:.1f} s")


if __name__ == "__main__":
    main()
