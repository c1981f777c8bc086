"""Checks that a pool admits, and holds, a prompt of the maximum length."""

from stallscope.harness.check.engines import NULL_BLOCK_UNCHECKED, EngineRelease
from stallscope.harness.check.pools import PoolLayout, find_longest_length
from stallscope.harness.check.results import CheckResult, Figures


def check_admission(pool: PoolLayout, block_count: int, max_length: int) -> CheckResult:
    usable = block_count - pool.null_blocks
    longest = find_longest_length(pool.count_uncapped_blocks, usable, max_length)
    tokens = min(longest + 1, max_length)
    required = pool.count_required_blocks(tokens)
    arithmetic = (
        f"{pool.format_uncapped_sum(tokens)} blocks charged, {usable:,} usable of "
        f"{block_count:,}, {required:,} held at once"
    )
    figures: Figures = {
        "pool": pool.name,
        "pool_blocks": block_count,
        "charged_blocks": pool.count_uncapped_blocks(tokens),
        "needed_blocks": required,
    }
    if longest == max_length or required > usable:
        summary = f"With {pool.label}, every cold prompt that fits is admitted."
        return CheckResult("admission-wall", summary, arithmetic, figures)
    return CheckResult(
        "admission-wall",
        f"With {pool.label} of {block_count:,} blocks, an engine that charges local attention "
        f"layers for the whole prompt admits a cold prompt of {longest:,} tokens and leaves one "
        f"of {tokens:,} waiting forever.",
        arithmetic,
        figures | {"last_admitted": longest, "first_hang": tokens},
        fix="Use an engine that charges a sliding layer at most cdiv(window - 1 + chunk, block) "
        f"+ 1 blocks (vLLM #40946), limit the length to {longest:,}, or raise the pool to "
        f"{pool.count_uncapped_blocks(max_length) + pool.null_blocks:,} blocks.",
    )


def check_capacity(
    pool: PoolLayout, block_count: int, max_length: int, engine: EngineRelease
) -> CheckResult:
    usable = block_count - pool.null_blocks
    required, minimum = pool.count_sizing_blocks(max_length), pool.count_minimum_blocks(max_length)
    arithmetic = (
        f"{pool.format_sizing_sum(max_length)} blocks needed; "
        f"{block_count:,} - {pool.null_blocks} reserved = {usable:,} free"
    )
    figures: Figures = {
        "pool": pool.name,
        "pool_blocks": block_count,
        "needed_blocks": required,
        "free_blocks": usable,
    }
    if required <= usable:
        summary = (
            f"With {pool.label}, {max_length:,} tokens need {minimum:,} blocks, and it has "
            f"{block_count:,}."
        )
        return CheckResult("null-block", summary, arithmetic, figures)
    longest = find_longest_length(pool.count_sizing_blocks, usable, max_length)
    is_one_short = required == block_count
    consequence = (
        "vLLM refuses to start"
        if engine.name == "vllm" and not engine.is_affected(NULL_BLOCK_UNCHECKED)
        else "The request is refused, or waits forever"
    )
    return CheckResult(
        "null-block" if is_one_short else "pool-size",
        f"With {pool.label}, {max_length:,} tokens need {required:,} blocks and {usable:,} are "
        f"free{', since block 0 is reserved' if is_one_short else ''}. {consequence}.",
        arithmetic,
        figures | {"longest_that_fits": longest},
        fix=f"Raise the pool to {minimum:,} blocks"
        + (f", or limit the length to {longest:,}." if longest else "."),
    )
