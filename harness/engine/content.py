"""Generates Q, K and V as a function of seed, layer, stream and position, so all modes must agree.

Attention over random values averages out at long lengths, where the error from one lost page is
below the rounding error. Every 16th key is therefore a landmark: after RoPE it points in one of
`DIRECTION_COUNT` directions. A query with that direction attends to those landmarks only, so the
loss of any one of them changes its output by several percent.
"""

from functools import lru_cache

import torch
from torch.nn.functional import embedding, pad

from stallscope.harness.engine.sizing import count_blocks
from stallscope.kernels.reference import apply_projection, apply_rope
from stallscope.kernels.spec import AttentionSpec, Projection, compute_rope_frequencies
from stallscope.scenarios.models.geometry import Geometry, Layer

LANDMARK_SPACING = 16
DIRECTION_COUNT = 31
_VOCABULARY_SIZE = 4096
_HASH_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)
_POSITION_MULTIPLIER = (512 * _HASH_MULTIPLIERS[0] + 2**63) % 2**64 - 2**63
_STREAM_SHIFT = 36
_QUERY, _KEY, _VALUE = range(3)
_LANDMARK_BATCH_SIZE = 1024
_MIN_ROTARY_DIM = 16


@lru_cache(maxsize=1024)
def _get_salts(
    roles: tuple[int, ...], stream: int, head_count: int, device: torch.device
) -> torch.Tensor:
    """The position-independent term of the hash, as [roles, 1, heads]."""
    tags = torch.tensor([role << 48 | stream << _STREAM_SHIFT for role in roles])
    return ((tags[:, None, None] + torch.arange(head_count)) * _HASH_MULTIPLIERS[0]).to(device)


def _hash_positions(positions: torch.Tensor, salts: torch.Tensor) -> torch.Tensor:
    """A vocabulary index for each position and salt."""
    hashes = salts.add(positions, alpha=_POSITION_MULTIPLIER)
    hashes = (hashes ^ hashes >> 32) * _HASH_MULTIPLIERS[1]
    return hashes >> 40 & _VOCABULARY_SIZE - 1


class LayerContent:
    """Raw rows, before the norm and RoPE, as a model's linear projections would produce them.

    The methods use few tensor operations, because launch overhead dominates a short GPU step.
    """

    def __init__(
        self, model: Geometry, layer: Layer, seed: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.layer = layer
        self.dtype = dtype
        self.device = device
        shape, head_dim = layer.attention, layer.attention.head_dim
        self.is_latent = shape.kind == "latent"
        # Seeded by the KV source, so that a layer that shares KV generates the same keys.
        generator = torch.Generator().manual_seed(seed * 1021 + layer.kv_source)
        width = max(head_dim, shape.value_dim)
        vocabulary = torch.randn(_VOCABULARY_SIZE, width, generator=generator).to(device, dtype)
        self._vocabulary = vocabulary[:, :head_dim].contiguous()
        self._value_vocabulary = vocabulary[:, : shape.value_dim].contiguous()

        # Directions occupy rotated channels only, so landmarks still differ in a V taken from K.
        self._rotary_dim = rotary_dim = (
            max(head_dim - shape.value_dim, _MIN_ROTARY_DIM) if self.is_latent else head_dim
        )
        frequencies = compute_rope_frequencies(rotary_dim, shape.rope_theta, shape.rope_fraction)
        directions = torch.randn(DIRECTION_COUNT, rotary_dim, generator=generator)
        directions *= (frequencies > 0).repeat(2)
        directions = directions * head_dim**0.5 / directions.norm(dim=1)[:, None]
        self._directions = directions.to(device)
        self._frequencies = frequencies.to(device)
        self._cached_indices, self._cached_landmarks = range(0), self._vocabulary[:0]

        # With a Q norm the scale is 1, so its weight must keep the logits' deviation near 1.
        q_weight, k_weight = (0.95 + 0.1 * torch.rand(2, head_dim, generator=generator)).to(device)
        has_norm = model.qkv_norm and not self.is_latent
        q_weight = q_weight * head_dim**-0.5
        v_weight = torch.ones(shape.value_dim, device=device)
        self.q_projection = Projection(q_weight if has_norm else None, self._frequencies)
        self.k_projection = Projection(k_weight if has_norm else None, self._frequencies)
        self.v_projection = Projection(v_weight if has_norm else None)
        sinks = 2 + 2 * torch.rand(shape.heads, generator=generator)
        self.spec = AttentionSpec(
            scale=1.0 if has_norm else head_dim**-0.5,
            window=shape.window,
            causal=model.causal,
            softcap=shape.softcap,
            sinks=sinks.to(device) if shape.sinks else None,
            chunk_size=shape.chunk,
        )

    @property
    def cache_projections(self) -> tuple[Projection, ...]:
        """Parallel to the result of `generate_cache_rows`."""
        return (self.k_projection,) if self.is_latent else (self.k_projection, self.v_projection)

    def generate_queries(self, stream: int, positions: torch.Tensor) -> torch.Tensor:
        role = _QUERY + 3 * self.layer.index
        salts = _get_salts((role,), stream, self.layer.attention.heads, self.device)[0]
        return embedding(_hash_positions(positions[:, None], salts), self._vocabulary)

    def generate_cache_rows(self, stream: int, span: range) -> tuple[torch.Tensor, ...]:
        """The keys and the values at `span`. A latent layer caches the keys only."""
        positions = torch.arange(span.start, span.stop, device=self.device)[:, None]
        shape = self.layer.attention
        roles = (_KEY,) if shape.k_eq_v or self.is_latent else (_KEY, _VALUE)
        indices = _hash_positions(positions, _get_salts(roles, stream, shape.kv_heads, self.device))
        keys = embedding(indices[0], self._vocabulary)
        bounds = (count_blocks(bound, LANDMARK_SPACING) for bound in (span.start, span.stop))
        if landmark_indices := range(*bounds):
            landmark_rows = slice(-span.start % LANDMARK_SPACING, None, LANDMARK_SPACING)
            keys[landmark_rows, :, -self._rotary_dim :] = self._get_landmarks(landmark_indices)
        if self.is_latent:
            return (keys,)
        return keys, keys if shape.k_eq_v else embedding(indices[1], self._value_vocabulary)

    def generate_targeted_queries(
        self, positions: torch.Tensor, targets: torch.Tensor, target_streams: torch.Tensor
    ) -> torch.Tensor:
        """Raw queries at `positions`, each parallel to the key at `targets` [rows, heads]."""
        shape = self.layer.attention
        salts = _get_salts((_KEY,), 0, shape.kv_heads, self.device)
        salts = salts.repeat_interleave(shape.heads // shape.kv_heads)
        salts = salts + (target_streams << _STREAM_SHIFT) * _HASH_MULTIPLIERS[0]
        keys = embedding(_hash_positions(targets, salts), self._vocabulary)
        landmarks = pad(self._generate_landmarks(targets), (shape.head_dim - self._rotary_dim, 0))
        keys = keys.where((targets % LANDMARK_SPACING > 0)[..., None], landmarks)
        projected_keys = apply_projection(keys.float(), targets, self.k_projection)
        return apply_rope(projected_keys, -positions, self._frequencies).to(self.dtype)

    def _get_landmarks(self, indices: range) -> torch.Tensor:
        """Consecutive landmarks. Those that follow are generated with them, for later steps."""
        if indices[0] not in self._cached_indices or indices[-1] not in self._cached_indices:
            stop = max(indices.stop, indices.start + _LANDMARK_BATCH_SIZE)
            positions = torch.arange(indices.start, stop, device=self.device) * LANDMARK_SPACING
            self._cached_landmarks = self._generate_landmarks(positions[:, None])
            self._cached_indices = range(indices.start, stop)
        offset = indices.start - self._cached_indices.start
        return self._cached_landmarks[offset : offset + len(indices)]

    def _generate_landmarks(self, positions: torch.Tensor) -> torch.Tensor:
        directions = self._directions[positions // LANDMARK_SPACING % DIRECTION_COUNT]
        return apply_rope(directions, -positions, self._frequencies).to(self.dtype)
