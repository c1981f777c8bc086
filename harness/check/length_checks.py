"""Checks that the maximum length is the model's intended one, and that its KV cache fits."""

from collections.abc import Sequence
from functools import partial

from stallscope.harness.check.deployment import Deployment
from stallscope.harness.check.pools import PoolLayout, find_longest_length
from stallscope.harness.check.results import CheckResult, Figures, UnevaluatedCheck
from stallscope.scenarios.units import GIB


def _compute_kv_bytes(pools: Sequence[PoolLayout], tokens: int) -> int:
    return sum(pool.count_minimum_blocks(tokens) * pool.block_bytes for pool in pools)


def _format_bytes(count: float) -> str:
    return f"{count / GIB:,.2f} GiB" if count >= GIB else f"{count / 2**20:,.1f} MiB"


def report_overstated_length(
    pools: Sequence[PoolLayout], max_length: int, source: str, position_limit: int
) -> CheckResult:
    intended, stated = (_compute_kv_bytes(pools, tokens) for tokens in (max_length, position_limit))
    return CheckResult(
        "max-length",
        f"The model is intended for {max_length:,} tokens ({source}), but its config states "
        f"{position_limit:,}. Buffers sized from the config may run out of memory.",
        f"KV alone takes {_format_bytes(stated)} at {position_limit:,} and "
        f"{_format_bytes(intended)} at {max_length:,}",
        {"max_length": max_length, "position_limit": position_limit},
        fix=f"Give the engine an explicit maximum length of {max_length:,}.",
    )


def check_kv_memory(
    pools: Sequence[PoolLayout], max_length: int, deployment: Deployment
) -> CheckResult | UnevaluatedCheck:
    required, available = _compute_kv_bytes(pools, max_length), deployment.memory_bytes
    demand = (
        f"The KV of one {max_length:,}-token request takes {_format_bytes(required)} on each rank"
    )
    if available is None:
        return UnevaluatedCheck("kv-memory", f"{demand}. Give --gpu or --kv-memory-gib to compare.")
    terms = " + ".join(
        f"{pool.count_minimum_blocks(max_length):,} blocks * {pool.block_bytes:,} bytes"
        for pool in pools
    )
    arithmetic = f"{terms} = {required:,} bytes"
    qualifier = "" if deployment.kv_memory_gib else " before weights"
    supply = f"{available / GIB:g} GiB are available{qualifier}"
    figures: Figures = {"needed_bytes": required, "available_bytes": available}
    if required <= available:
        return CheckResult("kv-memory", f"{demand}, and {supply}.", arithmetic, figures)
    longest = find_longest_length(partial(_compute_kv_bytes, pools), available, max_length)
    remedies = ["Spread the model over more ranks"]
    remedies += ["use an fp8 KV cache"] * (deployment.kv_dtype != "fp8")
    remedies += [f"limit the length to {longest:,}"] * (longest > 0)
    return CheckResult(
        "kv-memory",
        f"{demand}, but only {supply}.",
        arithmetic,
        figures | {"longest_that_fits": longest},
        fix=", or ".join(remedies) + ".",
    )
