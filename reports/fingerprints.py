"""Identifies failures that are one bug: equal at any length, in any mode and in any run."""

import hashlib
import re

from stallscope.reports.schema.frame import Frame
from stallscope.reports.schema.migration import get_error_detail
from stallscope.reports.schema.report import CaseReport

_VARIABLE_TEXT = re.compile(r"(?<![\w~./-])[~.]*/\S+|0x[0-9a-f]+|(?<!\w)\d[\d,.]*|\b[0-9a-f]{8,}\b")
_OWN_SOURCE = re.compile(r"[(/](?:stallscope/\w+|harness/engine|kernels)/[\w/]+\.py")
# Raised by the built-in engine's own checks, unlike errors that torch or CUDA raise in its frames.
_OWN_EXCEPTIONS = ("ValueError", "MemoryError")


def compute_fingerprint(case: CaseReport) -> str:
    return hashlib.sha256("\n".join(_list_traits(case)).encode()).hexdigest()[:8]


def is_same_failure(old: CaseReport, new: CaseReport) -> bool:
    """Whether two results of one case are one failure, even if their fingerprints differ."""
    if old.label != new.label:
        return False
    if old.verdict == "hang":
        # The location differs when a collector was unavailable in one of the runs.
        return True
    old_error, new_error = get_error_detail(old), get_error_detail(new)
    if not old_error or not new_error or old_error.code != new_error.code:
        return False
    # Stallscope's own function names and messages differ between its versions.
    return old_error.code in _OWN_EXCEPTIONS and _is_own_source(old) and _is_own_source(new)


def _is_own_source(case: CaseReport) -> bool:
    return bool(case.location and _OWN_SOURCE.search(case.location.source or ""))


def _list_traits(case: CaseReport) -> list[str]:
    """Excludes lengths, layers, line numbers, paths, and frames of code that is still running."""
    location, traits = case.location, [case.label]
    if error := get_error_detail(case):
        traits += [error.kind, error.code, _VARIABLE_TEXT.sub("N", error.message[:400])[:120]]
    has_fixed_frame = case.verdict == "crash" or case.cause == "host_deadlock"
    if location and location.kernel:
        traits.append(location.kernel)
    elif location and location.source and has_fixed_frame:
        traits.append(Frame(location.source).function)
    elif case.tokens is None and case.origin == "planned":
        # Nothing else distinguishes two tests or commands.
        traits.append(case.id)
    return traits
