"""Follows the progress of each unfinished request, independently of the scheduler's queues."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from stallscope.harness.engine.request import Chunk, Request, RequestState
from stallscope.harness.engine.scheduler import Scheduler
from stallscope.harness.targets.engine.request_table import STATES, RequestRow, RequestTable
from stallscope.harness.targets.engine.samples import EngineStatus, RequestStatus

_STATE_INDICES: dict[RequestState, int] = {
    "queued": STATES.index("waiting"),
    "prefill": STATES.index("running"),
    "decode": STATES.index("running"),
    "finished": STATES.index("finished"),
    "cancelled": STATES.index("cancelled"),
}


@dataclass(slots=True)
class _Progress:
    request: Request
    submitted_at: float
    admitted_at: float = 0
    first_token_at: float = 0
    first_step: int = 0
    last_step: int = 0
    overtake_count: int = 0

    def build_status(self) -> RequestStatus:
        request = self.request
        return RequestStatus(
            index=request.index,
            is_admitted=request.state != "queued",
            computed=request.computed,
            max_computed=request.max_computed,
            overtake_count=self.overtake_count,
        )


class RequestTracker:
    """Writes to `table`, and to the per-request fields of `status`."""

    def __init__(self, table: RequestTable, status: EngineStatus) -> None:
        self._table, self._status = table, status
        self._unfinished: dict[Request, _Progress] = {}
        """In order of submission."""
        table.clear()
        status.submitted_count = 0

    def record_submission(self, request: Request) -> None:
        self._status.submitted_count += 1
        self._unfinished[request] = _Progress(request, time.monotonic())
        self._write_row(self._unfinished[request])

    def record_schedule(self, scheduler: Scheduler, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            progress = self._unfinished[chunk.request]
            progress.last_step, progress.overtake_count = self._status.steps, 0
            if not progress.first_step:
                progress.first_step, progress.admitted_at = self._status.steps, time.monotonic()
                self._write_row(progress)
        status = self._status
        if not chunks or scheduler.preemptions_without_progress:
            self._audit_requests(scheduler)
        elif status.oldest_request:
            status.oldest_request = status.lost_request = None
            status.leaked_blocks, status.waiting_blocks = {}, {}

    def record_commit(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            progress = self._unfinished[chunk.request]
            if not progress.first_token_at and chunk.request.generated_count:
                progress.first_token_at = time.monotonic()
            self._write_row(progress)

    def record_end(self, request: Request) -> None:
        ended = self._unfinished[request]
        self._write_row(ended, ended_at=time.monotonic())
        for earlier in self._unfinished.values() if request.state == "finished" else ():
            if earlier is ended:
                break
            if earlier.last_step < ended.first_step:
                earlier.overtake_count += 1
                starved = self._status.starved_request
                if not starved or earlier.overtake_count > starved.overtake_count:
                    self._status.starved_request = earlier.build_status()
        del self._unfinished[request]

    def _audit_requests(self, scheduler: Scheduler) -> None:
        """Accounts for every request and block. It is too slow for every step."""
        status, queued = self._status, {*scheduler.running, *scheduler.waiting}
        status.oldest_request = next(iter(self._unfinished.values())).build_status()
        lost = (each for request, each in self._unfinished.items() if request not in queued)
        status.lost_request = next((each.build_status() for each in lost), None)
        status.leaked_blocks, status.waiting_blocks = {}, {}
        for index, pool in enumerate(scheduler.pools):
            used_count = pool.capacity - pool.free_count
            if leaked_count := used_count - _count_held_blocks(self._unfinished, index):
                status.leaked_blocks[pool.spec.kind] = leaked_count
            if waiting_count := _count_held_blocks(scheduler.waiting, index):
                status.waiting_blocks[pool.spec.kind] = waiting_count
        for progress in self._unfinished.values():
            self._write_row(progress)

    def _write_row(self, progress: _Progress, ended_at: float = 0) -> None:
        request = progress.request
        row = RequestRow(
            request.index,
            _STATE_INDICES[request.state],
            request.computed,
            request.generated_count,
            progress.submitted_at,
            progress.admitted_at,
            progress.first_token_at,
            ended_at,
        )
        self._table.write_row(row)


def _count_held_blocks(requests: Iterable[Request], pool_index: int) -> int:
    blocks = [each.allocations[pool_index].get_blocks() for each in requests if each.allocations]
    return len(np.unique(np.concatenate(blocks))) if blocks else 0
