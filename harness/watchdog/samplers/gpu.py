"""The latest sample of a process tree's GPUs, without ever waiting for NVML."""

import json
import os
import subprocess
import threading
import time

from stallscope.harness.process.managed_process import ManagedProcess, build_module_command
from stallscope.harness.process.tree import ProcessTree
from stallscope.harness.watchdog.samplers.gpu_attribution import (
    DeviceReading,
    attribute_devices,
    combine_readings,
    read_device_minors,
)
from stallscope.harness.watchdog.samples import GpuSample

_STALE_SECONDS = 1.0
# Reading a large process's mappings takes milliseconds, so it waits for a change or for this.
_ATTRIBUTION_INTERVAL_SECONDS = 10.0


class GpuSampler:
    def __init__(self, uuid: str | None = None) -> None:
        """With `uuid`, the tree is known to use that GPU."""
        self.driver: str | None = None
        self.device_names: list[str] = []
        """Of the GPUs in the latest sample."""
        self.problem = "NVML did not answer"
        """Why `read_sample` returns None, when it does."""
        self._has_uuid = uuid is not None
        self._latest: tuple[float, list[DeviceReading]] = (-_STALE_SECONDS, [])
        self._attribution: dict[int, bool] = {}
        self._attribution_key: object = None
        self._attribution_expiry = 0.0
        read_end, write_end = os.pipe()
        command = build_module_command(f"{__package__}.nvml", *filter(None, [uuid]))
        self._process = ManagedProcess(command, stdout=write_end, stderr=subprocess.DEVNULL)
        os.close(write_end)
        threading.Thread(target=self._read_messages, args=(read_end,), daemon=True).start()

    def read_sample(self, tree: ProcessTree) -> GpuSample | None:
        received_at, devices = self._latest
        if time.monotonic() - received_at >= _STALE_SECONDS:
            return None
        if not (attribution := self._attribute_devices(tree, devices)):
            self.problem = "no GPU could be attributed to the target's processes"
            return None
        used = [devices[position] for position in attribution]
        self.device_names = [device.name for device in used if device.name]
        return combine_readings(used, list(attribution.values()))

    def close(self) -> None:
        self._process.close()

    def _attribute_devices(
        self, tree: ProcessTree, devices: list[DeviceReading]
    ) -> dict[int, bool]:
        if self._has_uuid and len(devices) == 1:
            return {0: len(devices[0].pids or ()) > 1}
        key = (tree.root.pid, [device.pids for device in devices])
        if key != self._attribution_key or time.monotonic() >= self._attribution_expiry:
            minors_by_pid = {
                pid: read_device_minors(pid) for pid in tree.find_gpu_users(fresh=True)
            }
            self._attribution = attribute_devices(devices, minors_by_pid)
            self._attribution_key = key
            self._attribution_expiry = time.monotonic() + _ATTRIBUTION_INTERVAL_SECONDS
        return self._attribution

    def _read_messages(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb") as lines:
            for message in map(json.loads, lines):
                self.driver = message.get("driver", self.driver)
                self.problem = message.get("problem", self.problem)
                if "devices" in message:
                    devices = [DeviceReading(**device) for device in message["devices"]]
                    self._latest = (time.monotonic(), devices)
