"""A handle on one server: its connection, adapter, processes, GPUs and probe."""

from collections.abc import Callable
from threading import Event
from typing import Self

from stallscope.harness.process.tree import ProcessTree, open_process_tree
from stallscope.harness.targets.base import TargetConfig
from stallscope.harness.targets.server import discovery
from stallscope.harness.targets.server.adapters.base import ServerAdapter
from stallscope.harness.targets.server.adapters.registry import select_adapter
from stallscope.harness.targets.server.address import parse_address
from stallscope.harness.targets.server.connection import Connection
from stallscope.harness.targets.server.description import ServerDescription, describe_server
from stallscope.harness.targets.server.managed_server import ManagedServer
from stallscope.harness.targets.server.workloads.endpoint import Endpoint
from stallscope.harness.watchdog.samplers.gpu import GpuSampler
from stallscope.harness.watchdog.samplers.probe.discovery import find_listening_process
from stallscope.harness.watchdog.samplers.probe.reader import ProbeReader
from stallscope.reports.environment import describe_environment
from stallscope.reports.schema.report import Environment

_UNKNOWN_MODEL = "unknown"
_DISCOVERY_TIMEOUT_SECONDS = 2.0
_MAX_VERSION_LENGTH = 80


class Server:
    """Connects without sending a prompt. Raises `TargetError` if nothing listens at the URL.

    While a `--serve` command starts, `on_wait` is called and `cancellation` raises
    `RunCancelledError`. `on_output` receives the command's output, on another thread.
    """

    def __init__(
        self,
        config: TargetConfig,
        cancellation: Event | None = None,
        on_wait: Callable[[], None] = lambda: None,
        on_output: Callable[[bytes], None] = lambda data: None,
    ) -> None:
        address = parse_address(config.url or "", config.api)
        self.config, self.api = config, address.api
        self._on_output = on_output
        self.tree = None if config.pid is None else open_process_tree(config.pid)
        self.managed: ManagedServer | None = None
        self.gpu: GpuSampler | None = None
        self.probe: ProbeReader | None = None
        self.ignored_pids: frozenset[int] = frozenset()
        """Processes of the tree that were stopped while the server answered a request."""
        self.is_identified = False
        """False while /v1/models is unanswered. `adapter` is then the generic one."""
        self.connection = Connection(address)
        try:
            self.reconnect(cancellation or Event(), on_wait)
        except BaseException:
            self.close()
            raise

    @property
    def adapter(self) -> ServerAdapter:
        return self.endpoint.adapter

    def reconnect(
        self, cancellation: Event, on_wait: Callable[[], None], extra_flags: str = ""
    ) -> None:
        """Restarts a `--serve` server, or attaches to whichever server now has the URL.

        Raises `TargetError`, and may then be called again.
        """
        self._release_processes()
        if (command := self.config.serve) is not None:
            command = f"{command.rstrip()} {extra_flags}".rstrip()
            self.managed = ManagedServer(
                command, self.connection, cancellation, on_wait, self._on_output
            )
            self.tree = self.managed.tree
        card = {"id": discovery.get_requested_model(self.config.served_model) or _UNKNOWN_MODEL}
        self.endpoint = Endpoint(self.connection, ServerAdapter(self.connection, card), self.api)
        self.is_identified = False
        self._attach_processes()
        self.identify()

    def identify(self, timeout_seconds: float = _DISCOVERY_TIMEOUT_SECONDS) -> None:
        """Reads the model and its properties, some of which exist only after a request."""
        served_model = self.config.served_model
        if card := discovery.fetch_model_card(self.connection, served_model, timeout_seconds):
            self.endpoint.adapter, self.is_identified = select_adapter(self.connection, card), True
        # The tree may be a tunnel or a container's client, with the server and its GPU elsewhere.
        if self.tree and not self.gpu and self.tree.find_gpu_users(fresh=True):
            self.gpu = GpuSampler()

    def describe(self) -> ServerDescription:
        return describe_server(self.adapter, self.tree, self.probe)

    def read_environment(self) -> Environment:
        name = self.adapter.name
        version = str(self.adapter.version or "")[:_MAX_VERSION_LENGTH]
        server = self.describe().build_environment()
        if not self.is_identified:
            server.served_model = None
        return describe_environment(
            "server",
            "cuda" if self.gpu else None,
            " ".join(filter(None, [f"a {name} server", version and f"({version})"])),
            {name: version} if version else None,
            server,
        )

    def close(self) -> None:
        try:
            self.connection.close()
        finally:
            self._release_processes()
            if self.gpu:
                self.gpu.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _attach_processes(self) -> None:
        """Without `--pid`, a local listener is observed only if the user gave it the probe."""
        tree = self.tree
        if not (tree and tree.root.is_running()):
            listener = find_listening_process(self.connection.root)
            tree = self.tree = None
            if not listener:
                return
            tree = open_process_tree(listener.pid)
        probe = _open_probe(tree)
        if self.tree or self.config.pid is not None or probe.read_sample():
            self.tree, self.probe = tree, probe

    def _release_processes(self) -> None:
        probe, managed = self.probe, self.managed
        self.probe, self.managed, self.ignored_pids = None, None, frozenset()
        if probe:
            probe.close()
        if managed:
            self.tree = None
            managed.close()


def _open_probe(tree: ProcessTree) -> ProbeReader:
    return ProbeReader(lambda: [member.pid for member in tree.get_members()])
