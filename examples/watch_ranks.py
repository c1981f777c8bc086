"""One rank skips a collective, and the others wait for it. It needs no GPU.

stallscope watch --progress step --stall-after 5 -- \\
    torchrun --standalone --nproc-per-node 3 examples/watch_ranks.py
"""

import time
from pathlib import Path

import torch
import torch.distributed as dist


def wait_for_next_batch() -> None:
    while not Path("a-batch-that-never-comes").exists():
        time.sleep(1)


def train() -> None:
    gradient = torch.ones(4)
    for step in range(10):
        if step == 3 and dist.get_rank() == 1:
            wait_for_next_batch()
        dist.all_reduce(gradient)
        print(f"step {step}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train()
