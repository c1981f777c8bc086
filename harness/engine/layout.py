"""The pools, tables and buffers of a case, and whether they fit in the device's memory."""

import math
from collections import Counter
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil
import torch

from stallscope.harness.engine import sizing
from stallscope.harness.engine.kv_cache import BlockPool, Blocks
from stallscope.harness.engine.observer import Observer
from stallscope.harness.engine.oracle.recording import SKETCH_SUM_COUNT
from stallscope.harness.engine.oracle.sampled_rows import get_max_sampled_rows
from stallscope.harness.engine.planning import (
    MAX_RUNNING_REQUESTS,
    VALUE_BYTES,
    compute_kv_bytes,
    get_reserved_lengths,
    plan_pools,
)
from stallscope.harness.engine.policy import SchedulerPolicy
from stallscope.harness.engine.scheduler import Scheduler
from stallscope.harness.engine.sizing import PoolSpec
from stallscope.harness.engine.slabs import get_slab_size
from stallscope.harness.engine.streams import TokenStream, list_streams
from stallscope.harness.engine.trace_driver import TraceDriver
from stallscope.kernels.attention.triton_backend import describe_gpu
from stallscope.kernels.beacon import beacon_file
from stallscope.kernels.tiles import get_table_alignment, workspace_bytes
from stallscope.scenarios.cases import Case
from stallscope.scenarios.models.geometry import Layer
from stallscope.scenarios.traces import resolve_token_segments

# The oracle holds several float64 copies of a slab at once.
_WORKSPACE_BYTES_PER_SLAB_VALUE = 48
# Three writes, attention, and the merge of its splits.
_LAUNCHES_PER_LAYER_STEP = 5
_MAX_BURST_TOKENS = 128
_MIN_PAGE_SIZE, _MAX_PAGE_SIZE = 16, 128


class UnsupportedCaseError(Exception):
    """The case cannot run on this device or back end, so it is skipped."""


class Layout:
    """The scheduler allocates blocks. As in servers, the kernels read each block as consecutive
    pages of 16, 32, 64 or 128 tokens, or as one page if its size is not a multiple of 16."""

    def __init__(self, case: Case, policy: SchedulerPolicy) -> None:
        self.case = case
        self.policy = policy
        self.layers = case.get_layer_stack()
        self.block_size = case.block_size
        page_size = math.gcd(self.block_size, _MAX_PAGE_SIZE)
        self.page_size = page_size if page_size >= _MIN_PAGE_SIZE else self.block_size
        self.pool_blocks = plan_pools(case, policy.count_pool_blocks)
        self._pages_per_block = self.block_size // self.page_size
        block_count = sizing.count_blocks(max(get_reserved_lengths(case)), self.block_size)
        self._page_table_width = policy.align_table_width(
            block_count * self._pages_per_block, get_table_alignment(self.page_size)
        )
        self._trace = case.build_trace()
        self._request_segments = resolve_token_segments(self._trace)

    @cached_property
    def streams(self) -> list[TokenStream]:
        return list_streams(self.case, self._request_segments)

    @property
    def burst_tokens(self) -> int:
        """The beacon's ring must hold every launch of a burst. A back end's are timed singly."""
        capacity = beacon_file.LAUNCH_RING_SIZE // (_LAUNCHES_PER_LAYER_STEP * len(self.layers))
        max_tokens = min(capacity, _MAX_BURST_TOKENS, self.case.engine.decode_tokens)
        return 1 if self.case.backend else max(max_tokens, 1)

    def create_scheduler(self) -> Scheduler:
        pools = [
            BlockPool(spec, block_count, self.block_size, self.case.step_tokens)
            for spec, block_count in self.pool_blocks.items()
        ]
        table_width = sizing.count_blocks(self._page_table_width, self._pages_per_block)
        return Scheduler(pools, table_width, self.policy)

    def create_driver(self, observer: Observer) -> TraceDriver:
        return TraceDriver(self._trace, self._request_segments, self.create_scheduler(), observer)

    def get_pool_index(self, layer: Layer) -> int:
        return list(self.pool_blocks).index(PoolSpec.from_attention(layer.attention))

    def count_pages(self, layer: Layer) -> int:
        return self.pool_blocks[PoolSpec.from_attention(layer.attention)] * self._pages_per_block

    def build_page_table(self, block_table: Blocks) -> Blocks:
        if self._pages_per_block == 1:
            return block_table
        blocks = block_table[:, None]
        pages = blocks * self._pages_per_block + np.arange(self._pages_per_block, dtype=np.int32)
        pages *= blocks != sizing.NULL_BLOCK
        return pages.ravel()[: self._page_table_width]

    def count_buffer_values(self) -> tuple[int, int]:
        """The element counts of the query buffer and of the output buffer."""
        shapes, step_tokens = [layer.attention for layer in self.layers], self.case.step_tokens
        return (
            step_tokens * max(shape.q_width for shape in shapes),
            step_tokens * max(shape.heads * shape.value_dim for shape in shapes),
        )

    def compute_required_bytes(self, device: torch.device) -> int:
        total = VALUE_BYTES * sum(self.count_buffer_values())
        total += compute_kv_bytes(self.case, self.pool_blocks)
        shapes = Counter(layer.attention for layer in self.layers)
        for shape, layer_count in shapes.items():
            row_values = shape.q_width + shape.heads * shape.value_dim
            layer_bytes = VALUE_BYTES * self.burst_tokens * (row_values + shape.cache_width)
            for stream in self.streams:
                # Sampled rows are held in 16 and in 32 bits; sketches on the device and the host.
                sampled_rows = get_max_sampled_rows(stream.positions, shape)
                layer_bytes += 2 * VALUE_BYTES * sampled_rows * row_values
                layer_bytes += 2 * 4 * (SKETCH_SUM_COUNT + 2) * len(stream.positions)
            total += layer_count * layer_bytes
        sequence_count = min(len(self.case.request_lengths), MAX_RUNNING_REQUESTS)
        total += 4 * len(self.pool_blocks) * sequence_count * self._page_table_width
        if device.type == "cuda":
            gpu = describe_gpu(device)
            total += max(
                workspace_bytes(
                    shape.heads,
                    shape.kv_heads,
                    max(shape.head_dim, shape.value_dim),
                    sequence_count,
                    gpu,
                )
                for shape in shapes
            )
        return total + _WORKSPACE_BYTES_PER_SLAB_VALUE * get_slab_size(device)

    def require_memory(self, device: torch.device) -> None:
        required, free = self.compute_required_bytes(device), _get_free_bytes(device)
        if required > free:
            raise UnsupportedCaseError(
                f"needs {required:,} bytes ({required / 2**30:.1f} GiB) on {device}, and "
                f"{free / 2**30:.1f} GiB are free; --tensor-parallel N runs one slice of the heads"
            )


def _get_free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.exists() and (limit := container_limit.read_text().strip()).isdecimal():
        return min(free, int(limit) - psutil.Process().memory_info().rss)
    return free
