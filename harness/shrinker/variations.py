"""Changes one setting of a minimal case at a time, to show which ones avoid its failure."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from stallscope.harness.errors import TargetError
from stallscope.harness.shrinker.base import FAILURE_RATE_ATTEMPTS
from stallscope.harness.shrinker.trials import UNDECIDED_VERDICTS, TrialRunner
from stallscope.harness.targets.base import TargetCapabilities
from stallscope.reports.schema.shrinking import Factor, Minimal
from stallscope.scenarios.cases import Case
from stallscope.scenarios.schema import MODES, Neighbour

DEFAULT_FLAGS = "default"
"""As a value of `--vary`, stands for the server adapter's own list."""
# With 3 / failure_rate attempts, a flaky failure that remains is missed with probability 5%.
_EXPECTED_FAILURE_COUNT = 3


def generate_variations(case: Case, capabilities: TargetCapabilities) -> Iterator[tuple[str, Case]]:
    """Yields the description of a change, and `case` with that change."""
    for mode in MODES if capabilities.applies_engine_settings else ("single", "incremental"):
        if mode != case.mode:
            yield f"mode {mode}", case.model_copy(update={"mode": mode})
    if not capabilities.applies_engine_settings:
        return
    settings = case.engine
    if case.step_tokens >= 2 * settings.block_size:
        half = case.step_tokens // 2 // settings.block_size * settings.block_size
        yield f"a token budget of {half:,}", update_engine(case, token_budget=half)
    if case.step_tokens < case.tokens and settings.token_budget:
        double = 2 * settings.token_budget
        yield f"a token budget of {double:,}", update_engine(case, token_budget=double)
    if len(layers := case.get_layer_stack()) > 1:
        kind = layers[0].attention.kind
        yield f"only the first layer ({kind})", case.model_copy(update={"layers": 1})
    if settings.neighbours:
        yield "no other request in the batch", update_engine(case, neighbours=())
    else:
        neighbours = (Neighbour(tokens=64),)
        yield "a second request in the batch", update_engine(case, neighbours=neighbours)


def update_engine(case: Case, **changes: Any) -> Case:
    return case.model_copy(update={"engine": case.engine.model_copy(update=changes)})


def vary_server_flags(
    runner: TrialRunner, case: Case, minimal: Minimal, variations: Sequence[str]
) -> None:
    """Reruns `case` on a server started with each of `variations`, and updates `minimal`."""
    defaults = runner.target.list_flag_variations()
    if DEFAULT_FLAGS in variations and not defaults:
        minimal.summary += " This server has no default flags to vary."
    attempt_count = 1
    if minimal.failure_rate:
        attempt_count = math.ceil(_EXPECTED_FAILURE_COUNT / minimal.failure_rate)
    expanded = (
        flags
        for variation in variations
        for flags in (defaults if variation == DEFAULT_FLAGS else [variation])
    )
    for flags in dict.fromkeys(expanded):
        try:
            runner.restart_target(flags)
        except TargetError as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            minimal.summary += f" The server did not start with {flags}: {reason}."
            continue
        change = f"flags {flags}"
        for _ in range(min(attempt_count, FAILURE_RATE_ATTEMPTS)):
            if (verdict := runner.run_flag_trial(case, change).verdict) != "pass":
                break
        if verdict in UNDECIDED_VERDICTS:
            minimal.summary += f" With {flags} it was {verdict}."
            continue
        minimal.factors.append(Factor(change=change, avoids_failure=verdict == "pass"))
        minimal.summary += f" With {flags} it {'passes' if verdict == 'pass' else 'still fails'}."
