"""Diagnoses a workload whose requests were all answered."""

from stallscope.harness.targets.server.workloads.records import (
    OutputComparison,
    OutputDefect,
    RequestUsage,
    WorkloadResult,
)
from stallscope.reports.schema.report import Diagnosis, Location

# Caches keep whole blocks, so a shorter prefix need not be found again.
_MIN_REUSABLE_TOKENS = 2048
_COLD_TOLERANCE_TOKENS = 16


def diagnose_output(result: WorkloadResult) -> Diagnosis:
    if result.defect:
        return _describe_defect(result.defect)
    if result.doubtful and (problem := find_usage_problem(result.doubtful)):
        return Diagnosis(verdict="inconclusive", summary=problem)
    if (comparison := result.comparison) and comparison.distance > comparison.tolerance:
        return _describe_difference(comparison)
    if result.reused_tokens == 0 and result.offered_tokens >= _MIN_REUSABLE_TOKENS:
        return Diagnosis(
            verdict="inconclusive",
            summary="Every request was answered, but none reused its prefix, so the incremental "
            "path was not tested. Is the server's prefix cache off?",
        )
    sentences = [
        "Answered; the server gave no cached-token count."
        if result.reused_tokens is None
        else f"Answered, with {result.reused_tokens:,} tokens taken from the cache."
    ]
    if result.reached_tokens:
        sentences.append(
            f"The longest text prompt was counted as {result.reached_tokens:,} tokens."
        )
    if comparison:
        sentences.append(f"The output agrees with {_describe_repeat(comparison)}.")
    elif result.has_checked_output:
        sentences.append("The output is finite, and was not compared with a repeat.")
    else:
        sentences.append("The output was not checked, as the server returned no logprobs.")
    return Diagnosis(verdict="pass", summary=" ".join(sentences))


def find_usage_problem(usage: RequestUsage) -> str | None:
    """Why the response does not test what the request was meant to test."""
    sent, counted = usage.prompt_tokens, usage.counted_prompt
    if counted is not None and counted < sent - (usage.length_tolerance - 1):
        return f"The server counted {counted:,} of a prompt's {sent:,} tokens, so it truncated it."
    if counted is not None and counted > sent + usage.length_tolerance:
        return f"The server counted {counted:,} tokens in a prompt of {sent:,}."
    if (usage.cached or 0) > usage.shared_tokens + _COLD_TOLERANCE_TOKENS:
        return f"The prompt was not cold: the server found {usage.cached:,} tokens in its cache."
    if usage.generated is not None and usage.generated < usage.max_tokens:
        return f"The server generated {usage.generated:,} of {usage.max_tokens:,} tokens."
    return None


def _describe_defect(defect: OutputDefect) -> Diagnosis:
    problem = {
        "non_finite": "has a logprob or an embedding value that is null or not finite",
        "overrun": f"is longer than its max_tokens of {defect.max_tokens:,}",
        "empty": "has no tokens, though the request set ignore_eos",
    }[defect.kind]
    return Diagnosis(
        verdict="mismatch",
        summary=f"The output for a prompt of {defect.prompt_tokens:,} tokens {problem}.",
        location=Location(summary=f"the output for a prompt of {defect.prompt_tokens:,} tokens"),
    )


def _describe_difference(comparison: OutputComparison) -> Diagnosis:
    condition = (
        "cold"
        if comparison.is_cached
        else "in a batch"
        if comparison.was_batched
        else "on a cached prefix"
    )
    return Diagnosis(
        verdict="mismatch",
        summary=f"The output for a prompt of {comparison.prompt_tokens:,} tokens, computed "
        f"{condition}, differs from {_describe_repeat(comparison)} by {comparison.distance:.3g}; "
        f"the tolerance is {comparison.tolerance:.3g}.",
        location=Location(
            summary=f"output token {comparison.position} of request {comparison.request}"
        ),
        why=[
            "Both requests had the same prompt, and used greedy decoding.",
            "The tolerance is calibrated on this server's cold, cached and batched repeats.",
        ],
    )


def _describe_repeat(comparison: OutputComparison) -> str:
    return (
        "a repeat from the cache" if comparison.is_cached else "a repeat sent alone in one request"
    )
