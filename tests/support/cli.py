"""Runs the real command line, and checks that it leaves nothing behind."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-P", "-c", "from stallscope.harness.cli import main; main()"]
_MARK = "STALLSCOPE_TEST_MARK"


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the awaited condition never held"
        time.sleep(0.02)
    return value


def find_marked_processes(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(_MARK) == mark:
                found.append(process)
    return found


@contextmanager
def start_stallscope(*arguments, env=None, **popen):
    """Gives the process. On the way out, every descendant of it must be gone."""
    mark = uuid.uuid4().hex
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A job in the foreground of a terminal is treated differently, as a person can interrupt it.
    if "start_new_session" not in popen:
        popen.setdefault("process_group", 0)
    environment = os.environ | (env or {}) | {_MARK: mark}
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], env=environment, **pipes | popen)
    try:
        yield process
        wait_until(lambda: not find_marked_processes(mark), 20)
    finally:
        for leftover in find_marked_processes(mark):
            with suppress(psutil.Error):
                leftover.kill()
        process.__exit__(None, None, None)


def run_stallscope(*arguments, **options):
    with start_stallscope(*arguments, **options) as process:
        out, err = process.communicate()
    return subprocess.CompletedProcess(arguments, process.returncode, out, err)


def read_report(directory):
    return json.loads((Path(directory) / "report.json").read_bytes())
