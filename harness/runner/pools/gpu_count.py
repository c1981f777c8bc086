"""Counts the GPUs that CUDA shows, in a subprocess, because the driver may block forever."""

import ctypes
import subprocess
import sys

from stallscope.harness.process.managed_process import ManagedProcess, build_module_command

_TIMEOUT_SECONDS = 60
# The count is returned as an exit code, offset to exceed Python's own.
_EXIT_CODE_OFFSET = 100


def count_visible_gpus() -> int:
    with ManagedProcess(build_module_command(__name__), stderr=subprocess.DEVNULL) as child:
        return max((child.wait(_TIMEOUT_SECONDS) or 0) - _EXIT_CODE_OFFSET, 0)


if __name__ == "__main__":
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(0)
    driver.cuInit(0)
    driver.cuDeviceGetCount(ctypes.byref(count))
    sys.exit(_EXIT_CODE_OFFSET + count.value)
