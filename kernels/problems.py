"""Random attention inputs with their reference check, for the self-test and the tests."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from stallscope.kernels.interface import Backend
from stallscope.kernels.reference import ReferenceAttention
from stallscope.kernels.spec import AttentionSpec, PagedBatch
from stallscope.kernels.tiles import HeadShape, get_table_alignment


@dataclass
class AttentionProblem:
    """The arguments of `Backend.compute_attention`. Cache slots that no query reads hold NaN."""

    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    batch: PagedBatch
    spec: AttentionSpec
    sequences: list[tuple[torch.Tensor, torch.Tensor]]
    """The contiguous K and V of each sequence."""

    @classmethod
    def generate(
        cls,
        lengths: list[tuple[int, int]],
        shape: HeadShape,
        device: torch.device,
        head_count: int = 4,
        kv_head_count: int = 2,
        page_size: int = 16,
        dtype: torch.dtype = torch.bfloat16,
        has_sinks: bool = False,
        **spec_fields: Any,
    ) -> Self:
        """`lengths` has the (query_len, kv_len) of each sequence. The pages are shuffled."""
        generator = torch.Generator().manual_seed(0)

        def draw_normal(*size: int) -> torch.Tensor:
            return torch.randn(size, generator=generator).to(device, dtype)

        sinks = (5 * torch.rand(head_count, generator=generator)).to(device) if has_sinks else None
        # At this scale a few keys dominate each row, so an off-by-one mask exceeds the tolerance.
        spec = AttentionSpec(scale=2 * shape.head_dim**-0.5, sinks=sinks, **spec_fields)
        query_lens, kv_lens = map(list, zip(*lengths, strict=True))
        alignment = get_table_alignment(page_size)
        width = -(-max(kv_lens) // (page_size * alignment)) * alignment
        table = torch.randperm(len(lengths) * width, generator=generator).view(-1, width).to(device)
        q = draw_normal(sum(query_lens), head_count, shape.head_dim)
        cache_size = (table.numel(), page_size, kv_head_count)
        k_cache = q.new_full((*cache_size, shape.head_dim), torch.nan)
        v_cache = k_cache[..., : shape.value_dim]
        if not shape.is_latent:
            v_cache = q.new_full((*cache_size, shape.value_dim), torch.nan)
        sequences = []
        for pages, (query_len, kv_len) in zip(table, lengths, strict=True):
            k = draw_normal(kv_len, kv_head_count, shape.head_dim)
            v = k[..., : shape.value_dim]
            if not shape.is_latent:
                v = draw_normal(kv_len, kv_head_count, shape.value_dim)
            first_key = spec.get_visible_keys(range(kv_len - query_len, kv_len), kv_len).start
            keys = torch.arange(first_key, kv_len, device=device)
            slots = pages[keys // page_size], keys % page_size
            k_cache[slots], v_cache[slots] = k[first_key:], v[first_key:]
            sequences.append((k, v))
        batch = PagedBatch.build(query_lens, kv_lens, table.int())
        return cls(q, k_cache, v_cache, batch, spec, sequences)

    def run_attention(self, backend: Backend) -> torch.Tensor:
        out = self.q.new_full((*self.q.shape[:2], self.v_cache.shape[-1]), torch.nan)
        backend.compute_attention(self.q, self.k_cache, self.v_cache, out, self.batch, self.spec)
        return out

    def compute_errors(self, out: torch.Tensor) -> torch.Tensor:
        """Returns the relative error of `out` against float64, as [rows, heads]."""
        query_lens, errors = self.batch.query_lens, []
        for q, actual, (k, v) in zip(
            torch.split(self.q, query_lens),
            torch.split(out, query_lens),
            self.sequences,
            strict=True,
        ):
            positions = torch.arange(len(k) - len(q), len(k), device=q.device)
            reference = ReferenceAttention(q, positions, self.spec, v.shape[-1])
            reference.accumulate_keys(k, v, 0)
            errors.append(reference.compute_output().compute_error(actual.float()))
        return torch.cat(errors)
