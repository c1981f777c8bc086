"""A Triton kernel with beacons. Each of the three lines that add them ends in `# beacon`.

stallscope run --model llama-3.1-8b --tokens 4K+1 --backend examples.beacon_attention:attention
"""

import torch
import triton
import triton.language as tl

from stallscope.harness.engine.backends.call import AttentionCall
from stallscope.kernels.triton_beacon import mark

TILE = 32


@triton.jit
def causal_attention(
    q, k, v, out, row_count, offset, scale, beacon, launch,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    head, first_row = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * TILE
    stop = offset + tl.minimum(first_row + TILE, row_count)
    mark(beacon, launch, 0, 0, head, offset + first_row, stop - 1, 0, stop - 1)  # beacon
    row, channel = first_row + tl.arange(0, TILE)[:, None], tl.arange(0, DIM)[None, :]
    query_offsets = (row.to(tl.int64) * HEADS + head) * DIM + channel
    queries = tl.load(q + query_offsets, mask=row < row_count, other=0.0)
    row_max, row_sum = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
    accumulator = tl.zeros([TILE, DIM], tl.float32)
    for start in range(0, stop, TILE):
        key = start + tl.arange(0, TILE)
        kv_head = head * KV_HEADS // HEADS
        key_offsets = (key[:, None].to(tl.int64) * KV_HEADS + kv_head) * DIM + channel
        scores = tl.dot(queries, tl.load(k + key_offsets, mask=key[:, None] < stop, other=0.0).T)
        scores = tl.where(key[None, :] <= offset + row, scores * scale, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, factor = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        values = tl.load(v + key_offsets, mask=key[:, None] < stop, other=0.0)
        accumulator = tl.dot(weights.to(values.dtype), values, accumulator * factor[:, None])
        row_max, row_sum = new_max, row_sum * factor + tl.sum(weights, 1)
    tl.store(out + query_offsets, accumulator / row_sum[:, None], mask=row < row_count)
    mark(beacon, launch, 1)  # beacon


def attention(call: AttentionCall) -> torch.Tensor:
    spec, (_, heads, dim) = call.spec, call.q.shape
    if (
        not call.q.is_cuda
        or not spec.causal
        or spec.window
        or spec.chunk_size
        or spec.softcap
        or spec.sinks is not None
        or call.v_cache.shape[-1] != dim
    ):
        raise NotImplementedError("supports only causal attention on a GPU, with equal head sizes")
    out = torch.empty_like(call.q)
    for piece in call.pieces():
        program_count = triton.cdiv(len(piece.q), TILE) * heads
        mark_arguments = call.beacon("causal_attention", program_count, TILE)  # beacon
        causal_attention[(program_count,)](
            piece.q, piece.k, piece.v, out[piece.rows], len(piece.q), piece.offset, spec.scale,
            *mark_arguments, heads, piece.k.shape[1], dim, TILE, enable_fp_fusion=True,
        )  # fmt: skip
    return out
