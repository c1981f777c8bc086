"""The fork server. It imports torch but runs no computation, so forking it is safe."""

import gc
import json
import os
import resource
import signal
import socket
import sys
from functools import partial

from stallscope.harness.engine.forking import fork_child
from stallscope.harness.engine.worker.protocol import (
    MAX_MESSAGE_BYTES,
    START,
    ForkServerConfig,
    Message,
)
from stallscope.harness.process.procfs import read_oom_kill_count
from stallscope.harness.targets.engine.samples import WorkerExit


def main(config: ForkServerConfig) -> None:
    # Ctrl-C signals the whole process group; only the supervisor handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Collections take a tenth of torch's import, and a full one would pause a step for 0.2 s.
    gc.disable()
    from stallscope.harness.engine.precompile import hash_kernel_sources
    from stallscope.harness.engine.worker.case_loop import serve_cases
    from stallscope.harness.engine.worker.compile_server import serve_compile_requests

    gc.freeze()
    gc.enable()
    channel = socket.socket(fileno=config.channel)

    def run_compile_server(requests: socket.socket) -> None:
        # Otherwise the supervisor would not see the channel close when the fork server dies.
        channel.close()
        serve_compile_requests(requests, config.scratch)

    with socket.socket(fileno=config.compile_server) as requests:
        if config.may_use_gpu:
            fork_child(partial(run_compile_server, requests))
    while message := channel.recv(MAX_MESSAGE_BYTES):
        if not message.startswith(START):
            continue  # Sent to a worker that has exited.
        initial_oom_kills = read_oom_kill_count()
        environment = json.loads(message.removeprefix(START))
        pid = fork_child(partial(serve_cases, config, channel, environment))
        if config.may_use_gpu:
            # Later workers inherit the result. The first computes it while its kernels compile.
            hash_kernel_sources()
        returncode = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        out_of_memory = returncode == -signal.SIGKILL and read_oom_kill_count() != initial_oom_kills
        worker_exit = WorkerExit(returncode=returncode, out_of_memory=out_of_memory)
        channel.send(Message(worker_exit=worker_exit).model_dump_json().encode())


if __name__ == "__main__":
    main(ForkServerConfig.from_saved(sys.argv[1]))
