"""Reads a running server's settings for `check`. It sends no prompt."""

from stallscope.harness.check import ServerSettings
from stallscope.harness.errors import TargetError
from stallscope.harness.process.tree import open_process_tree
from stallscope.harness.targets.base import TargetConfig
from stallscope.harness.targets.server.adapters.registry import ADAPTERS
from stallscope.harness.targets.server.process_inspection import (
    describe_process,
    find_server_process,
)
from stallscope.harness.targets.server.server import Server
from stallscope.harness.watchdog.samplers.probe.reader import ProbeReader
from stallscope.scenarios.errors import InputError

_BUSY_TIMEOUT_SECONDS = 10


def read_server_settings(url: str | None, pid: int | None) -> ServerSettings:
    """Raises `InputError` if the server cannot be read. With `pid` alone, nothing is contacted."""
    if url is None:
        return _read_process_settings(pid or 0)
    try:
        with Server(TargetConfig(url=url, pid=pid)) as server:
            if not server.is_identified:
                server.identify(_BUSY_TIMEOUT_SECONDS)
            if not (server.is_identified or server.tree):
                raise TargetError(
                    f"{server.connection.root} accepts connections and does not answer"
                )
            return server.describe().build_check_settings()
    except TargetError as error:
        raise InputError(str(error)) from None


def _read_process_settings(pid: int) -> ServerSettings:
    tree = open_process_tree(pid)
    process = describe_process(find_server_process(tree))
    with ProbeReader.from_pid(pid) as probe:
        probed = probe.read_environment()
    versions = process.versions | (probed.versions if probed else {})
    command = " ".join(process.command[:4])
    name = probed.server if probed else "sglang" if "sglang" in command else "vllm"
    settings = probed.settings if probed else {}
    adapter_type = next(each for each in ADAPTERS if each.name.lower() == name)
    sizes = adapter_type.get_sizes(settings)
    return ServerSettings(
        engine_name=probed.server if probed else None,
        engine_version=versions.get(name),
        model_config=probed.model if probed else None,
        block_size=sizes.block_tokens,
        block_count=sizes.block_count,
        step_tokens=sizes.chunk_tokens,
        command_line=process.command,
        working_directory=process.working_directory,
    )
