"""Renders reproduce.py: the portable modules, and the plan of one workload."""

import ast
import inspect
import math
import pprint
from dataclasses import MISSING, asdict, fields, replace

from stallscope.harness.targets.server.workloads.endpoint import Endpoint
from stallscope.harness.targets.server.workloads.portable import (
    completion,
    player,
    prompts,
    request_format,
    script,
)
from stallscope.harness.targets.server.workloads.portable.prompts import PlannedRequest
from stallscope.harness.targets.server.workloads.workload import Workload
from stallscope.reports.schema.report import CaseResult

_HEADER = '''#!/usr/bin/env python3
"""Sends the requests on which a server failed. Needs only the standard library of Python 3.9.

Usage: python3 reproduce.py URL    (an API key is read from STALLSCOPE_API_KEY)
Exits with 1 on a hang, a leak or wrong output, 0 if all is answered, and 2 on other failures.
"""

from __future__ import annotations
'''
_FOOTER = 'if __name__ == "__main__":\n    sys.exit(main(sys.argv[1:], PLAN))\n'


def render_reproducer(
    endpoint: Endpoint, workload: Workload, result: CaseResult, min_stall_seconds: float
) -> str:
    """The script holds no text from the user or the server."""
    stall_seconds = math.ceil(max(min_stall_seconds, result.detect_seconds or 0))
    comparison = endpoint.failed_comparison if result.verdict == "mismatch" else None
    plan = {
        "requests": [*map(_get_changed_fields, _remove_pending_cancellations(workload, result))],
        "seed": workload.seed,
        "repeats": workload.repeats,
        "format": asdict(endpoint.get_format()),
        "progress_metrics": endpoint.adapter.progress_metrics,
        "stall_seconds": stall_seconds,
        "first_token_seconds": math.ceil(result.seconds) if result.cause == "starvation" else None,
        "leak_metric": endpoint.adapter.kv_usage_metric if result.cause == "kv_leak" else None,
        "comparison": comparison
        and comparison.model_dump(include={"request", "is_cached", "tolerance"}),
    }
    imports, bodies = set(), []
    for module in (prompts, request_format, completion, player, script):
        source = inspect.getsource(module)
        nodes = [
            node for node in ast.parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        imports |= {ast.unparse(node) for node in nodes}
        bodies.append("\n".join(source.splitlines()[nodes[-1].end_lineno :]).strip())
    standard_imports = [
        line for line in imports if not line.startswith(("from stallscope", "from __"))
    ]
    plan_text = pprint.pformat(plan, width=100, compact=True, sort_dicts=False)
    return "\n\n\n".join(
        [
            _HEADER + "\n" + "\n".join(sorted(standard_imports)),
            f"PLAN = {plan_text}",
            *bodies,
            _FOOTER,
        ]
    )


def _remove_pending_cancellations(workload: Workload, result: CaseResult) -> list[PlannedRequest]:
    """A timer that had not expired at the verdict would end the hang early."""
    ended = result.ended_request_indices
    return [
        request if ended is None or index in ended else replace(request, cancel_after_seconds=None)
        for index, request in enumerate(workload.requests)
    ]


def _get_changed_fields(request: PlannedRequest) -> dict[str, object]:
    values = ((field, getattr(request, field.name)) for field in fields(request))
    return {
        field.name: value
        for field, value in values
        if field.default is MISSING or value != field.default
    }
