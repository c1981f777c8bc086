"""Combines what a server's endpoints, processes and probe reveal about its configuration."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import JsonValue

from stallscope.harness.process.tree import ProcessTree
from stallscope.harness.targets.base import TargetLimits
from stallscope.harness.targets.server.adapters.base import ServerAdapter, parse_count
from stallscope.harness.targets.server.process_inspection import (
    ProcessDescription,
    describe_process,
    find_server_process,
)
from stallscope.harness.watchdog.samplers.probe.reader import ProbeReader
from stallscope.reports.redaction.text import get_shareable_variables
from stallscope.reports.schema.server import ServerEnvironment, format_server_command
from stallscope.scenarios.errors import InputError

if TYPE_CHECKING:
    from stallscope.harness.check import ServerSettings


@dataclass(frozen=True)
class ServerDescription:
    adapter: ServerAdapter
    process: ProcessDescription
    command: list[str]
    versions: dict[str, str]
    model_config: dict[str, JsonValue]
    settings: dict[str, JsonValue]

    def build_environment(self) -> ServerEnvironment:
        return ServerEnvironment(
            name=self.adapter.name,
            served_model=self.adapter.model,
            command=format_server_command(self.command) or None,
            versions=self.versions,
            model=self.model_config,
            settings=self.settings,
            variables=get_shareable_variables(self.process.variables),
        )

    def build_check_settings(self) -> "ServerSettings":
        from stallscope.harness.check import ServerSettings

        adapter, settings = self.adapter, self.settings
        sizes = adapter.get_sizes(settings)
        kv_dtype = settings.get("cache_dtype") or settings.get("kv_cache_dtype")
        return ServerSettings(
            engine_name=adapter.name if adapter.owners else None,
            engine_version=adapter.version or self.versions.get(adapter.name.lower()),
            model_config=self.model_config or None,
            model_path=adapter.model_path,
            block_size=sizes.block_tokens,
            block_count=sizes.block_count,
            step_tokens=sizes.chunk_tokens,
            max_length=adapter.limit,
            tensor_parallel=parse_count(
                settings.get("tensor_parallel_size") or settings.get("tp_size")
            ),
            kv_dtype=kv_dtype if isinstance(kv_dtype, str) else None,
            command_line=self.command,
            working_directory=self.process.working_directory,
        )

    def build_limits(self) -> TargetLimits:
        sizes = self.adapter.get_sizes(self.settings)
        pool_tokens = (sizes.block_tokens or 0) * (sizes.block_count or 0)
        windows: set[int | None] = set()
        with suppress(InputError):
            layers = self.build_check_settings().load_geometry().get_attention_layers()
            windows = {layer.attention.window or layer.attention.chunk for layer in layers}
        return TargetLimits(
            max_request_tokens=self.adapter.limit,
            block_tokens=sizes.block_tokens,
            chunk_tokens=sizes.chunk_tokens,
            window_tokens=tuple(sorted(filter(None, windows))),
            pool_tokens=(pool_tokens,) if pool_tokens else (),
            max_running_requests=sizes.max_running_requests,
            max_running_tokens=sizes.max_running_tokens,
        )


def describe_server(
    adapter: ServerAdapter, tree: ProcessTree | None, probe: ProbeReader | None
) -> ServerDescription:
    """The probe's values take precedence, since they are the ones that the server resolved."""
    process = describe_process(find_server_process(tree)) if tree else ProcessDescription()
    command, versions, settings = process.command, process.versions, adapter.settings
    model_config = {}
    if probed := probe.read_environment() if probe else None:
        command, model_config = command or probed.command, probed.model
        versions, settings = versions | probed.versions, settings | probed.settings
    if not model_config and tree and adapter.model_path:
        model_config = process.read_model_config(adapter.model_path)
    if adapter.version:
        versions = {adapter.name.lower(): str(adapter.version)} | versions
    return ServerDescription(adapter, process, command, versions, model_config, settings)
