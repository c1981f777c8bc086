"""Decides which GPUs a process tree uses, and combines their readings."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stallscope.harness.process.procfs import read_open_files
from stallscope.harness.watchdog.samples import GpuSample

_DEVICE_FILE = re.compile(r"/dev/nvidia(\d+)$", re.M)
_ACTIVITY_FIELDS = (
    "utilisation",
    "memory_utilisation",
    "sm_percent",
    "tensor_percent",
    "memory_traffic_percent",
)


@dataclass(frozen=True)
class DeviceReading:
    """One GPU or MIG instance, as NVML reports it."""

    index: int | None
    minor: int | None
    """N of its device file, /dev/nvidiaN."""
    name: str | None
    pids: list[int] | None
    """Processes with a compute context. In a container they may be the host's pids."""
    sample: dict[str, Any]


def read_device_minors(pid: int) -> set[int]:
    """The GPUs that a process has mapped, or else has open. CUDA opens every visible GPU."""
    with contextlib.suppress(OSError):
        mapped = _DEVICE_FILE.findall(Path(f"/proc/{pid}/maps").read_text(errors="replace"))
        opened = _DEVICE_FILE.findall("\n".join(read_open_files(pid).values()))
        return set(map(int, mapped or opened))
    return set()


def attribute_devices(
    devices: Sequence[DeviceReading], minors_by_pid: Mapping[int, set[int]]
) -> dict[int, bool]:
    """Maps the position in `devices` of each one that the tree uses to whether it is shared.

    `minors_by_pid` has the tree's processes that have a GPU open.
    """
    # A host pid may equal one of ours by chance, so the process must also have that GPU open.
    own_pids = [
        {
            pid
            for pid in device.pids or ()
            if pid in minors_by_pid and device.minor in (minors_by_pid[pid] or [device.minor])
        }
        for device in devices
    ]
    if any(own_pids):
        return {
            position: not pids.issuperset(devices[position].pids or ())
            for position, pids in enumerate(own_pids)
            if pids
        }
    # NVML's pids are of another namespace, or the tree has no context. Counts must decide.
    user_counts = [
        sum(each.minor in minors for minors in minors_by_pid.values()) for each in devices
    ]
    candidates = {
        position: len(device.pids or ()) > user_counts[position]
        for position, device in enumerate(devices)
        if user_counts[position] and _may_have_hidden_user(device)
    }
    # A process that could be on several busy GPUs cannot be attributed to any of them.
    return candidates if len(candidates) <= len(minors_by_pid) else {}


def _may_have_hidden_user(device: DeviceReading) -> bool:
    """False if every listed pid is a GPU user in our namespace, and so is another job's."""
    return device.pids is None or not all(
        device.minor in read_device_minors(p) for p in device.pids
    )


def combine_readings(devices: Sequence[DeviceReading], is_shared: Sequence[bool]) -> GpuSample:
    samples = []
    for device, shared in zip(devices, is_shared, strict=True):
        sample = device.sample | {"processes": None if device.pids is None else len(device.pids)}
        if shared and sample.get("utilisation") != 0:
            sample |= dict.fromkeys(_ACTIVITY_FIELDS)
        samples.append(sample)
    combined: dict[str, Any] = {"is_shared": any(is_shared)}
    for name in {name for sample in samples for name in sample}:
        values: list[Any] = [sample[name] for sample in samples if sample.get(name) is not None]
        if values and isinstance(values[0], list):
            combined[name] = list(dict.fromkeys(item for value in values for item in value))
        # One unreadable GPU could be the active one.
        elif values and (len(values) == len(samples) or name not in _ACTIVITY_FIELDS):
            combined[name] = max(values)
    if len(devices) > 1:
        combined["utilisation_by_index"] = {
            device.index or 0: sample.get("utilisation")
            for device, sample in zip(devices, samples, strict=True)
        }
    return GpuSample(**combined)
