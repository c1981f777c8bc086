"""A real Ray cluster on loopback. Run as a module, this file is one of its nodes."""

import os
import signal
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from stallscope.harness.process.managed_process import ManagedProcess, make_scratch_path
from support.cli import wait_until

VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
    # At Ray's own 15, other tests would leave its workers almost no CPU.
    "RAY_worker_niceness": "0",
    # Keeps 127.0.0.1, where Ray would look for the machine's outside address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@dataclass
class Cluster:
    directory: Path
    exit_stack: ExitStack
    address: str = ""
    nodes: list = field(default_factory=list)

    def add_node(self, **variables):
        """Closing the result kills every process of the node."""
        node_directory = self.directory / str(len(self.nodes))
        node_directory.mkdir()
        paths = {"TMPDIR": str(node_directory), "PYTHONPATH": os.pathsep.join(sys.path)}
        environment = os.environ | VARIABLES | paths | variables
        command = [
            sys.executable,
            "-m",
            __name__,
            str(self.directory),
            str(node_directory / "ready"),
            self.address,
        ]
        node = self.exit_stack.enter_context(ManagedProcess(command, env=environment))
        self.nodes.append(node)
        wait_until(lambda: node.wait() is not None or (node_directory / "ready").is_symlink())
        self.address = str((node_directory / "ready").readlink())
        return node


@contextmanager
def start_cluster():
    # Not under tmp_path, which is too long for the names of Ray's sockets.
    directory = make_scratch_path()
    with ManagedProcess(["true"], scratch=directory), ExitStack() as exit_stack:
        yield Cluster(directory, exit_stack)


def _run_node(directory, ready_path, head_address):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    # `ray start --head` always runs this process, which asks cloud metadata addresses where it
    # is, even with the dashboard and usage statistics off.
    Node.start_api_server = lambda *arguments, **options: None
    settings = RayParams(
        node_ip_address="127.0.0.1",
        gcs_address=head_address or None,
        temp_dir=directory,
        plasma_directory=directory,
        object_store_memory=100 * 2**20,
        num_cpus=1,
        num_gpus=0,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
    )
    node = Node(settings, head=not head_address, spawn_reaper=False)
    Path(ready_path).symlink_to(node.gcs_address)
    signal.pause()


if __name__ == "__main__":
    _run_node(*sys.argv[1:])
