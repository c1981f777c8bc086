"""Runs every check on one model and deployment."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from stallscope.harness.check import kernel_checks, length_checks, pool_checks
from stallscope.harness.check.deployment import Deployment
from stallscope.harness.check.engines import KNOWN_BUGS
from stallscope.harness.check.layouts import plan_layouts
from stallscope.harness.check.pools import PoolLayout
from stallscope.harness.check.results import CheckReport, CheckResult, LayerShape, UnevaluatedCheck
from stallscope.harness.check.server_settings import ServerSettings
from stallscope.kernels.tiles import SHARED_MEMORY
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.models.geometry import Geometry
from stallscope.scenarios.models.source import load_model
from stallscope.scenarios.strict import validate_input

Outcome = CheckResult | UnevaluatedCheck


def check_model(
    model: str | Path | Geometry | None = None,
    *,
    engine: str | None = None,
    gpu: str | None = None,
    block_size: int | str | None = None,
    pool_blocks: int | str | None = None,
    chunk_size: int | str | None = None,
    max_length: int | str | None = None,
    tensor_parallel: int | None = None,
    kv_memory_gib: float | str | None = None,
    kv_dtype: str | None = None,
    async_scheduling: bool | None = None,
    server: ServerSettings | None = None,
) -> CheckReport:
    """An argument that is None is taken from `server`, else from the defaults in docs/check.md.

    Raises `InputError` for a model or a setting that cannot be checked.
    """
    arguments = {
        "engine": engine,
        "gpu": gpu,
        "block_size": block_size,
        "pool_blocks": pool_blocks,
        "chunk_size": chunk_size,
        "max_length": max_length,
        "tensor_parallel": tensor_parallel,
        "kv_memory_gib": kv_memory_gib,
        "kv_dtype": kv_dtype,
        "async_scheduling": async_scheduling,
    }
    options = server.get_deployment_options() if server else {}
    options |= {name: value for name, value in arguments.items() if value is not None}
    if block_size is not None:
        options["is_block_size_assumed"] = False
    deployment = validate_input(Deployment, options, "")
    return _build_report(_resolve_model(model, server), deployment)


def _resolve_model(model: str | Path | Geometry | None, server: ServerSettings | None) -> Geometry:
    if model is not None:
        return model if isinstance(model, Geometry) else load_model(model)
    if server is None:
        raise InputError("give --model, or a server's --url or --pid")
    try:
        return server.load_geometry()
    except InputError as error:
        raise InputError(f"{error}; give --model") from None


def _build_report(model: Geometry, deployment: Deployment) -> CheckReport:
    max_length, source = deployment.resolve_max_length(model)
    pools = plan_layouts(model, deployment)
    outcomes: list[Outcome] = []
    if model.causal or deployment.engine.name == "generic":
        outcomes += _check_pools(pools, max_length, deployment)
    outcomes += _check_kernels(model, pools, max_length, deployment)
    outcomes.append(length_checks.check_kv_memory(pools, max_length, deployment))
    limit = model.position_limit
    if not deployment.max_length and limit and max_length < limit:
        outcomes.append(length_checks.report_overstated_length(pools, max_length, source, limit))

    results = [outcome for outcome in outcomes if isinstance(outcome, CheckResult)]
    findings: list[CheckResult] = []
    known_bugs: list[CheckResult] = []
    for result in results:
        if result.fix:
            releases = KNOWN_BUGS.get(result.check)
            is_affected = deployment.engine.is_affected(releases, model.causal)
            destination = findings if is_affected or result.check not in KNOWN_BUGS else known_bugs
            destination.append(replace(result, affected_versions=releases and str(releases)))
    block_size = min(groups.block_size for pool in pools for groups in pool.groups)
    return CheckReport(
        model=model.name,
        engine=str(deployment.engine),
        notes=(*model.notes, *_describe_assumptions(block_size, deployment)),
        max_length=max_length,
        max_length_source=source,
        block_size=block_size,
        chunk_size=min(deployment.step_tokens, max_length) if model.causal else max_length,
        tensor_parallel=deployment.tensor_parallel,
        kv_dtype=deployment.kv_dtype,
        minimum_pool_blocks={pool.name: pool.count_minimum_blocks(max_length) for pool in pools},
        layers=_list_layer_shapes(model),
        findings=tuple(findings),
        known_bugs=tuple(known_bugs),
        passed=tuple(result for result in results if not result.fix),
        not_evaluated=tuple(each for each in outcomes if isinstance(each, UnevaluatedCheck)),
    )


def _describe_assumptions(block_size: int, deployment: Deployment) -> Iterator[str]:
    default = deployment.engine.default_block_size
    if "block_size" not in deployment.model_fields_set and default != deployment.block_size:
        yield (
            f"--block-size is {deployment.block_size} by default here, and {default} in "
            f"{deployment.engine}; give the server's to compare block counts"
        )
    if deployment.is_running and not deployment.engine.release:
        yield "the server does not reveal its version; give --engine NAME==VERSION"
    if deployment.is_chunk_size_unknown:
        yield "the server does not reveal its chunk size, so pool and memory needs are lower bounds"
    if block_size != deployment.block_size:
        yield f"the block size is raised to {block_size}, so that a page holds a recurrent state"


def _list_layer_shapes(model: Geometry) -> tuple[LayerShape, ...]:
    shapes = [LayerShape("recurrent")] * model.layer_count
    for layer in model.get_attention_layers():
        fields = {"heads", "kv_heads", "head_dim", "window", "v_head_dim", "chunk"}
        values = layer.attention.model_dump(include=fields)
        shapes[layer.index] = LayerShape(layer.attention.kind, **values)
    return tuple(shapes)


def _resolve_block_count(pool: PoolLayout, max_length: int, deployment: Deployment) -> int | None:
    """The blocks of `pool`, or None if the settings do not determine them."""
    if deployment.engine.name == "generic":
        return deployment.pool_blocks or pool.count_minimum_blocks(max_length)
    if pool.name == "shared":
        memory_bytes = deployment.memory_bytes
        return deployment.pool_blocks or (memory_bytes and memory_bytes // pool.block_bytes)
    # SGLang's block count is that of the pool that grows with the length.
    return None if pool.recycles_blocks or pool.name == "recurrent" else deployment.pool_blocks


def _check_pools(
    pools: Sequence[PoolLayout], max_length: int, deployment: Deployment
) -> Iterator[Outcome]:
    if deployment.is_block_size_assumed and deployment.pool_blocks:
        reason = "The server process does not reveal its block size; give --url or --block-size."
        if any(pool.recycles_blocks for pool in pools):
            yield UnevaluatedCheck("admission-wall", reason)
        yield UnevaluatedCheck("pool-size", reason)
        return
    is_exact = bool(
        deployment.pool_blocks or deployment.kv_memory_gib or deployment.engine.name == "generic"
    )
    for pool in pools:
        block_count = _resolve_block_count(pool, max_length, deployment)
        remedy = _describe_missing_size(pool, block_count)
        if pool.recycles_blocks and deployment.reserves_whole_prompt:
            result = block_count and pool_checks.check_admission(pool, block_count, max_length)
            # A pool sized from the whole GPU is an upper bound: it proves a failure, not a pass.
            if result and is_exact:
                yield result
            elif result and result.fix:
                caveat = " The weights make the pool smaller, and that boundary lower."
                yield replace(result, summary=result.summary + caveat)
            else:
                yield UnevaluatedCheck("admission-wall", remedy)

        minimum = pool.count_minimum_blocks(max_length)
        if block_count is not None and block_count < minimum and not deployment.pool_blocks:
            continue  # kv-memory reports it.
        is_lower_bound = deployment.is_chunk_size_unknown and pool.recycles_blocks
        if block_count and block_count >= minimum and is_lower_bound:
            reason = "The server does not reveal its chunk size; give --chunk-size."
            yield UnevaluatedCheck("pool-size", reason)
        elif block_count and is_exact:
            yield pool_checks.check_capacity(pool, block_count, max_length, deployment.engine)
        else:
            demand = f"With {pool.label}, {max_length:,} tokens need {minimum:,} blocks."
            yield UnevaluatedCheck("pool-size", f"{demand} {remedy}")


def _describe_missing_size(pool: PoolLayout, upper_bound: int | None) -> str:
    if pool.name != "shared":
        return f"The size of the {pool.name} pool is unknown."
    size = f"at most {upper_bound:,} blocks, before weights" if upper_bound else "unknown"
    return f"The pool's size is {size}; give --pool-blocks or --kv-memory-gib."


def _check_kernels(
    model: Geometry, pools: Sequence[PoolLayout], max_length: int, deployment: Deployment
) -> Iterator[CheckResult]:
    block_size = min(groups.block_size for pool in pools for groups in pool.groups)
    yield kernel_checks.check_table_width(max_length, block_size)
    shapes = {
        layer.attention for layer in model.get_attention_layers("all", deployment.tensor_parallel)
    }
    capabilities = [deployment.gpu.capability] if deployment.gpu else list(SHARED_MEMORY)
    # Latent layers have kernels of their own, which this tile formula does not describe.
    head_dims = {shape.head_dim for shape in shapes if shape.kind != "latent"}
    for head_dim in sorted(head_dims, reverse=True):
        yield kernel_checks.check_tile_size(head_dim, capabilities)

    # An unknown engine without a chunk size may run the whole prompt in one pass.
    is_chunked = model.causal and (deployment.chunk_size or deployment.engine.name != "generic")
    row_count = min(deployment.step_tokens, max_length) if is_chunked else max_length
    q_width = max(shape.q_width for shape in shapes)
    yield kernel_checks.check_int32_offsets("Q", row_count, q_width, "one pass")
    for pool in pools:
        block_count = _resolve_block_count(pool, max_length, deployment)
        for groups in pool.groups if block_count else ():
            if widths := [shape.kv_width for shape in shapes if shape.kind == groups.kind]:
                tensor = f"a {groups.kind} layer's cache"
                slot_count = (block_count or 0) * groups.block_size
                yield kernel_checks.check_int32_offsets(tensor, slot_count, max(widths), "the pool")
