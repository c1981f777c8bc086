"""Defective or slow back ends. Most behave normally up to 2,048 query rows."""

import ctypes
import signal
import subprocess
import sys
import threading
import time

import torch

from stallscope.harness.engine.backends.built_in import sdpa
from stallscope.harness.engine.faults.kernel import SPIN_TIMEOUT_SECONDS


def _is_long(call):
    return len(call.q) > 2048


def spin_on_host(call):
    deadline = time.monotonic() + SPIN_TIMEOUT_SECONDS * 4
    while _is_long(call) and time.monotonic() < deadline:
        pass
    return sdpa(call)


def compute_slowly(call):
    """A correct fallback whose time far exceeds the prediction."""
    deadline = time.monotonic() + 7 * _is_long(call)
    operand = torch.ones(64, 64)
    while time.monotonic() < deadline:
        torch.mm(operand, operand, out=torch.empty(64, 64))
    return sdpa(call)


def multiply_padding_by_zero(call):
    """Masks the unused slots of the last page by weight only, as an unguarded tile load does."""
    out, page_size = sdpa(call), call.k_cache.shape[1]
    last_page = call.batch.block_table[-1, (call.batch.kv_lens[-1] - 1) // page_size]
    out[-1] += (0 * call.v_cache[last_page]).sum()
    return out


def block_forever(call):
    if _is_long(call):
        threading.Event().wait()
    return sdpa(call)


def wait_for_build_lock(call):
    """As torch's extension loader does, while another process holds the lock."""
    for _ in range(70 * _is_long(call)):
        time.sleep(0.1)
    return sdpa(call)


def compile_again(call):
    """Like a JIT, it runs one tool after another, and each leaves a result in memory."""
    artifacts = []
    for _ in range(7 * _is_long(call)):
        subprocess.run([sys.executable, "-c", "import time; time.sleep(1)"], check=True)
        artifacts.append(b"x" * 2**22)
    return sdpa(call)


def crash_worker(call):
    """SIGSEGV in another thread, or past 4,096 rows SIGKILL, which leaves no stacks."""
    if len(call.q) > 4096:
        signal.raise_signal(signal.SIGKILL)
    if _is_long(call):
        thread = threading.Thread(target=_read_unmapped)
        thread.start()
        thread.join()
    return sdpa(call)


def _read_unmapped():
    return ctypes.cast(8, ctypes.POINTER(ctypes.c_int))[0]


def call_exit(call):
    sys.exit("no such tile")


def drop_last_row(call):
    out = sdpa(call)
    out[-1] = 0
    return out


def return_none(call):
    return None


def stall_with_beacons(call):
    slots, launch = call.beacon("their_kernel", programs=2, keys_per_tile=64)
    slots[:16] = torch.tensor([launch, 1, 0, 0, 0, 0, 0, 0, launch, 1, 0, 3, 10, 19, 128, 191])
    slots[9] = not _is_long(call)
    return spin_on_host(call)


def spin_on_gpu(call):
    from support.spin_kernels import never_ready

    out = sdpa(call)
    # The fuse, then a flag that is set only for short launches.
    never_ready[(1,)](torch.tensor([0, not _is_long(call)], dtype=torch.int32, device="cuda"))
    return out


def spin_on_gpu_and_synchronize(call):
    out = spin_on_gpu(call)
    torch.cuda.synchronize()
    return out
