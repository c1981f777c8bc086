"""The interface that the engine calls, and the kernel components that a fault can replace."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from stallscope.kernels.attention.triton_tile import compute_row_offset
from stallscope.kernels.spec import AttentionSpec, PagedBatch, Projection
from stallscope.kernels.tiles import Gpu, HeadShape, Tiles, choose_tiles


class TileWait(Protocol):
    """Blocks each prefill tile before its last KV tile, until its last row is signalled."""

    wait_on_gpu: Any
    """A Triton function of (state, row)."""

    def wait_on_cpu(self, state: torch.Tensor, row: int) -> None: ...

    def create_state(self, row_count: int, device: torch.device) -> torch.Tensor:
        """Returns the `state` argument for one launch over `row_count` query rows."""


@dataclass(frozen=True)
class KernelComponents:
    choose_tiles: Callable[[HeadShape, Gpu, bool], Tiles] = choose_tiles
    compute_query_offset: Any = compute_row_offset
    tile_wait: TileWait | None = None
    """Applies to prefill in layers that have neither a window nor a chunk size."""

    def get_tile_wait(self, spec: AttentionSpec, batch: PagedBatch) -> TileWait | None:
        is_global = spec.window is None and spec.chunk_size is None
        return self.tile_wait if is_global and max(batch.query_lens) > 1 else None


class Backend(Protocol):
    def write_cache(
        self,
        source: torch.Tensor,
        destination: torch.Tensor,
        slots: torch.Tensor,
        positions: torch.Tensor,
        projection: Projection,
    ) -> None:
        """Applies `projection` to `source` [tokens, heads, dim] and stores `destination[slots]`.

        `slots` and `positions` are int64 [tokens]. `source` may be `destination`.
        """

    def compute_attention(
        self,
        q: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        out: torch.Tensor,
        batch: PagedBatch,
        spec: AttentionSpec,
    ) -> None:
        """Computes attention for `q` [tokens, heads, head_dim] in `out` [tokens, heads, value_dim].

        `k_cache` is [pages, page_size, kv_heads, head_dim] and `v_cache` is [pages, page_size,
        kv_heads, value_dim]. All are bf16 or fp16 and contiguous, except that for latent attention
        `v_cache` is the view `k_cache[..., :value_dim]`. A cache slot that no query attends to may
        hold any value, including NaN.
        """

    def record_launches(self, launch_kernels: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that replays `launch_kernels` on the tensors' current contents."""
        return launch_kernels

    def get_attention_kernel_names(self) -> list[str]:
        """Returns the sorted names of the attention kernels that this instance has launched."""
        return []
