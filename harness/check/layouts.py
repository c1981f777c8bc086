"""Assigns a model's layers to KV pools: one pool for each kind of layer, or vLLM's shared pool."""

from collections import Counter
from dataclasses import replace

from stallscope.harness.check.deployment import Deployment
from stallscope.harness.check.pools import LayerGroups, PoolLayout
from stallscope.harness.engine.sizing import count_blocks
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.models.geometry import Geometry
from stallscope.scenarios.models.shapes import Attention, LatentAttention

_SCALE_BYTES = 4
_LATENT_SCALE_GROUP = 128
_LATENT_HYBRID_ALIGNMENT = 128


def plan_layouts(model: Geometry, deployment: Deployment) -> list[PoolLayout]:
    """The pools of one tensor-parallel rank."""
    try:
        layers = model.get_attention_layers("all", deployment.tensor_parallel)
        recurrent = model.get_recurrent_layers("all", deployment.tensor_parallel)
    except ValueError as error:
        raise InputError(str(error)) from None
    shapes = Counter(layer.attention for layer in layers if layer.owns_kv)
    if deployment.engine.name == "vllm" and model.causal:
        return [_plan_shared_pool(model, shapes, len(recurrent), deployment)]
    null_blocks = int(deployment.engine.name != "sglang")
    pools = _plan_separate_pools(shapes, deployment, model.causal)
    if recurrent:
        groups = LayerGroups("recurrent", 1, deployment.block_size, state_blocks=1)
        state_bytes = len(recurrent) * recurrent[0].state.state_bytes
        pools.append(PoolLayout("recurrent", (groups,), deployment.step_tokens, state_bytes))
    return [replace(pool, null_blocks=null_blocks) for pool in pools]


def _compute_token_bytes(shape: Attention, element_bytes: int) -> int:
    """The cache size of one token in one layer."""
    if not isinstance(shape, LatentAttention) or not shape.indexer_dim:
        return shape.cache_width * element_bytes
    # Sparse latent models cache the indexer's key in fp8. Their fp8 KV keeps RoPE in 16 bits.
    scale_bytes = _SCALE_BYTES * (shape.value_dim // _LATENT_SCALE_GROUP) * (element_bytes == 1)
    rope_bytes = 2 * (shape.head_dim - shape.value_dim)
    indexer_bytes = shape.indexer_dim + _SCALE_BYTES
    return shape.value_dim * element_bytes + scale_bytes + rope_bytes + indexer_bytes


def _describe_groups(shape: Attention, block_size: int, recycles_blocks: bool) -> LayerGroups:
    if not recycles_blocks and shape.kind in ("sliding", "chunked"):
        return LayerGroups("full", 1, block_size)
    return LayerGroups(shape.kind, 1, block_size, shape.window or shape.chunk)


def _plan_separate_pools(
    shapes: Counter[Attention], deployment: Deployment, is_causal: bool
) -> list[PoolLayout]:
    block_bytes: Counter[LayerGroups] = Counter()
    for shape, layer_count in shapes.items():
        # A bidirectional prompt runs in one pass, which releases no block.
        recycles_blocks = deployment.recycles_blocks and is_causal
        groups = _describe_groups(shape, deployment.block_size, recycles_blocks)
        token_bytes = _compute_token_bytes(shape, deployment.element_bytes)
        block_bytes[groups] += layer_count * deployment.block_size * token_bytes
    return [
        PoolLayout(groups.kind, (groups,), deployment.in_flight_tokens, size)
        for groups, size in block_bytes.items()
    ]


def _plan_shared_pool(
    model: Geometry, shapes: Counter[Attention], recurrent_count: int, deployment: Deployment
) -> PoolLayout:
    """All pages have the same size, so layers with a narrower cache get more tokens in a block."""
    block_size, element_bytes = deployment.block_size, deployment.element_bytes
    if recurrent_count:
        alignment = max(block_size, _LATENT_HYBRID_ALIGNMENT) if model.latent else block_size
        block_size = model.align_block_size(alignment, deployment.tensor_parallel, element_bytes)
    elif len(pools := _plan_separate_pools(shapes, deployment, is_causal=True)) == 1:
        return replace(pools[0], name="shared")

    token_bytes = {shape: _compute_token_bytes(shape, element_bytes) for shape in shapes}
    widest = max(token_bytes.values())
    layer_counts: Counter[LayerGroups] = Counter()
    for shape, layer_count in shapes.items():
        ratio, remainder = divmod(widest, token_bytes[shape])
        # A page that does not divide the largest is padded to it.
        scaled_size = block_size * (1 if remainder else ratio)
        layer_counts[_describe_groups(shape, scaled_size, deployment.recycles_blocks)] += (
            layer_count
        )
    if recurrent_count:
        state_blocks = deployment.engine.recurrent_state_blocks
        layer_counts[LayerGroups("recurrent", 1, block_size, None, state_blocks)] = recurrent_count

    fewest, most = min(layer_counts.values()), max(layer_counts.values())
    # Nearly equal layer counts are padded to one group each.
    group_size = most if most < 1.5 * fewest else fewest
    groups = tuple(
        replace(key, count=count_blocks(layer_count, group_size))
        for key, layer_count in layer_counts.items()
    )
    block_bytes = group_size * block_size * widest
    return PoolLayout("shared", groups, deployment.in_flight_tokens, block_bytes)
