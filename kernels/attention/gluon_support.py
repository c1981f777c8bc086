"""Decides whether the Hopper kernels can be used with the installed Triton.

Gluon changes between Triton releases. On a release that is not listed here, `self_test.py` runs in
a subprocess, where a compiler crash, a GPU fault or a hang cannot affect the caller.
"""

import hashlib
import logging
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import triton

VERIFIED_TRITON_RELEASES = ("3.6", "3.9")
SELF_TEST_TIMEOUT_SECONDS = 180
INCONCLUSIVE_EXIT_CODE = 75
"""The self-test could not use the GPU, for example because it had no free memory."""

_logger = logging.getLogger(__name__)
_results_by_device: dict[int, bool] = {}


def is_verified_triton_version() -> bool:
    return ".".join(triton.__version__.split(".")[:2]) in VERIFIED_TRITON_RELEASES


def has_multicast() -> bool:
    """Returns whether Gluon has the cluster operations that `cluster_paged_attention` uses."""
    return tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)


def is_gluon_supported(
    self_test_context: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> bool:
    """Returns the decision for the current device. A self-test runs in `self_test_context()`."""
    if triton.knobs.runtime.interpret:
        return False
    if is_verified_triton_version():
        return True
    device_index = torch.cuda.current_device()
    if device_index not in _results_by_device:
        command = [sys.executable, "-P", "-m", f"{__package__}.self_test", str(device_index)]
        with self_test_context():
            result_path = _get_result_path(torch.cuda.get_device_name(device_index))
            _results_by_device[device_index] = run_self_test(command, result_path)
    return _results_by_device[device_index]


def _get_result_path(device_name: str) -> Path:
    """Returns a path in Triton's cache that is specific to the versions, GPU and kernel source."""
    # A development build keeps its version number, but its installation has a new time stamp.
    installation = triton.__version__, Path(triton.__file__).stat().st_mtime_ns
    digest = hashlib.sha256(repr((installation, torch.__version__, device_name)).encode())
    for source_path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source_path.read_bytes())
    return Path(triton.knobs.cache.dir, f"stallscope-self-test-{digest.hexdigest()[:32]}")


def run_self_test(
    command: Sequence[str], result_path: Path, timeout_seconds: float = SELF_TEST_TIMEOUT_SECONDS
) -> bool:
    """Returns whether `command` exits with 0, or the result that is cached at `result_path`.

    A timeout and `INCONCLUSIVE_EXIT_CODE` count as failures and are not cached.
    """
    cached_result = ""
    with suppress(OSError):
        cached_result = result_path.read_text()
    result = cached_result
    if not result:
        result, is_conclusive = _run_command(command, timeout_seconds)
        if is_conclusive:
            with suppress(OSError):
                result_path.parent.mkdir(parents=True, exist_ok=True)
                result_path.write_text(result)
    if result != "passed":
        _logger.warning(
            "Using the portable attention kernel: on Triton %s the Hopper kernels' self-test %s",
            triton.__version__,
            result,
        )
    return result == "passed"


def _run_command(command: Sequence[str], timeout_seconds: float) -> tuple[str, bool]:
    """Returns "passed" or a description of the failure, and whether the result is conclusive."""
    try:
        process = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout_seconds,
        )
    except subprocess.TimeoutExpired:
        return f"did not finish within {timeout_seconds:g} s", False
    if process.returncode == 0:
        return "passed", True
    description = f"failed with exit code {process.returncode}: {process.stderr.strip()[-500:]}"
    return description, process.returncode != INCONCLUSIVE_EXIT_CODE
