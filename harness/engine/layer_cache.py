"""The KV tensors of one layer."""

import torch

from stallscope.harness.engine.content import LayerContent
from stallscope.harness.engine.layout import Layout
from stallscope.kernels.interface import Backend


class LayerCache:
    """A slot holds NaN until it is written, so a kernel that reads an unused slot is a mismatch."""

    def __init__(self, layout: Layout, content: LayerContent) -> None:
        shape = content.layer.attention
        page_shape = (layout.count_pages(content.layer), layout.page_size, shape.kv_heads)
        self._projections = content.cache_projections
        tensors = [
            torch.full((*page_shape, dim), torch.nan, dtype=content.dtype, device=content.device)
            for dim in (shape.head_dim, shape.value_dim)[: len(self._projections)]
        ]
        self.keys = tensors[0]
        self.values = self.keys[..., : shape.value_dim] if content.is_latent else tensors[1]
        self._slot_views = [tensor.flatten(0, 1) for tensor in tensors]

    def poison_slots(self, slots: torch.Tensor) -> None:
        """Overwrites what a reallocated block held for its previous owner."""
        for view in self._slot_views:
            view.index_fill_(0, slots, torch.nan)

    def write_rows(
        self,
        backend: Backend,
        rows: tuple[torch.Tensor, ...],
        slots: torch.Tensor,
        positions: torch.Tensor,
    ) -> None:
        """`rows` is from `LayerContent.generate_cache_rows`."""
        for source, view, projection in zip(rows, self._slot_views, self._projections, strict=True):
            backend.write_cache(source, view, slots, positions, projection)
