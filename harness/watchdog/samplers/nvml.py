"""Prints a JSON line with every GPU's readings. It is its own process, since NVML can block.

With a UUID as its argument it reads only that GPU.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import pynvml as nvml

INTERVAL_SECONDS = 0.2
DISABLE_GPM_VARIABLE = "STALLSCOPE_DISABLE_GPM"
_THROTTLE_BITS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_GPM_METRICS = {
    "sm_percent": nvml.NVML_GPM_METRIC_SM_UTIL,
    "tensor_percent": nvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
    "memory_traffic_percent": nvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
}


def _read_if_supported(read: Callable[..., Any], *arguments: object) -> Any:
    try:
        return read(*arguments)
    except nvml.NVMLError:
        return None


class _GpmReader:
    """GPM gives averages between two samples, which must be over 100 ms apart."""

    def __init__(self, card: Any, instance_id: int | None) -> None:
        if not nvml.nvmlGpmQueryDeviceSupport(card).isSupportedDevice:
            raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
        self._card, self._instance_id = card, instance_id
        self._samples = [nvml.nvmlGpmSampleAlloc(), nvml.nvmlGpmSampleAlloc()]
        self._take_sample()

    def read_activity(self) -> dict[str, float]:
        self._take_sample()
        query = nvml.c_nvmlGpmMetricsGet_t()
        query.version = nvml.NVML_GPM_METRICS_GET_VERSION
        query.numMetrics = len(_GPM_METRICS)
        query.sample1, query.sample2 = self._samples
        for index, metric in enumerate(_GPM_METRICS.values()):
            query.metrics[index].metricId = metric
        nvml.nvmlGpmMetricsGet(query)
        return {
            name: round(metric.value, 1)
            for name, metric in zip(_GPM_METRICS, query.metrics, strict=False)
            if metric.nvmlReturn == nvml.NVML_SUCCESS and metric.value >= 0
        }

    def _take_sample(self) -> None:
        self._samples.reverse()
        if self._instance_id is None:
            nvml.nvmlGpmSampleGet(self._card, self._samples[1])
        else:
            nvml.nvmlGpmMigSampleGet(self._card, self._instance_id, self._samples[1])


class _Device:
    """A whole card, or one MIG instance of it."""

    def __init__(self, card: Any, mig_handle: Any = None) -> None:
        self._card, self._handle = card, mig_handle or card
        self._identity = {
            "index": _read_if_supported(nvml.nvmlDeviceGetIndex, card),
            "minor": _read_if_supported(nvml.nvmlDeviceGetMinorNumber, card),
            "name": _read_if_supported(nvml.nvmlDeviceGetName, self._handle),
        }
        self._instance_id = mig_handle and nvml.nvmlDeviceGetGpuInstanceId(mig_handle)
        self._xids: list[int] = []
        self._events = _read_if_supported(self._register_xid_events)
        self._gpm: _GpmReader | None = None
        if not os.environ.get(DISABLE_GPM_VARIABLE):
            self._gpm = _read_if_supported(_GpmReader, card, self._instance_id)

    def read_sample(self) -> dict[str, Any]:
        card, handle = self._card, self._handle
        readers: dict[str, Callable[[], Any]] = {
            "memory_bytes": lambda: nvml.nvmlDeviceGetMemoryInfo(handle).used,
            "watts": lambda: nvml.nvmlDeviceGetPowerUsage(card) / 1000,
            "sm_clock_mhz": lambda: nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_SM),
            "throttle_reasons": self._read_throttle_reasons,
            "xids": self._read_xids,
        }
        sample = {name: _read_if_supported(read) for name, read in readers.items()}
        if rates := _read_if_supported(nvml.nvmlDeviceGetUtilizationRates, handle):
            sample |= {"utilisation": rates.gpu, "memory_utilisation": rates.memory}
        if self._gpm:
            sample |= _read_if_supported(self._gpm.read_activity) or {}
        processes = _read_if_supported(nvml.nvmlDeviceGetComputeRunningProcesses, handle)
        pids = None if processes is None else [process.pid for process in processes]
        return self._identity | {"pids": pids, "sample": sample}

    def _read_throttle_reasons(self) -> list[str]:
        bits = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._card)
        return [name for bit, name in _THROTTLE_BITS.items() if bits & bit]

    def _register_xid_events(self) -> Any:
        events = nvml.nvmlEventSetCreate()
        nvml.nvmlDeviceRegisterEvents(self._card, nvml.nvmlEventTypeXidCriticalError, events)
        return events

    def _read_xids(self) -> list[int] | None:
        if self._events is None:
            return None
        with contextlib.suppress(nvml.NVMLError_Timeout):
            event = nvml.nvmlEventSetWait_v2(self._events, 0)
            # An event that belongs to no MIG instance has the id 0xFFFFFFFF.
            if self._instance_id is None or event.gpuInstanceId in (self._instance_id, 2**32 - 1):
                self._xids.append(event.eventData)
        return self._xids


def _open_devices(card: Any) -> list[_Device]:
    modes = _read_if_supported(nvml.nvmlDeviceGetMigMode, card)
    if not modes or modes[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        return [_Device(card)]
    handles = (
        _read_if_supported(nvml.nvmlDeviceGetMigDeviceHandleByIndex, card, index)
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card))
    )
    return [_Device(card, handle) for handle in handles if handle]


def main(uuids: list[str]) -> None:
    nvml.nvmlInit()
    print(json.dumps({"driver": nvml.nvmlSystemGetDriverVersion()}), flush=True)
    cards = [nvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in uuids] or [
        _read_if_supported(nvml.nvmlDeviceGetHandleByIndex, index)
        for index in range(nvml.nvmlDeviceGetCount())
    ]
    devices = [device for card in cards if card for device in _open_devices(card)]
    while devices:
        time.sleep(INTERVAL_SECONDS)
        print(json.dumps({"devices": [device.read_sample() for device in devices]}), flush=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except nvml.NVMLError as error:
        print(json.dumps({"problem": f"NVML: {error}"}))
