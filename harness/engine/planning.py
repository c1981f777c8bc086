"""Sizes the KV pools of a case. It does not import torch, so the supervisor can use it."""

from collections.abc import Callable, Mapping

from stallscope.harness.engine import sizing
from stallscope.harness.engine.sizing import PoolSpec
from stallscope.scenarios.cases import Case
from stallscope.scenarios.schema import EngineSettings

VALUE_BYTES = 2
MAX_RUNNING_REQUESTS = 512
# On a trace's simulated clock, a step takes the first, plus the second for each of its tokens.
STEP_MICROSECONDS = 10_000
TOKEN_MICROSECONDS = 50


def get_reserved_lengths(case: Case) -> list[int]:
    """The length that each request may reach. `max_length` replaces that of the longest."""
    lengths = case.request_lengths
    if case.engine.max_length:
        lengths[lengths.index(max(case.own_lengths))] = case.engine.max_length
    return lengths


def get_configured_blocks(settings: EngineSettings, spec: PoolSpec) -> int | None:
    if spec.kind == "state":
        return settings.state_pool_blocks
    return settings.sliding_pool_blocks if spec.span else settings.full_pool_blocks


def plan_pools(
    case: Case, count_pool_blocks: Callable[[int], int] = sizing.count_pool_blocks
) -> dict[PoolSpec, int]:
    """The block count of each pool. By default a pool holds all the requests at once."""
    settings, lengths = case.engine, get_reserved_lengths(case)
    step_tokens, block_size = case.step_tokens, case.block_size
    specs = [PoolSpec.from_attention(layer.attention) for layer in case.get_layer_stack()]
    if case.model.get_recurrent_layers(case.layers, settings.tensor_parallel):
        specs.append(PoolSpec("state"))
    return {
        spec: get_configured_blocks(settings, spec)
        or count_pool_blocks(
            sum(spec.count_peak_blocks(length, step_tokens, block_size) for length in lengths)
        )
        for spec in dict.fromkeys(specs)
    }


def compute_kv_bytes(case: Case, pools: Mapping[PoolSpec, int]) -> int:
    """State blocks are not counted, because the engine allocates no memory for them."""
    shapes = [layer.attention for layer in case.get_layer_stack() if layer.owns_kv]
    values_per_slot = sum(
        pools[PoolSpec.from_attention(each)] * each.cache_width for each in shapes
    )
    return VALUE_BYTES * case.block_size * values_per_slot
