"""The shape of one layer: its attention heads, or its recurrent state."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from stallscope.scenarios.strict import Length, StrictModel

AttentionKind = Literal["sliding", "full", "chunked", "latent"]
LayerKind = Literal["sliding", "full", "chunked", "latent", "recurrent"]
MAX_HEADS = 512


def define_optional_field(**constraints: Any) -> Any:
    """A field that is not serialised while it is None, so it leaves plan digests unchanged."""
    return Field(default=None, exclude_if=lambda value: value is None, **constraints)


class Attention(StrictModel):
    """An attention layer with separate K and V caches: full, sliding or chunked."""

    heads: int = Field(ge=1, le=MAX_HEADS)
    kv_heads: int = Field(ge=1)
    head_dim: int = Field(ge=32, le=512, multiple_of=16)
    window: Length | None = None
    rope_theta: float = Field(default=10_000.0, gt=1)
    rope_fraction: float = Field(default=1.0, ge=0.125, le=1)
    k_eq_v: bool = False
    softcap: float | None = Field(default=None, gt=0)
    sinks: bool = False
    v_head_dim: int | None = define_optional_field(ge=32, le=512, multiple_of=16)
    """None means `head_dim`. `value_dim` is the resolved size."""
    chunk: Length | None = define_optional_field()
    """Chunked local attention: query q attends to the keys `q // chunk * chunk <= k <= q`."""

    @model_validator(mode="after")
    def _validate_heads(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if self.k_eq_v and self.value_dim != self.head_dim:
            raise ValueError(
                f"k_eq_v requires v_head_dim ({self.value_dim}) = head_dim ({self.head_dim})"
            )
        return self

    @property
    def kind(self) -> AttentionKind:
        return "sliding" if self.window else "chunked" if self.chunk else "full"

    @property
    def value_dim(self) -> int:
        """The size of one V head, and of one output head."""
        return self.v_head_dim or self.head_dim

    @property
    def q_width(self) -> int:
        """The element count of one token's queries, which is also the row stride of Q."""
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        """The element count of one token's keys."""
        return self.kv_heads * self.head_dim

    @property
    def cache_width(self) -> int:
        """The element count that one token occupies in the KV cache, K and V together."""
        return self.kv_heads * (self.head_dim + self.value_dim)

    def shard_heads(self, rank_count: int) -> Self:
        """One tensor-parallel rank's heads. KV heads are replicated if fewer than `rank_count`."""
        smaller, larger = sorted((self.kv_heads, rank_count))
        if self.heads % rank_count or larger % smaller:
            raise ValueError(
                f"tensor_parallel: {rank_count} ranks cannot share "
                f"{self.heads} heads and {self.kv_heads} KV heads evenly"
            )
        kv_heads = max(self.kv_heads // rank_count, 1)
        return self.model_copy(update={"heads": self.heads // rank_count, "kv_heads": kv_heads})


class LatentAttention(Attention):
    """Multi-head latent attention in its absorbed form: V is `K[..., :v_head_dim]`, in one cache.

    The remaining `head_dim - v_head_dim` channels of K carry the position encoding.
    """

    kv_heads: int = Field(default=1, ge=1, le=1)
    head_dim: int = Field(ge=32, le=576, multiple_of=16)
    v_head_dim: int = Field(ge=32, le=512, multiple_of=16)
    indexer_dim: int | None = define_optional_field(ge=1)
    """The size of the key that a sparse indexer caches for each token."""

    @model_validator(mode="after")
    def _validate_slice(self) -> Self:
        if self.v_head_dim > self.head_dim:
            raise ValueError(
                f"v_head_dim ({self.v_head_dim}) must not exceed head_dim ({self.head_dim})"
            )
        return self

    @property
    def kind(self) -> AttentionKind:
        return "latent"

    @property
    def cache_width(self) -> int:
        return self.head_dim


class RecurrentState(StrictModel):
    """The fixed-size state of a Mamba, gated delta, linear attention or convolution layer."""

    heads: int = Field(ge=1, le=2**20)
    head_dim: int = Field(ge=1, le=4096)
    state_size: int = Field(ge=0, le=4096)
    """Each head holds a `head_dim` by `state_size` matrix."""
    groups: int = Field(default=0, ge=0, le=2**20)
    """The key heads (Mamba's B and C groups) that also pass through the convolution."""
    conv_kernel: int = Field(default=4, ge=1, le=1024)
    float32_state: bool = False

    @property
    def state_bytes(self) -> int:
        """The size of one request's state. Convolution inputs are stored in 16 bits."""
        width = self.heads * self.head_dim
        conv_elements = (width + 2 * self.groups * self.state_size) * (self.conv_kernel - 1)
        return 2 * conv_elements + (4 if self.float32_state else 2) * width * self.state_size

    def shard_heads(self, rank_count: int) -> Self:
        """One tensor-parallel rank's state. Groups are replicated if fewer than `rank_count`."""
        if self.heads % rank_count:
            raise ValueError(
                f"tensor_parallel: {rank_count} ranks cannot share "
                f"{self.heads} recurrent heads evenly"
            )
        groups = -(-self.groups // rank_count)
        return self.model_copy(update={"heads": self.heads // rank_count, "groups": groups})
