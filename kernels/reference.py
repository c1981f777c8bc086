"""Reference implementations that the kernels are checked against."""

import bisect
import math
from dataclasses import dataclass

import torch

from stallscope.kernels.spec import NORM_EPSILON, AttentionSpec, Projection


def apply_rope(x: torch.Tensor, positions: torch.Tensor, frequencies: torch.Tensor) -> torch.Tensor:
    """Rotates the last `2 * len(frequencies)` channels of `x` [tokens, heads, dim], in its dtype.

    `positions` is [tokens] or [tokens, heads].
    """
    angles = positions.view(len(x), -1, 1) * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    pair_count = len(frequencies)
    unrotated, low, high = x.tensor_split((-2 * pair_count, -pair_count), dim=-1)
    rotated = (low * cos).addcmul_(high, -sin), (high * cos).addcmul_(low, sin)
    return torch.cat((unrotated, *rotated), dim=-1)


def apply_rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Normalizes the first `len(weight)` channels of `x`, in its dtype."""
    prefix, suffix = x.tensor_split((len(weight),), dim=-1)
    # torch's `rms_norm` is slower in float64 on a GPU.
    mean_square = prefix.norm(dim=-1, keepdim=True).square() / len(weight)
    normalized: torch.Tensor = prefix * (mean_square + NORM_EPSILON).rsqrt() * weight
    return torch.cat((normalized, suffix), dim=-1) if suffix.shape[-1] else normalized


def apply_projection(
    x: torch.Tensor, positions: torch.Tensor, projection: Projection
) -> torch.Tensor:
    if projection.norm_weight is not None:
        x = apply_rms_norm(x, projection.norm_weight)
    if projection.frequencies is not None:
        x = apply_rope(x, positions, projection.frequencies)
    return x


@dataclass(frozen=True)
class ExpectedOutput:
    values: torch.Tensor
    """[rows, heads, value_dim]"""
    error_scale: torch.Tensor
    """[rows, heads]: the denominator of the relative error. It includes the magnitude of the
    summed terms, because their rounding errors remain where the terms cancel."""

    def compute_error(self, actual: torch.Tensor) -> torch.Tensor:
        """Returns the relative error [rows, heads], which is infinite where `actual` has a NaN."""
        error: torch.Tensor = (actual.cpu() - self.values).norm(dim=-1) / self.error_scale
        return error.nan_to_num(nan=torch.inf, posinf=torch.inf)


class ReferenceAttention:
    """float64 attention for `q` [rows, heads, head_dim], accumulated over blocks of keys.

    `positions` must ascend. `value_dim` defaults to `head_dim`. The class shares no masking or
    tiling code with the kernels.
    """

    def __init__(
        self,
        q: torch.Tensor,
        positions: torch.Tensor,
        spec: AttentionSpec,
        value_dim: int | None = None,
    ) -> None:
        self._q = q.double()
        self._positions = positions
        self._positions_on_host = positions.tolist()
        self._spec = spec
        self._accumulator = self._q.new_zeros(*q.shape[:2], value_dim or q.shape[2])
        self._weight_sum = self._q.new_zeros(q.shape[:2])
        self._squared_term_sum = torch.zeros_like(self._weight_sum)
        if spec.sinks is not None:
            self._weight_sum += spec.sinks.double().exp()

    def accumulate_keys(self, k: torch.Tensor, v: torch.Tensor, first_key: int) -> None:
        """Accumulates `k` and `v` [keys, kv_heads, dim], whose positions start at `first_key`."""
        spec = self._spec
        keys = torch.arange(first_key, first_key + len(k), device=k.device)
        rows = self._find_candidate_rows(first_key, first_key + len(k))
        queries = self._positions[rows, None]
        distance = queries - keys
        visible = distance >= 0 if spec.causal else torch.ones_like(distance, dtype=torch.bool)
        if spec.window is not None:
            visible &= distance < spec.window if spec.causal else distance.abs() <= spec.window
        if spec.chunk_size is not None:
            visible &= queries // spec.chunk_size == keys // spec.chunk_size

        k, v = k.double(), v.double()
        q = torch.unflatten(self._q[rows], 1, (k.shape[1], -1))
        scores = torch.einsum("rhgd,khd->hrgk", q, k) * spec.scale
        if spec.softcap:
            scores = (scores / spec.softcap).tanh() * spec.softcap
        # float64 holds exp() of any logit below 350 and its square, so no maximum is subtracted.
        weights = scores.exp_().mul_(visible[:, None])
        self._weight_sum[rows] += torch.einsum("hrgk->rhg", weights).flatten(1)
        self._accumulator[rows] += torch.einsum("hrgk,khd->rhgd", weights, v).flatten(1, 2)
        squared_terms = torch.einsum("hrgk,kh->rhg", weights.square_(), v.norm(dim=-1).square())
        self._squared_term_sum[rows] += squared_terms.flatten(1)

    def _find_candidate_rows(self, first_key: int, stop_key: int) -> slice:
        """Returns a superset of the rows that attend to [first_key, stop_key).

        It uses host data only, because reading the mask would synchronize with the device.
        """
        max_distance = self._spec.window or self._spec.chunk_size or math.inf
        bounds = first_key - (0 if self._spec.causal else max_distance), stop_key + max_distance
        return slice(*(bisect.bisect_left(self._positions_on_host, bound) for bound in bounds))

    def compute_output(self) -> ExpectedOutput:
        values = self._accumulator / self._weight_sum[..., None]
        term_norm = self._squared_term_sum.sqrt() / self._weight_sum
        error_scale = torch.maximum(values.norm(dim=-1), term_norm)
        return ExpectedOutput(values.float().cpu(), error_scale.float().cpu())
