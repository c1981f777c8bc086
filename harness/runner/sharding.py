"""Predicts the cost of cases and assigns them to shards, identically on every machine."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from stallscope.reports.store.plan import PlannedCase
from stallscope.scenarios.cases import Case
from stallscope.scenarios.models.geometry import Geometry, LayerChoice
from stallscope.scenarios.models.shapes import Attention

CaseGroup = list[PlannedCase]
"""The modes of one length. The oracle compares them when one worker runs them in a row."""


@dataclass(frozen=True)
class _CostModel:
    flops: float
    values: float
    """Of Q, K and V, generated and written in a second."""
    layer_step_seconds: float
    layer_setup_seconds: float
    graph_step_fraction: float
    """The cost of a decode step in a graph replay, as a fraction of a separate step."""


# Approximate, for an H100 and for two cores. Only the ratios between cases matter.
_GPU_COSTS = _CostModel(
    500e12, 20e9, layer_step_seconds=1.2e-3, layer_setup_seconds=0.02, graph_step_fraction=0.04
)
_CPU_COSTS = _CostModel(
    60e9, 30e6, layer_step_seconds=1e-3, layer_setup_seconds=0.02, graph_step_fraction=0.6
)


def group_by_length(cases: Iterable[PlannedCase]) -> list[CaseGroup]:
    by_length = itertools.groupby(
        cases, lambda planned: (planned.case.scenario, planned.case.tokens)
    )
    return [list(group) for _, group in by_length]


def predict_seconds(group: CaseGroup, on_cpu: bool) -> float:
    cost_model = _CPU_COSTS if on_cpu else _GPU_COSTS
    cases = [planned.case for planned in group if not planned.case.skip_reason]
    seconds, first = 0.0, group[0].case
    shapes = _count_layers_by_shape(first.model, first.layers, first.engine.tensor_parallel)
    for case, (shape, layers) in itertools.product(cases, shapes.items()):
        queries = case.tokens - case.first_query
        keys = (case.first_query + case.tokens) / 2 if case.model.causal else case.tokens
        flops = 4 * shape.q_width * queries * min(keys, shape.window or keys)
        values = (
            queries * shape.q_width
            + 2 * sum(case.request_lengths) * shape.kv_width / case.concurrency
        )
        steps = case.tokens / case.step_tokens + _count_neighbour_steps(case)
        if case.mode == "decode":
            steps += queries * cost_model.graph_step_fraction
        work = (
            flops / cost_model.flops
            + values / cost_model.values
            + steps * cost_model.layer_step_seconds
        )
        work *= case.concurrency
        seconds += case.repeats * layers * (work + cost_model.layer_setup_seconds)
    return seconds


@lru_cache
def _count_layers_by_shape(
    model: Geometry, choice: LayerChoice, rank_count: int
) -> Counter[Attention]:
    return Counter(layer.attention for layer in model.get_attention_layers(choice, rank_count))


def _count_neighbour_steps(case: Case) -> int:
    return max((neighbour.decode_tokens for neighbour in case.engine.neighbours), default=0)


def select_shard(
    cases: list[PlannedCase], number: int, shard_count: int, on_cpu: bool
) -> list[PlannedCase]:
    """Assigns each group, by descending cost, to the least loaded shard. Preserves the order."""
    groups = group_by_length(cases)
    costs = [predict_seconds(group, on_cpu) for group in groups]
    loads = [(0.0, shard) for shard in range(1, min(shard_count, len(groups)) + 1)]
    selected_indices = []
    for index in sorted(range(len(groups)), key=costs.__getitem__, reverse=True):
        load, shard = loads[0]
        heapq.heapreplace(loads, (load + costs[index], shard))
        if shard == number:
            selected_indices.append(index)
    return [planned for index in sorted(selected_indices) for planned in groups[index]]
