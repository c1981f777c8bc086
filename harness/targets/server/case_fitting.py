"""Fits a scenario's cases to a server's model, context limit and API."""

from stallscope.harness.targets.server.adapters.base import ServerAdapter
from stallscope.harness.targets.server.workloads.endpoint import Endpoint
from stallscope.harness.targets.server.workloads.workload import Workload
from stallscope.reports.redaction.text import redact
from stallscope.scenarios.cases import Case
from stallscope.scenarios.models.geometry import sanitize_name

_EMBEDDING_MODES = ("single", "chunked", "trace")


def adapt_cases(cases: list[Case], endpoint: Endpoint) -> list[Case]:
    """Names the cases after the served model, and adds the longest length that fits."""
    name = sanitize_name(redact(endpoint.adapter.model.rstrip("/").rpartition("/")[2]), "model")
    model = cases[0].model.model_copy(update={"name": name, "causal": True})
    max_tokens = _get_max_prompt_tokens(endpoint)
    cases_by_key = {(case.tokens, case.mode): case for case in cases}
    for case in cases:
        if max_tokens and case.tokens > max_tokens and case.mode != "trace":
            longest = case.model_copy(update={"tokens": max_tokens})
            cases_by_key.setdefault((max_tokens, case.mode), longest)
    ordered = sorted(cases_by_key.values(), key=lambda case: case.tokens)
    return [case.model_copy(update={"model": model}) for case in ordered]


def find_skip_reason(case: Case, endpoint: Endpoint) -> str | None:
    is_embedding, limit = endpoint.api == "embeddings", endpoint.adapter.limit
    if is_embedding and case.mode not in _EMBEDDING_MODES:
        return f"The embeddings API has no {case.mode} mode."
    if not (limit and (max_tokens := _get_max_prompt_tokens(endpoint))):
        return None
    is_too_long = case.tokens > max_tokens or any(
        request.tokens + request.completion_tokens * (not is_embedding) > limit
        for request in case.build_trace()
    )
    if is_too_long:
        return f"The server's limit of {limit:,} tokens leaves room for a prompt of {max_tokens:,}."
    return None


def can_exceed_context(workload: Workload, adapter: ServerAdapter) -> bool:
    max_tokens = adapter.get_sizes(adapter.settings).max_running_tokens
    total_tokens = sum(each.prompt_tokens + each.output_tokens for each in workload.requests)
    return bool(max_tokens and total_tokens > max_tokens and not workload.is_sequential)


def _get_max_prompt_tokens(endpoint: Endpoint) -> int | None:
    """A completion requires room for one output token."""
    limit = endpoint.adapter.limit
    return limit and limit - (endpoint.api != "embeddings")
