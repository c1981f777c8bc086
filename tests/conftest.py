import os
import shutil
import signal

import pytest

HAS_GPU = bool(shutil.which("nvidia-smi"))
if not HAS_GPU:
    # Triton reads it on import. Workers drop it, so it touches only kernels called by tests.
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    # Thread pools that share their cores spend most of their time waiting for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell starts a background job with SIGINT ignored, and what we start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGHUP, signal.SIGQUIT):
    signal.signal(number, signal.SIG_DFL)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")
