"""The state of each request in shared memory, which stays readable if the worker hangs or exits."""

import mmap
import os
import struct
from typing import NamedTuple, Self, get_args

from stallscope.kernels import anonymous_file
from stallscope.reports.schema.requests import RequestSpan
from stallscope.scenarios.traces import MAX_REQUESTS, Trace

STATES = get_args(RequestSpan.model_fields["state"].annotation)
_ROW = struct.Struct("4i4d")
_TABLE_BYTES = MAX_REQUESTS * _ROW.size


class RequestRow(NamedTuple):
    """Times are from `time.monotonic`, and 0 until the event occurs."""

    request_index: int
    state_index: int
    """In `STATES`."""
    computed_tokens: int
    output_tokens: int
    submitted_at: float
    admitted_at: float
    first_token_at: float
    ended_at: float


class RequestTable:
    """Holds the latest `MAX_REQUESTS` requests; only the incremental mode can have more."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, 0)

    @classmethod
    def create(cls) -> Self:
        return cls(anonymous_file.create_anonymous_file("stallscope-requests", _TABLE_BYTES))

    def write_row(self, row: RequestRow) -> None:
        _ROW.pack_into(self._memory, row.request_index % MAX_REQUESTS * _ROW.size, *row)

    def read_spans(self, trace: Trace, origin: float) -> list[RequestSpan]:
        """The submitted requests of `trace`, with times in seconds after `origin`."""

        def to_seconds(moment: float) -> float | None:
            return moment - origin if moment else None

        spans = []
        for row in sorted(map(RequestRow._make, _ROW.iter_unpack(self._memory[:]))):
            if row.submitted_at:
                entry = trace[row.request_index]
                span = RequestSpan(
                    index=row.request_index,
                    prompt_tokens=entry.tokens,
                    max_output_tokens=entry.completion_tokens,
                    computed_tokens=row.computed_tokens,
                    output_tokens=min(row.output_tokens, entry.completion_tokens),
                    state=STATES[row.state_index],
                    start_seconds=row.submitted_at - origin,
                    admitted_seconds=to_seconds(row.admitted_at),
                    first_token_seconds=to_seconds(row.first_token_at),
                    end_seconds=to_seconds(row.ended_at),
                    prefix_request=entry.prefix.request if entry.prefix else None,
                    prefix_tokens=entry.prefix.tokens if entry.prefix else 0,
                )
                spans.append(span)
        return spans

    def clear(self) -> None:
        self._memory[:] = bytes(_TABLE_BYTES)

    def close(self) -> None:
        self._memory.close()
        os.close(self.descriptor)
