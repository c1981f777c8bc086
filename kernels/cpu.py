"""The kernel operations in tiled PyTorch, with the same beacons, for machines with no GPU."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from stallscope.kernels.beacon.writer import Beacon
from stallscope.kernels.interface import Backend, KernelComponents
from stallscope.kernels.reference import apply_projection
from stallscope.kernels.spec import (
    AttentionSpec,
    PagedBatch,
    Projection,
    gather_pages,
    is_latent_cache,
    validate_block_table,
)

_ATTENTION_KERNEL_NAME = "cpu_paged_attention"
_KEYS_PER_TILE = 1024
_MAX_TILES_PER_BLOCK = 8
_MAX_ROWS_PER_PROGRAM = 2048
# Rows times keys times head size between two beacon marks: about 0.1 s on one core.
_MAX_BLOCK_WORK = 2**29
_MIN_WINDOW_TOKENS_PER_PROGRAM = 64
_VALUES_PER_WRITE = 2**19
# Finite, so that a row that is masked in a whole block gets a weight of 0 and not NaN.
_MASKED_SCORE = -1e30


def _split_range(indices: range, size: int) -> Iterator[range]:
    """Splits `indices` at the multiples of `size`."""
    for start in range(indices.start // size * size, indices.stop, size):
        yield range(max(start, indices.start), min(start + size, indices.stop))


class CpuBackend(Backend):
    def __init__(self, components: KernelComponents, beacon: Beacon) -> None:
        self._components = components
        self._beacon = beacon
        self._has_run_attention = False

    def get_attention_kernel_names(self) -> list[str]:
        return [_ATTENTION_KERNEL_NAME] if self._has_run_attention else []

    def write_cache(
        self,
        source: torch.Tensor,
        destination: torch.Tensor,
        slots: torch.Tensor,
        positions: torch.Tensor,
        projection: Projection,
    ) -> None:
        tokens_per_program = max(_VALUES_PER_WRITE // source[0].numel(), 1)
        token_ranges = list(_split_range(range(len(source)), tokens_per_program))
        self._beacon.begin_launch("cpu_norm_rope_write", len(token_ranges))
        for program, tokens in enumerate(token_ranges):
            self._beacon.mark_program(program, 0, 0, tokens)
            rows = slice(tokens.start, tokens.stop)
            projected = apply_projection(source[rows].float(), positions[rows], projection)
            destination.index_copy_(0, slots[rows], projected.to(destination.dtype))
            self._beacon.finish_program(program)

    def compute_attention(
        self,
        q: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        out: torch.Tensor,
        batch: PagedBatch,
        spec: AttentionSpec,
    ) -> None:
        _, page_size, kv_head_count, value_dim = v_cache.shape
        validate_block_table(batch, page_size)
        is_latent = is_latent_cache(k_cache, v_cache)
        group_size = q.shape[1] // kv_head_count
        tokens_per_tile = _choose_query_tile_size(spec, group_size, q.shape[2])
        programs = [
            (sequence, kv_head, queries)
            for sequence, kv_len in enumerate(batch.kv_lens)
            for queries, kv_head in itertools.product(
                _split_range(range(kv_len - batch.query_lens[sequence], kv_len), tokens_per_tile),
                range(kv_head_count),
            )
        ]
        query_stops = batch.query_starts[1:].tolist()
        wait = self._components.get_tile_wait(spec, batch)
        wait_state = wait.create_state(len(q), q.device) if wait else None
        self._has_run_attention = True
        self._beacon.begin_launch(_ATTENTION_KERNEL_NAME, len(programs), _KEYS_PER_TILE)

        for program, (sequence, kv_head, queries) in enumerate(programs):
            kv_len, table = batch.kv_lens[sequence], batch.block_table[sequence]
            first_row = query_stops[sequence] - kv_len + queries.start
            rows = slice(first_row, first_row + len(queries))
            heads = slice(kv_head * group_size, (kv_head + 1) * group_size)
            q_tile = q[rows, heads].flatten(0, 1).float()
            # A sink is a block whose value is 0.
            sinks = None if spec.sinks is None else spec.sinks[heads].repeat(len(queries))
            result = None if sinks is None else _Partial(q_tile.new_zeros(()), sinks[:, None])
            blocks = _split_keys(spec, queries, kv_len, q_tile.numel())
            for keys in blocks:
                self._beacon.mark_program(program, sequence, kv_head, queries, keys)
                if wait and wait_state is not None and keys is blocks[-1]:
                    wait.wait_on_cpu(wait_state, rows.stop - 1)
                k = gather_pages(k_cache[:, :, kv_head], table, keys).float()
                v = k if is_latent else gather_pages(v_cache[:, :, kv_head], table, keys).float()
                mask = _get_mask(spec, queries, keys, group_size)
                block = _compute_block(q_tile, k, v, mask, spec)
                result = result.merge(block) if result else block
            assert result
            out[rows, heads] = result.output[:, :value_dim].reshape(-1, group_size, value_dim)
            self._beacon.finish_program(program)


def _choose_query_tile_size(spec: AttentionSpec, group_size: int, head_dim: int) -> int:
    """In tokens."""
    row_count = min(_MAX_BLOCK_WORK // (_KEYS_PER_TILE * head_dim), _MAX_ROWS_PER_PROGRAM)
    token_count = max(row_count // group_size, 1)
    if spec.window:
        # Each row computes the scores of all its tile's windows, and masks the surplus.
        token_count = min(token_count, max(spec.window // 4, _MIN_WINDOW_TOKENS_PER_PROGRAM))
    return 1 << token_count.bit_length() - 1


def _split_keys(spec: AttentionSpec, queries: range, kv_len: int, q_size: int) -> list[range]:
    """Returns the visible keys in blocks. `q_size` is the element count of the query tile."""
    visible = spec.get_visible_keys(queries, kv_len)
    tile_count = min(_MAX_BLOCK_WORK // (q_size * _KEYS_PER_TILE), _MAX_TILES_PER_BLOCK)
    size = max(tile_count, 1) * _KEYS_PER_TILE
    bounds = {*visible[::size], visible.stop}
    if not spec.window:
        # Only the last block then needs a mask.
        last_key = queries.start if spec.causal else visible[-1]
        bounds.add(max(last_key - last_key % _KEYS_PER_TILE, visible.start))
    return [range(start, stop) for start, stop in itertools.pairwise(sorted(bounds))]


def _get_mask(
    spec: AttentionSpec, queries: range, keys: range, group_size: int
) -> torch.Tensor | None:
    """Returns the term [rows, keys] to add to the scores, or None if no score is masked."""
    # Both bounds are monotonic in the query position, so two queries decide for the block.
    if (
        spec.get_visible_keys(queries[-1:], keys.stop).start <= keys.start
        and spec.get_visible_keys(queries[:1], keys.stop).stop == keys.stop
    ):
        return None
    # A shift by whole chunks leaves the mask unchanged, so most blocks share one.
    shift = keys.start - keys.start % (spec.chunk_size or 1)
    queries, keys = (range(each.start - shift, each.stop - shift) for each in (queries, keys))
    return _build_mask(replace(spec, scale=1, sinks=None), queries, keys, group_size)


@lru_cache(maxsize=8)
def _build_mask(spec: AttentionSpec, queries: range, keys: range, group_size: int) -> torch.Tensor:
    query_positions = torch.arange(queries.start, queries.stop, dtype=torch.int32)
    key_positions = torch.arange(keys.start, keys.stop, dtype=torch.int32)
    is_visible = spec.compute_mask(query_positions[:, None], key_positions)
    return torch.where(is_visible, 0.0, _MASKED_SCORE).repeat_interleave(group_size, dim=0)


class _Partial(NamedTuple):
    """Attention over a subset of the keys."""

    output: torch.Tensor
    """[rows, channels]"""
    log_sum: torch.Tensor
    """[rows, 1]: the logarithm of the softmax denominator."""

    def merge(self, other: "_Partial") -> "_Partial":
        other_share = (other.log_sum - self.log_sum).sigmoid_()
        output = torch.lerp(self.output, other.output, other_share)
        return _Partial(output, torch.logaddexp(self.log_sum, other.log_sum))


def _compute_block(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    spec: AttentionSpec,
) -> _Partial:
    """`q`, `k` and `v` are [rows or keys, channels]. The output may have surplus channels."""
    if spec.softcap:
        scores = (q @ k.T).mul_(spec.scale / spec.softcap).tanh_().mul_(spec.softcap)
        if mask is not None:
            scores += mask
        row_max = scores.amax(-1, keepdim=True)
        row_sum = scores.sub_(row_max).exp_().sum(-1, keepdim=True)
        return _Partial(scores @ v / row_sum, row_max + row_sum.log())
    # Unlike the public function, this operator returns the log-sum. It needs equal head sizes.
    width = max(k.shape[1], v.shape[1])
    padded = (x if x.shape[1] == width else pad(x, (0, width - x.shape[1])) for x in (q, k, v))
    output, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *(x[None, None] for x in padded), attn_mask=mask, scale=spec.scale
    )
    return _Partial(output[0, 0], log_sum[0, 0, :, None])
