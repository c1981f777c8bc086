"""The local pool: one target, or a worker on each of several GPUs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from threading import Event
from typing import TYPE_CHECKING, cast

from stallscope.harness.errors import RunCancelledError, TargetError
from stallscope.harness.runner.cancellation import Cancellation
from stallscope.harness.runner.pools.base import DevicePool, DeviceSlot
from stallscope.harness.runner.pools.gpu_count import count_visible_gpus
from stallscope.harness.targets.base import Target, TargetConfig
from stallscope.harness.targets.factory import open_target
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.schema import Settings

if TYPE_CHECKING:
    from stallscope.harness.targets.engine.target import EngineTarget

_MAX_DEVICES = 64


def parse_devices(config: TargetConfig) -> list[str]:
    names = [name.strip().lower() for name in config.device.split(",", _MAX_DEVICES)]
    if len(names) == 1:
        return names
    if config.url:
        raise InputError("--device: a list is for the built-in engine, and --url names a server")
    if len(names) > _MAX_DEVICES:
        raise InputError(f"--device: a list has at most {_MAX_DEVICES} devices")
    if set(names) == {"cpu"}:
        return names
    if not all(re.fullmatch(r"cuda:(0|[1-9][0-9]{0,2})", name) for name in names):
        raise InputError(f"--device: {config.device[:40]!r} is not a list such as cuda:0,cuda:1")
    if len(set(names)) < len(names):
        raise InputError("--device: a GPU is listed twice, and each takes only one worker")
    return names


@contextmanager
def open_local_pool(
    config: TargetConfig, scenarios: Sequence[Settings], cancellation: Cancellation
) -> Iterator[DevicePool]:
    devices = parse_devices(config)
    if len(devices) > 1 and devices[0] != "cpu":
        gpu_count = count_visible_gpus()
        if absent := [name for name in devices if int(name.removeprefix("cuda:")) >= gpu_count]:
            raise InputError(f"--device: there is no {absent[0]}; CUDA shows {gpu_count} GPUs")

    def open_device(name: str, event: Event) -> Target:
        return open_target(replace(config, device=name), scenarios, event)

    def list_slots(max_count: int) -> list[DeviceSlot]:
        names, environment = devices, first_target.environment
        if devices[0] in ("auto", "cuda"):
            names = [environment.device or environment.target]
            has_own_workers = first_target.capabilities.applies_engine_settings
            if max_count > 1 and has_own_workers and environment.device == "cuda":
                gpu_count = cast("EngineTarget", first_target).gpu_count
                names = [f"cuda:{index}" for index in range(gpu_count)]
        return [DeviceSlot(name, partial(open_device, name)) for name in names[:max_count]]

    try:
        first_target = open_device(devices[0], cancellation.event)
    except RunCancelledError as error:
        # The notes hold the first error and the last lines of a --serve command's log.
        lines = [
            f"{cancellation.reason} before the server was ready",
            *getattr(error, "__notes__", ()),
        ]
        raise TargetError("\n".join(lines)) from None
    with first_target:
        yield DevicePool(first_target, list_slots)
