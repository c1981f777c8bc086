"""Prepares a process for a CUDA core dump. It imports little, so that no start is delayed."""

import os
import shutil
from pathlib import Path

# No memory is dumped: it would be large, and would hold the user's data.
_FLAGS = (
    "skip_nonrelocated_elf_images,skip_global_memory,skip_shared_memory,"
    "skip_local_memory,skip_constbank_memory"
)


def find_cuda_gdb() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("cuda-gdb", path=os.pathsep.join([*os.get_exec_path(), str(toolkit)]))


def build_core_dump_environment(scratch: Path) -> dict[str, str]:
    """To be set before CUDA starts. Empty with no GPU or cuda-gdb, or if the user set up dumps."""
    users_own = any(name.startswith("CUDA_COREDUMP_") for name in os.environ)
    if users_own or not Path("/dev/nvidiactl").exists() or not find_cuda_gdb():
        return {}
    return {
        "CUDA_ENABLE_USER_TRIGGERED_COREDUMP": "1",
        "CUDA_COREDUMP_PIPE": f"{scratch}/pipe.%p",
        "CUDA_COREDUMP_FILE": f"{scratch}/core.%p",
        "CUDA_COREDUMP_GENERATION_FLAGS": _FLAGS,
    }
