"""The layout of the shared-memory segment that each server process publishes.

Counters are aligned 64-bit words, each valid by itself. Times are `time.monotonic_ns()`.
Documents are JSON behind a length and a CRC-32, so that a reader detects a partial write.
"""

import struct
from typing import NamedTuple

SEGMENT_NAME = "stallscope-probe"
MAGIC = int.from_bytes(b"stallsc1", "little")
"""The last character is the version of this layout."""

PHASES = ("compile", "autotune", "graph_capture", "sleep", "pause", "kv_transfer")

# Indices of the header's words.
(
    MAGIC_WORD,
    ITERATION_COUNT,
    IDLE_ITERATION_COUNT,
    IDLE_START_TIME,
    ITERATION_TIME,
    FINISHED_TOKENS,
    PROGRESS_TIME,
    RUNNING_COUNT,
    WAITING_COUNT,
    DEFERRED_COUNT,
    FREE_BLOCKS,
    TOTAL_BLOCKS,
    STEPS_STARTED,
    STEPS_ENQUEUED,
    CALLS_STARTED,
    CALLS_ENQUEUED,
    PHASE_END_TIME,
    FIRST_PHASE_START_TIME,
) = range(18)
HEADER = struct.Struct(f"{FIRST_PHASE_START_TIME + len(PHASES)}q")

# Indices of the 32-bit words that the GPU writes. They hold the low bits of a sequence number.
STEPS_COMPLETED, CALLS_REACHED, CALLS_COMPLETED = range(3)
MARKERS = struct.Struct("3I")
MARKER_MASK = 0xFFFFFFFF

REQUEST_STATES = ("waiting", "preempted", "deferred", "running", "finished", "cancelled", "failed")
WAITING, PREEMPTED, DEFERRED, RUNNING, FINISHED, CANCELLED, FAILED = range(1, 8)

# How much of a step is marked on the stream.
MARK_STEP, MARK_CALL_ENDS, MARK_CALL_STARTS_AND_ENDS = range(3)


class StepEntry(NamedTuple):
    step: int
    start_time: int
    previous_call_count: int
    mark_level: int
    request_count: int
    query_tokens: int
    context_tokens: int


class RequestEntry(NamedTuple):
    request_index: int
    state: int
    prompt_tokens: int
    max_output_tokens: int
    computed_tokens: int
    output_tokens: int
    preemption_count: int
    overtaken_count: int
    prefix_request_index: int
    prefix_tokens: int
    arrival_time: int
    progress_time: int


STEP_ENTRY = struct.Struct(f"{len(StepEntry._fields)}q")
CALL_ENTRY = struct.Struct("H")
"""An index into the `layers` of the status document."""
REQUEST_ENTRY = struct.Struct(f"{len(RequestEntry._fields)}q")
DOCUMENT_HEADER = struct.Struct("II")

STEP_CAPACITY = 256
CALL_CAPACITY = 4096
REQUEST_CAPACITY = 4096

# Each region is 512 KiB, of which only the pages that are written use memory.
REGION_BYTES = 1 << 19
(
    HEADER_OFFSET,
    MARKERS_OFFSET,
    STEPS_OFFSET,
    CALLS_OFFSET,
    REQUEST_STATES_OFFSET,
    REQUESTS_OFFSET,
    STATUS_OFFSET,
    ADMISSION_OFFSET,
    ENVIRONMENT_OFFSET,
    SEGMENT_BYTES,
) = range(0, 10 * REGION_BYTES, REGION_BYTES)
