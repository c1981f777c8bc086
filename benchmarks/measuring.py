"""Times a Python process from its start, and reads the peak memory of that process alone."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLI = "from stallscope.harness.cli import main; main()"


def measure_command(
    name: str, code: str, *arguments: object, exit_codes: tuple[int, ...] = (0, 1)
) -> None:
    command = [sys.executable, "-P", "-c", code, *map(str, arguments)]
    started, kilobytes = time.monotonic(), 0
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors) as process,
    ):
        # The figure that `wait4` gives would include a worker's.
        while process.poll() is None:
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                kilobytes = max([kilobytes, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
            time.sleep(0.005)
        errors.seek(0)
        stderr = errors.read()
    if process.returncode not in exit_codes or "Traceback" in stderr:
        sys.exit(f"{name} ended with {process.returncode}: {stderr}")
    print(f"{name:44} {time.monotonic() - started:6.2f} s {kilobytes / 1024:5.0f} MB", flush=True)
