"""A kernel that spins on a tensor of its own, and ends by itself."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from stallscope_faults.switches import MAX_SPIN_DECISECONDS


@triton.jit(do_not_specialize=["deciseconds"])
def planted_spin_kernel(flag_pointer, deciseconds):
    end_time = globaltimer() + deciseconds.to(tl.int64) * 100_000_000
    while (tl.load(flag_pointer, volatile=True) == 0) & (globaltimer() < end_time):
        pass


def launch_spin(device: torch.device, deciseconds: int) -> None:
    flag = torch.zeros(1, dtype=torch.int32, device=device)
    planted_spin_kernel[(1,)](flag, min(deciseconds, MAX_SPIN_DECISECONDS))
