"""Diagnoses each way in which a server's session ends without a hang."""

import re

from stallscope.harness.process.exit_status import describe_exit
from stallscope.harness.targets.server.samples import ServerSample
from stallscope.harness.targets.server.workloads.output_diagnosis import diagnose_output
from stallscope.harness.targets.server.workloads.portable.request_format import KEY_VARIABLE
from stallscope.harness.targets.server.workloads.records import RequestProgress, WorkloadResult
from stallscope.reports.schema.errors import ErrorDetail
from stallscope.reports.schema.report import Diagnosis, Location

_STATUS_DESCRIPTIONS = {
    401: f"the server requires an API key, or another one; set {KEY_VARIABLE}",
    403: f"the server forbids the request; check {KEY_VARIABLE}",
    404: "the server has no such endpoint or model; give the URL that /v1 is under",
    429: "the server is limiting our rate or its queue is full; try again later",
    502: "a gateway got no response from the server behind it",
    503: "the server is unavailable: still loading, overloaded or shutting down",
    504: "a gateway timed out, which it also does for slow work",
}
_REFUSAL_STATUSES = (400, 413, 422)
_PAYLOAD_TOO_LARGE = 413
_RESOURCE_ERROR = re.compile(r"(?i)out of memory|\boom\b|failed to alloc|cuda|memory alloc")
_LENGTH_ERROR = re.compile(
    r"(?i)too (long|large|many tokens)|(context|max\w*|input|prompt|sequence)[ _-]"
    r"(\w+[ _-])?(len|size|window|tokens)|token limit|longer than"
)


def describe_status(status: int, message: str) -> str:
    redirect = "the server redirects, and we contact only the address given" * (300 <= status < 400)
    parts = [f"HTTP {status}", _STATUS_DESCRIPTIONS.get(status, redirect)]
    return ": ".join(filter(None, parts)) + (f" (its message: {message})" if message else "")


def locate_request(progress: RequestProgress | None) -> Location | None:
    """None unless `progress` describes a request of a case."""
    if not (progress and progress.prompt_tokens):
        return None
    request = f"a request of {progress.prompt_tokens:,} tokens"
    if progress.generated:
        return Location(summary=f"the decode of {request}, after {progress.generated:,} tokens")
    position = f", at token {progress.prefilled:,}" if progress.begun else ""
    return Location(summary=f"the prefill of {request}{position}")


def diagnose_result(
    result: WorkloadResult, progress: RequestProgress, is_limit_known: bool
) -> Diagnosis:
    def make_crash(summary: str, error: ErrorDetail) -> Diagnosis:
        location = locate_request(progress)
        return Diagnosis(verdict="crash", summary=summary, location=location, error=error)

    status, message = result.status, result.message
    if result.kind == "finished":
        return diagnose_output(result)
    if status in _REFUSAL_STATUSES:
        return _diagnose_refusal(status, message, progress.prompt_tokens, is_limit_known)
    if result.kind == "stream_error" and status not in _STATUS_DESCRIPTIONS:
        summary = f"The server sent an error inside a 200 stream: {message}"
        return make_crash(summary, ErrorDetail(kind="stream", message=message))
    if status:
        description = describe_status(status, message)
        if status < 500 or (status in _STATUS_DESCRIPTIONS and not result.server_gone):
            return _make_inconclusive(description)
        error = ErrorDetail(kind="http", code=str(status), message=message)
        return make_crash(f"The request failed with {description}.", error)
    if result.kind == "nonsense":
        return _make_inconclusive(f"The response is not a stream of completions: {message}")
    if result.kind == "unreachable" and not (progress.number > 1 and result.server_gone):
        return _make_inconclusive(f"The request could not be sent: {message}.")
    if (returncode := result.returncode) is not None:
        summary = f"The server {describe_exit(returncode)} during a request."
        return make_crash(summary, ErrorDetail(kind="exit", code=str(returncode)))
    if result.server_gone:
        summary = f"The connection broke ({message}), and the server is gone."
        return make_crash(summary, ErrorDetail(kind="disconnect"))
    return _make_inconclusive(
        f"The connection broke ({message}), but the server is still there. A proxy that closes "
        "idle connections does this to healthy work too."
    )


def is_length_error(message: str) -> bool:
    return bool(_LENGTH_ERROR.search(message) and not _RESOURCE_ERROR.search(message))


def diagnose_shared_context(message: str) -> Diagnosis:
    summary = f"The concurrent requests exceed the context that the server's slots share: {message}"
    return Diagnosis(verdict="skipped", summary=summary)


def diagnose_lost_server() -> Diagnosis:
    summary = "The server stopped accepting connections while it had running requests."
    return Diagnosis(verdict="crash", summary=summary, error=ErrorDetail(kind="disconnect"))


def diagnose_budget_end(
    sample: ServerSample, budget_seconds: float, is_advancing: bool, is_queued: bool
) -> Diagnosis:
    time = f"when the budget of {budget_seconds:g} s ended"
    if is_queued:
        return _make_inconclusive(
            f"The request was queued behind or mixed with other traffic {time}."
        )
    if not is_advancing:
        return _make_inconclusive(f"Nothing showed whether the server was slow or stuck {time}.")
    location = locate_request(sample.workload)
    summary = f"Still advancing{f' in {location.summary}' if location else ''} {time}."
    return Diagnosis(verdict="over_budget", summary=summary)


def diagnose_suspension(seconds: float) -> Diagnosis:
    return _make_inconclusive(
        f"The server's engine has been asleep or paused for {seconds:.0f} s; resume it and rerun."
    )


def diagnose_unobservable(seconds: float) -> Diagnosis:
    return _make_inconclusive(
        f"There was no response in {seconds:.0f} s, far longer than predicted. The server shows no "
        "progress of this request, so it may be slow. Enable its metrics, or give --pid."
    )


def _diagnose_refusal(
    status: int, message: str, prompt_tokens: int, is_limit_known: bool
) -> Diagnosis:
    description = describe_status(status, message)
    is_about_length = status == _PAYLOAD_TOO_LARGE or is_length_error(message)
    if is_about_length and not is_limit_known:
        summary = f"The server states no limit, and refused this length with {description}."
        return Diagnosis(verdict="skipped", summary=summary)
    subject = f"A prompt of {prompt_tokens:,} tokens" if prompt_tokens else "A short request"
    return Diagnosis(
        verdict="rejected",
        summary=f"{subject} was refused with {description}.",
        location=Location(summary="the server's check of a new request"),
        why=[
            "The request is within the limit that the server states."
            if is_limit_known
            else "The server's message is not about the length of the request."
        ],
        error=ErrorDetail(kind="http", code=str(status), message=message),
    )


def _make_inconclusive(summary: str) -> Diagnosis:
    return Diagnosis(verdict="inconclusive", summary=summary)
