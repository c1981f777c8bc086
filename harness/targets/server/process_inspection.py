"""Reads what /proc reveals about a server's processes. Nothing in them is executed."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from stallscope.harness.process.procfs import read_open_files
from stallscope.harness.process.tree import ProcessTree

_DISTRIBUTIONS = ("vllm", "sglang", "torch", "triton", "transformers", "flashinfer-python")
_PACKAGE_DIRECTORY = re.compile(r" (/.*?/(?:site|dist)-packages)/")
_PYTHON_VERSION = re.compile(r"/python(3\.\d+)/")
_UNSAMPLED_DEVICE = re.compile(r"/dev/(?:kfd|dri/|accel|vfio/|neuron|davinci|infiniband/)")
_MAX_CONFIG_BYTES = 2**20


@dataclass(frozen=True)
class ProcessDescription:
    """Not redacted. A field is empty if it cannot be read."""

    command: list[str] = field(default_factory=list)
    working_directory: Path = Path()
    root_directory: Path = Path("/")
    """Both directories are paths of ours, also for a process in a container."""
    variables: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)

    def resolve_path(self, path: str) -> Path:
        if path.startswith("/"):
            return self.root_directory / path.lstrip("/")
        return self.working_directory / path

    def read_model_config(self, model_path: str) -> dict[str, Any]:
        """Returns the config.json in the server's directory `model_path`, or an empty dict."""
        path = self.resolve_path(model_path) / "config.json"
        with suppress(OSError, ValueError, TypeError, RecursionError):
            if path.is_file() and path.stat().st_size <= _MAX_CONFIG_BYTES:
                return dict(json.loads(path.read_bytes()))
        return {}


def describe_process(process: psutil.Process) -> ProcessDescription:
    directory, command, variables = Path(f"/proc/{process.pid}"), [], {}
    with suppress(psutil.Error):
        command = process.cmdline()
        variables = process.environ()
    description = ProcessDescription(command, directory / "cwd", directory / "root", variables)
    with suppress(OSError):
        mappings = (directory / "maps").read_text(errors="replace")
        loaded_paths = list(dict.fromkeys(_PACKAGE_DIRECTORY.findall(mappings)))
        if version := _PYTHON_VERSION.search(" ".join(loaded_paths)):
            description.versions["python"] = version[1]
        paths = filter(None, [*variables.get("PYTHONPATH", "").split(":"), *loaded_paths])
        search_path = [str(description.resolve_path(path)) for path in paths]
        for name in _DISTRIBUTIONS if loaded_paths else ():
            if found := next(iter(metadata.distributions(name=name, path=search_path)), None):
                description.versions[name] = found.version
    return description


def find_server_process(tree: ProcessTree) -> psutil.Process:
    """The first member that listens on TCP, since the root may be a shell or a wrapper."""
    for member in tree.get_members(fresh=True):
        if any(each.status == psutil.CONN_LISTEN for each in _list_connections(member)):
            return member
    return tree.root


def is_self_contained(tree: ProcessTree, is_known_engine: bool) -> bool:
    """Whether an idle tree can only be waiting for itself, unlike a proxy or a container client.

    `is_known_engine` replaces the listening socket, which another network namespace hides.
    """
    connections = [each for member in tree.get_members() for each in _list_connections(member)]
    ports = {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}
    has_outbound_connection = any(
        each.raddr and each.laddr.port not in ports and each.raddr.port not in ports
        for each in connections
    )
    if has_outbound_connection or not (ports or is_known_engine):
        return False
    try:
        paths = [path for each in tree.get_members() for path in read_open_files(each.pid).values()]
    except OSError:
        return False
    return not any(map(_UNSAMPLED_DEVICE.match, paths))


def _list_connections(process: psutil.Process) -> Iterator[Any]:
    with suppress(psutil.Error):
        yield from process.net_connections("tcp")
