"""Explains an admission stall of a running server, and predicts its boundary."""

from dataclasses import dataclass

from stallscope.harness.check.deployment import Deployment
from stallscope.harness.check.engines import KNOWN_BUGS
from stallscope.harness.check.layouts import plan_layouts
from stallscope.harness.check.pools import PoolLayout, find_longest_length
from stallscope.harness.check.server_settings import ServerSettings
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.strict import validate_input


@dataclass(frozen=True)
class AdmissionPrediction:
    lines: tuple[str, ...]
    """Plain sentences for a report: the arithmetic, or why there is none."""
    first_failing_tokens: int | None = None
    """The shortest cold prompt that an idle server never admits, if it charges every block."""
    blocks_required: int | None = None
    """For `prompt_tokens`, else for `first_failing_tokens`."""
    blocks_usable: int | None = None


def predict_admission(
    server: ServerSettings, prompt_tokens: int | None = None
) -> AdmissionPrediction:
    """The arithmetic of an admission that charges a cold prompt for every block it ever uses.

    The caller has observed the stall, so the prediction does not depend on whether the server's
    version is known to have the bug. Missing or invalid settings give a prediction that says so.
    """
    try:
        deployment = validate_input(Deployment, server.get_deployment_options(), "")
        if deployment.pool_blocks is None:
            raise InputError("the server does not reveal the block count of its KV pool")
        model = server.load_geometry()
        max_length, _ = deployment.resolve_max_length(model)
        # Where pools are separate, the block count is that of the pool that grows with the length.
        pool = min(
            plan_layouts(model, deployment),
            key=lambda pool: pool.name == "recurrent" or pool.recycles_blocks,
        )
    except InputError as error:
        return AdmissionPrediction((f"The admission arithmetic is not evaluated: {error}.",))

    usable = deployment.pool_blocks - pool.null_blocks
    lines = [f"The KV pool has {deployment.pool_blocks:,} blocks, of which {usable:,} are usable."]
    if deployment.is_block_size_assumed:
        lines.append(
            f"The block size is assumed to be {deployment.block_size}, the default of "
            f"{deployment.engine} on a GPU."
        )
    longest = find_longest_length(pool.count_uncapped_blocks, usable, max_length)
    first_failing = longest + 1 if longest < max_length else None
    tokens = prompt_tokens or first_failing
    if tokens:
        lines += _describe_charge(pool, tokens, usable, deployment)
    lines.append(
        f"Predicted boundary: a cold prompt of {longest:,} tokens is admitted, and one of "
        f"{first_failing:,} is not."
        if first_failing
        else f"An idle pool admits every prompt up to the maximum length of {max_length:,}."
    )
    required = pool.count_uncapped_blocks(tokens) if tokens else None
    return AdmissionPrediction(tuple(lines), first_failing, required, usable)


def _describe_charge(
    pool: PoolLayout, tokens: int, usable: int, deployment: Deployment
) -> list[str]:
    uncapped, required = pool.count_uncapped_blocks(tokens), pool.count_required_blocks(tokens)
    lines = [
        f"If every layer is charged for the whole prompt, {tokens:,} tokens require "
        f"{pool.format_uncapped_sum(tokens)} blocks."
    ]
    if uncapped <= usable:
        lines.append("That fits an idle pool, so the pool's size alone does not explain the stall.")
    elif required <= usable:
        demand = (
            f"{required:,}, plus the blocks of the steps in flight"
            if deployment.is_chunk_size_unknown
            else f"{required:,} at {deployment.step_tokens:,} tokens a step, which fits"
        )
        lines.append(
            f"With the blocks behind the attention window recycled, they require {demand}. "
            f"Charging for the whole prompt is a known bug of {KNOWN_BUGS['admission-wall']} "
            "(vLLM #40946)."
        )
    return lines
