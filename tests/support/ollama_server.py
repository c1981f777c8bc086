"""A real Ollama server with the tiny model of `llama_servers`."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx

from stallscope.harness.process.managed_process import ManagedProcess
from support.cli import ROOT, wait_until
from support.llama_servers import find_free_port, write_model

PROGRAM = shutil.which(
    "ollama", path=os.pathsep.join([str(ROOT / ".tools/ollama/bin"), *os.get_exec_path()])
)
CONTEXT_TOKENS = 2048


@contextmanager
def start_ollama(directory):
    """Yields the URL and the pid."""
    host = f"127.0.0.1:{find_free_port()}"
    environment = os.environ | {"OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1", "HOME": str(directory)}
    write_model(directory / "tiny.gguf")
    parameters = f"PARAMETER num_ctx {CONTEXT_TOKENS}\nPARAMETER num_thread 1\n"
    (directory / "Modelfile").write_text(f"FROM ./tiny.gguf\n{parameters}")

    def is_ready():
        with suppress(httpx.HTTPError):
            return httpx.get(f"http://{host}", trust_env=False).is_success

    output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with ManagedProcess([PROGRAM, "serve"], env=environment, **output) as server:
        wait_until(is_ready)
        subprocess.run(
            [PROGRAM, "create", "tiny"], cwd=directory, env=environment, check=True, **output
        )
        yield f"http://{host}", server.pid
