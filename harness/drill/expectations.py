"""The expected diagnosis of each reproduction. The detector has no access to it."""

from dataclasses import dataclass

from stallscope.reports.schema.verdicts import Cause, Verdict


@dataclass(frozen=True)
class ExpectedFinding:
    verdict: Verdict
    cause: Cause | None = None
    text_pattern: str = ""
    """Searched for in the summary followed by the location."""
    case_id_pattern: str = ""
    """Selects the one case that fails. The scenario's other cases must pass."""

    @property
    def label(self) -> str:
        return f"{self.verdict} ({self.cause})" if self.cause else self.verdict


_TILE_PATTERN = r"layer 5, kernel \w+, query rows? [\d,]+.*KV tile"

EXPECTED = {
    "swa-admission": ExpectedFinding(
        "hang", "admission_stall", r"257 blocks, and 193 are free", "single"
    ),
    "kernel-barrier": ExpectedFinding("hang", "kernel_spin", _TILE_PATTERN, "single"),
    "ragged-tile": ExpectedFinding("hang", "kernel_spin", _TILE_PATTERN, "-4097$"),
    "lost-signal": ExpectedFinding("hang", "kernel_spin", _TILE_PATTERN),
    "zero-token-chunk": ExpectedFinding("hang", "zero_token_step", "4,096", "-4097$"),
    "preempt-loop": ExpectedFinding("hang", "livelock", "4,096", "-4097$"),
    "zero-token-hybrid": ExpectedFinding("hang", "zero_token_step", "3,920", "-4097$"),
    "preempt-hybrid": ExpectedFinding("hang", "livelock", "3,136", "-4097$"),
    "resume-deadlock": ExpectedFinding(
        "hang", "admission_stall", "Request 2 .*Waiting requests hold .*256 blocks of the full"
    ),
    "cancel-leak": ExpectedFinding("hang", "kv_leak", "257 blocks of the full pool"),
    "abort-in-prefill": ExpectedFinding(
        "hang", "zero_token_step", "Request 1 .*neither running nor waiting"
    ),
    "pinned-chunks": ExpectedFinding(
        "hang", "zero_token_step", "all 193 blocks of the sliding pool", "-4097$"
    ),
    "starvation": ExpectedFinding("hang", "starvation", "Request 0 was not admitted"),
    "lock-order": ExpectedFinding("hang", "host_deadlock", "take_locks_in_both_orders"),
    "native-lock": ExpectedFinding("hang", "host_deadlock", "lock_native_mutex_twice"),
    "host-spin": ExpectedFinding("hang", "host_spin", "walk_table"),
    "worker-stopped": ExpectedFinding("hang", "process_stopped"),
    "worker-killed": ExpectedFinding("crash", text_pattern="SIGKILL"),
    "worker-memory": ExpectedFinding("crash", text_pattern="MemoryError"),
    "null-block": ExpectedFinding("rejected", text_pattern="16,384 blocks needed, 16,383 free"),
    "table-alignment": ExpectedFinding("crash", text_pattern="width 295 at block size 32"),
    "tile-overflow": ExpectedFinding(
        "crash", text_pattern=r"shared memory, Required: \d+, Hardware limit"
    ),
    "mixed-batch": ExpectedFinding("mismatch", text_pattern=r"row \d"),
    "int32-offset": ExpectedFinding(
        "mismatch", text_pattern="row 131,072", case_id_pattern="single"
    ),
}
