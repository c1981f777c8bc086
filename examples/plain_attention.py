"""A back end in plain PyTorch: stallscope run --backend examples.plain_attention:attention"""

import torch

from stallscope.harness.engine.backends.call import AttentionCall


def attention(call: AttentionCall) -> torch.Tensor:
    if call.spec.softcap or call.spec.sinks is not None:
        raise NotImplementedError("no softcap and no sinks")
    out = call.allocate_output()
    for piece in call.pieces(most_rows=256):
        q = piece.q.float().unflatten(1, (piece.k.shape[1], -1))
        scores = torch.einsum("qhgd,khd->hgqk", q, piece.k.float()) * call.spec.scale
        queries, keys = (torch.arange(len(x), device=q.device) for x in (q, piece.k))
        scores.masked_fill_(~call.sees(queries[:, None] + piece.offset - keys), -torch.inf)
        weighted = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), piece.v.float())
        out[piece.rows] = weighted.flatten(1, 2)
    return out
