"""Checks the Hopper kernels against the reference: `python -m MODULE DEVICE_INDEX`.

The exit code is 0 if all agree. `gluon_support.py` runs this on unverified Triton releases.
"""

import faulthandler
import signal
import sys
from typing import Any

import torch

from stallscope.kernels.attention.gluon_support import (
    INCONCLUSIVE_EXIT_CODE,
    SELF_TEST_TIMEOUT_SECONDS,
)
from stallscope.kernels.attention.triton_backend import TritonBackend, describe_gpu
from stallscope.kernels.beacon.beacon_file import create_beacon_file
from stallscope.kernels.beacon.writer import Beacon
from stallscope.kernels.interface import KernelComponents
from stallscope.kernels.problems import AttentionProblem
from stallscope.kernels.tiles import HeadShape

_KERNEL_TIMEOUT_SECONDS = 10
_LATENT_SHAPE = HeadShape(576, 512, is_latent=True)
# The (query_len, kv_len) of each sequence. Head size 512 takes two passes over 17,000 keys.
_PREFILL_LENGTHS = [(131, 131), (33, 17_000)]
_CASES: list[tuple[list[tuple[int, int]], HeadShape, dict[str, Any]]] = [
    (_PREFILL_LENGTHS, HeadShape(64, 64), {"has_sinks": True}),
    (_PREFILL_LENGTHS, HeadShape(128, 128), {"has_sinks": True, "softcap": 5.0}),
    (_PREFILL_LENGTHS, HeadShape(192, 128), {"chunk_size": 128, "dtype": torch.float16}),
    (_PREFILL_LENGTHS, HeadShape(256, 256), {"window": 100, "page_size": 64}),
    (_PREFILL_LENGTHS, HeadShape(512, 512), {}),
    (_PREFILL_LENGTHS, HeadShape(512, 512), {"page_size": 64}),
    (_PREFILL_LENGTHS, _LATENT_SHAPE, {}),
    ([(1, 1100)], _LATENT_SHAPE, {}),
]


class _GluonBackend(TritonBackend):
    def supports_gluon(self) -> bool:
        return True


def check_hopper_kernels(backend: TritonBackend, device: torch.device) -> None:
    """Raises on a compile error, a GPU fault or a wrong result. Exits if a kernel hangs."""
    for lengths, shape, options in _CASES:
        problem = AttentionProblem.generate(lengths, shape, device, 8, 1, **options)
        out = problem.run_attention(backend)
        faulthandler.dump_traceback_later(_KERNEL_TIMEOUT_SECONDS, exit=True)
        torch.cuda.synchronize(device)
        faulthandler.cancel_dump_traceback_later()
        error = float(problem.compute_errors(out).max())
        if error >= torch.finfo(out.dtype).eps:
            raise ArithmeticError(f"relative error of {error:.3g} for {shape} with {options}")


def main() -> None:
    # Ends this process even if the parent, which enforces the timeout, is killed first.
    signal.alarm(2 * SELF_TEST_TIMEOUT_SECONDS)
    device = torch.device("cuda", int(sys.argv[1]))
    try:
        torch.cuda.set_device(device)
        beacon = Beacon(create_beacon_file(), device)
    except RuntimeError as error:
        print(error, file=sys.stderr)
        sys.exit(INCONCLUSIVE_EXIT_CODE)
    try:
        backend = _GluonBackend(describe_gpu(device), KernelComponents(), beacon)
        check_hopper_kernels(backend, device)
    except torch.OutOfMemoryError as error:
        print(error, file=sys.stderr)
        sys.exit(INCONCLUSIVE_EXIT_CODE)


if __name__ == "__main__":
    main()
