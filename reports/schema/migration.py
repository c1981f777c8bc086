"""Recovers structured fields from cases that were saved without them."""

import re
import signal

from stallscope.reports.schema.errors import ErrorDetail
from stallscope.reports.schema.report import Diagnosis

# The sentences that commit b4af57e saved. They are a file format here, and must not be reworded.
_EXIT = r"(?:It|The worker|The server) (?:exited with code (\d+)|was killed by (SIG\w+|signal \d+))"
_HTTP = (
    r"(?:The request failed|A prompt of [\d,]+ tokens was refused) with HTTP (\d+)"
    r"(?:.*?\(it said: (.*)\)\.$)?"
)
_STREAM = r"The server sent an error inside a 200 stream: (.*)"
_EXCEPTION = r"([A-Za-z_][\w.]*)(?:: (.*))?$"


def get_error_detail(diagnosis: Diagnosis) -> ErrorDetail | None:
    """`diagnosis.error`, or its equivalent parsed from the summary of an earlier report."""
    if diagnosis.verdict not in ("crash", "rejected"):
        return None
    if diagnosis.error:
        return diagnosis.error
    summary, create_detail = diagnosis.summary[:2000], ErrorDetail.model_construct
    if match := re.match(_EXIT, summary):
        return create_detail(kind="exit", code=match[1] or str(-_parse_signal(match[2])))
    if match := re.match(_HTTP, summary, re.S):
        return create_detail(kind="http", code=match[1], message=match[2] or "")
    if match := re.match(_STREAM, summary, re.S):
        return create_detail(kind="stream", message=match[1])
    if summary.startswith("The connection broke"):
        return create_detail(kind="disconnect")
    if summary == "The pytest process died in this test.":
        return create_detail(kind="exit")
    if diagnosis.verdict == "rejected":
        return create_detail(kind="refusal")
    if match := re.match(_EXCEPTION, summary, re.S):
        return create_detail(kind="exception", code=match[1], message=match[2] or "")
    return create_detail(kind="exception", message=summary)


def _parse_signal(name: str) -> int:
    if name.startswith("signal "):
        return int(name.removeprefix("signal "))
    return signal.Signals.__members__.get(name, 0)
