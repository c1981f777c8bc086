"""The built-in back ends. Imports of `torch.nn.attention` modules are late, as they take 2 s."""

import importlib
from functools import cache
from typing import Any

import torch

from stallscope.harness.engine.backends.call import AttentionCall, Piece

# The maximum number of query rows in one explicit mask.
_MAX_MASK_ROWS = 1024


def _reject_features(call: AttentionCall, name: str, *features: str) -> None:
    for feature in features:
        if getattr(call.spec, feature) is not None:
            raise NotImplementedError(f"{name} has no {feature}")


def sdpa(call: AttentionCall) -> torch.Tensor:
    _reject_features(call, "SDPA", "softcap", "sinks")
    out = call.allocate_output()
    needs_no_mask = call.q.is_cuda and call.spec.window is None
    for piece in call.pieces(None if needs_no_mask else _MAX_MASK_ROWS):
        mask: torch.Tensor | None = None
        if not needs_no_mask:
            queries, keys = (torch.arange(len(x), device=x.device) for x in (piece.q, piece.k))
            mask = call.sees(queries[:, None] + piece.offset - keys)
        elif call.spec.causal:
            from torch.nn.attention import bias

            mask = bias.causal_lower_right(len(piece.q), len(piece.k))
        # Not every SDPA kernel has grouped heads, so KV heads become the batch, shared by a view.
        q = torch.unflatten(piece.q, 1, (piece.k.shape[1], -1)).permute(1, 2, 0, 3)
        k, v = (
            x.transpose(0, 1)[:, None].expand(-1, q.shape[1], -1, -1) for x in (piece.k, piece.v)
        )
        output = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, scale=call.spec.scale
        )
        torch.unflatten(out[piece.rows], 1, q.shape[:2]).copy_(output.permute(2, 0, 1, 3))
    return out


@cache
def _get_flex_kernel(on_gpu: bool) -> Any:
    from torch.nn.attention import flex_attention

    kernel = flex_attention.flex_attention
    return torch.compile(kernel, dynamic=True) if on_gpu else kernel


def flex(call: AttentionCall) -> torch.Tensor:
    _reject_features(call, "this use of FlexAttention", "sinks")
    out = call.allocate_output()
    for piece in call.pieces(_MAX_MASK_ROWS):
        out[piece.rows] = _compute_flex_piece(call, piece)
    return out


def _compute_flex_piece(call: AttentionCall, piece: Piece) -> torch.Tensor:
    from torch.nn.attention import flex_attention

    device, softcap = call.q.device, call.spec.softcap
    # A tensor, so that a new offset does not compile a new kernel.
    offset = torch.tensor(piece.offset, device=device)
    block_mask = flex_attention.create_block_mask(
        lambda _batch, _head, query, key: call.sees(query + offset - key),
        None,
        None,
        len(piece.q),
        len(piece.k),
        device,
    )
    output: torch.Tensor = _get_flex_kernel(call.q.is_cuda)(
        *(x.transpose(0, 1)[None] for x in (piece.q, piece.k, piece.v)),
        score_mod=(lambda score, *_: softcap * torch.tanh(score / softcap)) if softcap else None,
        block_mask=block_mask,
        scale=call.spec.scale,
        enable_gqa=True,
        # Its kernel for few query rows does not compile with dynamic shapes.
        kernel_options={"FORCE_USE_FLEX_ATTENTION": True},
    )
    return output[0].transpose(0, 1)


def flash_attn(call: AttentionCall) -> torch.Tensor:
    _reject_features(call, "flash-attn", "sinks")
    if not call.q.is_cuda or call.q.shape[-1] > 256:
        raise NotImplementedError("flash-attn needs a GPU and a head size of at most 256")
    if call.v_cache.shape[-1] != call.q.shape[-1]:
        raise NotImplementedError("flash-attn needs K and V heads of the same size")
    spec, out = call.spec, call.allocate_output()
    for piece in call.pieces():
        out[piece.rows] = importlib.import_module("flash_attn").flash_attn_func(
            *(x[None] for x in (piece.q, piece.k, piece.v)),
            softmax_scale=spec.scale,
            causal=spec.causal,
            window_size=[
                -1 if side is None else side for side in (spec.window_left, spec.window_right)
            ],
            softcap=spec.softcap or 0.0,
        )[0]
    return out
