"""Diagnoses for hangs in which the scheduler keeps iterating."""

from stallscope.harness.targets.engine.samples import EngineStatus, RequestStatus
from stallscope.harness.targets.engine.stalls import EngineStallWindow, make_stall_hang
from stallscope.reports.schema.report import Diagnosis, Location


def _format_blocks(blocks_by_pool: dict[str, int]) -> str:
    return " and ".join(
        f"{count:,} block{'s' * (count > 1)} of the {pool} pool"
        for pool, count in blocks_by_pool.items()
    )


def _name_oldest_request(status: EngineStatus, default: str = "The request") -> str:
    oldest = status.oldest_request
    return f"Request {oldest.index}" if oldest and status.submitted_count > 1 else default


def _get_sampling_delay(window: EngineStallWindow) -> float:
    """The detection time of a hang that a counter proves: it changed after the previous sample."""
    previous_seconds = window.recent[-2].seconds if len(window.recent) > 1 else window.began_after
    return window.last.seconds - previous_seconds


def describe_leak(window: EngineStallWindow, leaked_blocks: dict[str, int], why: str) -> Diagnosis:
    return Diagnosis(
        verdict="hang",
        cause="kv_leak",
        summary=f"The scheduler leaked {_format_blocks(leaked_blocks)}; a request that needs "
        "them is never admitted.",
        location=Location(summary="the scheduler's release of KV blocks"),
        detect_seconds=_get_sampling_delay(window),
        why=[why],
        not_slow=["No request holds these blocks, so nothing will release them."],
    )


def describe_livelock(window: EngineStallWindow, status: EngineStatus) -> Diagnosis:
    why = f"{status.preemptions_without_progress} consecutive preemptions gained no token."
    if status.leaked_blocks:
        return describe_leak(window, status.leaked_blocks, why)
    position = status.oldest_request.max_computed if status.oldest_request else status.high_water
    return Diagnosis(
        verdict="hang",
        cause="livelock",
        summary=f"{_name_oldest_request(status)} is preempted and restarted repeatedly, and never "
        f"advances past {position:,} tokens.",
        location=Location(summary=f"the scheduler's preemption, at token {position:,}"),
        detect_seconds=_get_sampling_delay(window),
        why=[why],
        not_slow=["Kernels were finishing, but only for tokens that had already been computed."],
    )


def describe_starvation(window: EngineStallWindow, request: RequestStatus) -> Diagnosis:
    state = f"stayed at {request.computed:,} tokens" if request.is_admitted else "was not admitted"
    component = "chunk size" if request.is_admitted else "admission order"
    return Diagnosis(
        verdict="hang",
        cause="zero_token_step" if request.is_admitted else "starvation",
        summary=f"Request {request.index} {state} while {request.overtake_count:,} later requests "
        "ran from start to finish.",
        location=Location(summary=f"the scheduler's {component}"),
        detect_seconds=_get_sampling_delay(window),
        why=["Nothing bounds its wait: it lasts for as long as such requests keep arriving."],
        not_slow=["Queueing and preemption delay a request only behind earlier requests."],
    )


def describe_empty_steps(window: EngineStallWindow, status: EngineStatus) -> Diagnosis:
    iteration_count = status.steps - (window.first.status or status).steps
    why = [
        f"The scheduler iterated {iteration_count:,} times and scheduled no token, with "
        f"{status.running} running and {status.waiting} waiting."
    ]
    if lost := status.lost_request:
        summary = (
            f"Request {lost.index} stays at {lost.computed:,} tokens: it has not ended, and it is "
            "neither running nor waiting."
        )
        location = Location(summary="the scheduler's running queue")
        return make_stall_hang(window, "zero_token_step", summary, why, location)
    if status.running:
        return _describe_zero_token_step(window, status, why)
    if status.leaked_blocks:
        leak = describe_leak(window, status.leaked_blocks, why[0])
        leak.detect_seconds = window.detect_seconds
        return leak
    summary = f"{_name_oldest_request(status)} is never admitted and never refused"
    component = "admission"
    if pool := next((pool for pool in status.pools if (pool.asked or 0) > pool.free), None):
        summary += f": it needs {pool.asked:,} blocks, and {pool.free:,} are free"
        component += f" to the {pool.name} pool"
    if status.waiting_blocks:
        summary += f". Waiting requests hold {_format_blocks(status.waiting_blocks)}"
    why.append("No request is running, so no block will be released.")
    return make_stall_hang(
        window, "admission_stall", f"{summary}.", why, Location(summary=component)
    )


def _describe_zero_token_step(
    window: EngineStallWindow, status: EngineStatus, why: list[str]
) -> Diagnosis:
    position = status.oldest_request.computed if status.oldest_request else status.computed
    name = _name_oldest_request(status, "An admitted request")
    summary = f"{name} gets no tokens and stays at {position:,}"
    if pool := next((pool for pool in status.pools if not pool.free), None):
        summary += f"; all {pool.capacity:,} blocks of the {pool.name} pool are in use"
    location = Location(summary=f"the scheduler's chunk size, at token {position:,}")
    return make_stall_hang(window, "zero_token_step", f"{summary}.", why, location)
