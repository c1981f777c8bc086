"""Builds and starts the small programs that the tests and the benchmark of `watch` run."""

import os
import subprocess
import sys
from typing import NamedTuple

IDLE_SECONDS = 2.5
"""Seconds for which a healthy program does nothing, well over what a proof takes."""
# pytest changes the real one between tests, and an exec in another thread then fails with EFAULT.
_ENVIRONMENT = dict(os.environ)
_PYTHON = f"""
import ctypes, multiprocessing as mp, os, queue, select, signal, socket, subprocess, sys
import threading, time
IDLE_SECONDS = {IDLE_SECONDS}
held = threading.Lock()
held.acquire()
"""
_C = f"""
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <sys/timerfd.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#define IDLE_SECONDS {{{int(IDLE_SECONDS)}, {int(IDLE_SECONDS % 1 * 1e9)}}}
"""


class Program(NamedTuple):
    language: str
    source: str
    external: str = ""
    """Python that runs beside it, outside the watched tree, with its stdout as their stdin."""

    def build_command(self, directory):
        if self.language == "python":
            return build_python_command(self.source)
        if self.language == "sh":
            return ["sh", "-c", self.source]
        (directory / "program.c").write_text(_C + self.source)
        build = ["cc", "-g", "-pthread", "program.c", "-o", "program"]
        subprocess.run(build, cwd=directory, check=True, env=_ENVIRONMENT)
        return [str(directory / "program")]


def build_python_command(source):
    return [sys.executable, "-c", _PYTHON + source]


def start_external_process(program, directory):
    waiting = "def wait_for(name):\n    while not os.path.lexists(name): time.sleep(0.02)\n"
    command = build_python_command(waiting + program.external)
    return subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, env=_ENVIRONMENT)
