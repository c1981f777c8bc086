"""What to try next, for each cause and each other verdict."""

from stallscope.reports.schema.report import Diagnosis

_SHRINK = "Run stallscope shrink on the run directory to find the first length that fails."
_ADVICE: dict[str, list[str]] = {
    "admission_stall": [
        "Compare what admission charges with what the pool was sized for: sliding layers recycle "
        "blocks, so they never hold the whole prompt.",
        "Until it is fixed, enlarge the KV pool or send the prompt in increments.",
        _SHRINK,
    ],
    "zero_token_step": [
        "Look for a rounding or alignment of the chunk size that can reach 0.",
        _SHRINK,
    ],
    "livelock": [
        "Check that blocks are freed as the request advances, and that a request too large for "
        "the pool is refused and not restarted.",
        _SHRINK,
    ],
    "kernel_spin": [
        "Read the waits and loop bounds of the kernel at the location given.",
        "If it starts at a length, try a smaller token budget, so that each pass is shorter.",
    ],
    "host_deadlock": [
        "Read the stacks and thread waits for locks taken twice or in different orders."
    ],
    "host_spin": ["Read the loop at the location given for an exit condition that is never met."],
    "starvation": ["Check that later requests cannot overtake a waiting one without a limit."],
    "kv_leak": [
        "Check that every exit path of a request, cancellation included, frees its blocks."
    ],
    "rank_divergence": ["Find why that rank skipped the collective in which the others wait."],
    "engine_dead": ["Read the log for the first traceback; the front end outlived the engine."],
    "process_stopped": ["Find what sent the stop signal: job control, a scheduler or a profiler."],
    "unknown": ["Read the stacks and thread waits, and the system log for driver errors."],
    "crash": ["Read the traceback and the log tail."],
    "mismatch": ["Compare the first wrong row with page, window, chunk and 2^31 edges.", _SHRINK],
    "rejected": ["Check that pool sizing counts reserved blocks and the longest request.", _SHRINK],
    "over_budget": ["Raise the budget, or run a shorter length."],
}


def get_next_steps(diagnosis: Diagnosis) -> list[str]:
    return _ADVICE.get(diagnosis.cause or diagnosis.verdict, [])
