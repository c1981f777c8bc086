"""Starts the target that a `TargetConfig` describes."""

import re
from collections.abc import Sequence
from threading import Event

from stallscope.harness.targets.base import Target, TargetConfig
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.schema import Settings


def open_target(
    config: TargetConfig,
    scenarios: Sequence[Settings] = (),
    cancellation: Event | None = None,
) -> Target:
    """Validates `config` against `scenarios` before it starts anything.

    A server can take minutes to start. Raises `RunCancelledError` if `cancellation` is set then.
    """
    if config.url is None and (config.pid is not None or config.serve is not None):
        raise InputError("--pid and --serve describe a server, so they need --url")
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", device := config.device.strip().lower()):
        raise InputError(f"--device: {config.device[:40]!r} is not auto, cpu, cuda or cuda:N")
    if config.url is None:
        from stallscope.harness.targets.engine.target import EngineTarget

        return EngineTarget(
            device, {scenario.backend for scenario in scenarios if scenario.backend}
        )
    _validate_server_options(config, device, scenarios)
    from stallscope.harness.targets.server.target import ServerTarget

    return ServerTarget(config, cancellation or Event())


def _validate_server_options(
    config: TargetConfig, device: str, scenarios: Sequence[Settings]
) -> None:
    if config.pid is not None and config.serve is not None:
        raise InputError(
            "--pid is for a server that runs already, and --serve starts one; give one"
        )
    if config.serve is not None and not config.serve.strip():
        raise InputError("--serve: the command is empty")
    if device != "auto":
        raise InputError("--device applies to our own engine, and cannot be used with --url")
    for scenario in scenarios:
        if scenario.fault:
            raise InputError(
                f"fault: {scenario.fault} is planted in our own engine, and cannot be in a server; "
                "add --fault none to send the same requests"
            )
        if scenario.backend:
            raise InputError(
                "backend: a server runs its own kernels, so it cannot be used with --url"
            )
