"""Publishes the engine's events to the shared memory that the supervisor samples."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self, override

from stallscope.harness.engine.observer import Observer
from stallscope.harness.engine.request import Chunk, Request
from stallscope.harness.engine.scheduler import Scheduler
from stallscope.harness.engine.worker.coverage import CoverageRecorder
from stallscope.harness.engine.worker.request_tracker import RequestTracker
from stallscope.harness.process.ring_buffer import SharedRingBuffer
from stallscope.harness.targets.engine.request_table import RequestTable
from stallscope.harness.targets.engine.samples import EngineStatus, ExternalLaunch, Phase
from stallscope.reports.schema.evidence import Pool, Step

_MAX_CHUNKS_PER_STEP_RECORD = 32


class StatusPublisher(Observer):
    def __init__(
        self, status_ring: SharedRingBuffer, step_ring: SharedRingBuffer, requests: RequestTable
    ) -> None:
        self._status_ring = status_ring
        self._step_ring = step_ring
        self._request_table = requests
        self.reset()

    @classmethod
    def create(cls) -> Self:
        """A publisher with its own buffers, for an engine that runs in the calling process."""
        return cls(SharedRingBuffer.create(), SharedRingBuffer.create(), RequestTable.create())

    def reset(self) -> None:
        self.status = EngineStatus()
        self.coverage = CoverageRecorder()
        self._requests = RequestTracker(self._request_table, self.status)
        self._phase_started_at = time.monotonic()
        self._last_step_key: object = None

    @override
    @contextmanager
    def track_phase(self, phase: Phase) -> Iterator[None]:
        outer_phase = self.status.phase
        self._enter_phase(phase)
        # An exception leaves the phase set, so that the report can name it.
        yield
        self._enter_phase(outer_phase)

    @override
    @contextmanager
    def track_execution(self) -> Iterator[None]:
        self.status.executing = True
        self._publish_status()
        yield
        self.status.executing = False
        self._publish_status()

    @override
    @contextmanager
    def track_external_launch(
        self,
        backend: str,
        layer: int,
        queries: tuple[int, int],
        predicted_seconds: float,
        suspicion_seconds: float,
    ) -> Iterator[None]:
        self.status.launch = ExternalLaunch(
            kernel=backend,
            layer=layer,
            queries=queries,
            predicted_seconds=predicted_seconds,
            suspicion_seconds=suspicion_seconds,
        )
        self.record_slab()
        yield
        self.status.launch = None
        self.record_slab()

    @override
    def record_external_return(self) -> None:
        if self.status.launch:
            self.status.launch.returned = True
        self.record_slab()

    @override
    def record_round(self, round_number: int) -> None:
        self.status.round, self.status.high_water = round_number, 0
        self._requests = RequestTracker(self._request_table, self.status)

    @override
    def record_submission(self, request: Request) -> None:
        self._requests.record_submission(request)
        # Counted as progress, because thousands of requests may start or end between two steps.
        self.record_slab()

    @override
    def record_cancellation(self, scheduler: Scheduler, request: Request) -> None:
        self.coverage.record_cancellation(scheduler, request)

    @override
    def record_end(self, request: Request) -> None:
        self._requests.record_end(request)
        self.record_slab()

    @override
    def record_schedule(self, scheduler: Scheduler, chunks: list[Chunk]) -> None:
        status = self.status
        status.steps += 1
        status.scheduled = sum(chunk.token_count for chunk in chunks)
        status.preemptions_without_progress = scheduler.preemptions_without_progress
        status.running, status.waiting = len(scheduler.running), len(scheduler.waiting)
        status.computed = sum(request.computed for request in scheduler.running)
        status.pools = [
            Pool(name=pool.spec.kind, capacity=pool.capacity, free=pool.free_count, asked=requested)
            for pool, requested in itertools.zip_longest(
                scheduler.pools, scheduler.requested_blocks
            )
        ]
        self._requests.record_schedule(scheduler, chunks)
        self.coverage.record_step(scheduler, chunks)
        self._publish_step(chunks)
        self._publish_status()

    @override
    def record_commit(self, scheduler: Scheduler, chunks: list[Chunk]) -> None:
        self.status.commits += 1
        self.status.high_water = scheduler.computed_tokens
        self.status.preemptions_without_progress = scheduler.preemptions_without_progress
        self._requests.record_commit(chunks)
        self._publish_status()

    @override
    def record_slab(self) -> None:
        self.status.slabs += 1
        self._publish_status()

    def _enter_phase(self, phase: Phase) -> None:
        status, now = self.status, time.monotonic()
        total_seconds = status.phase_seconds.get(status.phase, 0) + now - self._phase_started_at
        status.phase_seconds[status.phase] = round(total_seconds, 4)
        status.phase, self._phase_started_at = phase, now
        status.phases_entered += 1
        self._publish_status()

    def _publish_step(self, chunks: list[Chunk]) -> None:
        status = self.status
        spans = [
            (chunk.request.index, chunk.start, chunk.stop)
            for chunk in chunks[-_MAX_CHUNKS_PER_STEP_RECORD:]
        ]
        # Repeated empty steps would otherwise overwrite the steps that led to the stall.
        if (step_key := (spans, status.running, status.waiting)) != self._last_step_key:
            self._last_step_key = step_key
            step = Step(
                number=status.steps, chunks=spans, running=status.running, waiting=status.waiting
            )
            self._step_ring.append_message(step.model_dump_json().encode())

    def _publish_status(self) -> None:
        self._status_ring.append_message(self.status.model_dump_json().encode())
