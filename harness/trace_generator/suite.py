"""A fixed list of generated traces, for a suite whose cases must be the same in every run."""

from random import Random

from stallscope.harness.targets.base import Target
from stallscope.harness.trace_generator.strategies import CONCURRENT_STRATEGIES, fit_entries
from stallscope.harness.trace_generator.values import ValueSource, list_scales
from stallscope.scenarios.cases import Case, make_trace_case
from stallscope.scenarios.schema import Settings

MAX_REQUEST_TOKENS = 65_538
_NOMINAL_TOKENS_PER_SECOND = 20_000


def generate_trace_cases(target: Target, settings: Settings, seed: int, count: int) -> list[Case]:
    """Depends only on `seed` and the target's limits. Each strategy runs small, and then large."""
    limits = target.read_limits(settings)
    scales = list_scales(limits, MAX_REQUEST_TOKENS)
    cases = []
    for index in range(count):
        round_index, strategy_index = divmod(index, len(CONCURRENT_STRATEGIES))
        values = ValueSource(
            Random(f"{seed}/{index}"),
            limits,
            lambda tokens: tokens / _NOMINAL_TOKENS_PER_SECOND,
            scales[round_index % len(scales)],
        )
        entries = fit_entries(CONCURRENT_STRATEGIES[strategy_index](values), values)
        cases.append(make_trace_case(settings, f"generated-{seed}-{index + 1:02}", entries))
    return cases
