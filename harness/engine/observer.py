"""The engine's event interface."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal

from stallscope.harness.engine.request import Chunk, Request
from stallscope.harness.engine.scheduler import Scheduler


class Observer:
    """Ignores every event. The worker's `StatusPublisher` overrides each method."""

    def track_phase(
        self, phase: Literal["compile", "allocate", "step", "oracle"]
    ) -> AbstractContextManager[None]:
        return nullcontext()

    def track_execution(self) -> AbstractContextManager[None]:
        """Spans the launches of a step and the synchronization after them."""
        return nullcontext()

    def track_external_launch(
        self,
        backend: str,
        layer: int,
        queries: tuple[int, int],
        predicted_seconds: float,
        suspicion_seconds: float,
    ) -> AbstractContextManager[None]:
        """Spans a call to an external back end and the synchronization after it."""
        return nullcontext()

    def record_external_return(self) -> None:
        """The back end's function has returned, so any compilation in it has finished."""

    def record_round(self, round_number: int) -> None:
        """One of the case's `repeats` starts."""

    def record_submission(self, request: Request) -> None:
        """`request` is about to be queued."""

    def record_cancellation(self, scheduler: Scheduler, request: Request) -> None:
        """`request` is about to be cancelled."""

    def record_end(self, request: Request) -> None:
        """`request` has finished or has been cancelled."""

    def record_schedule(self, scheduler: Scheduler, chunks: list[Chunk]) -> None:
        """A step has been scheduled. `chunks` is empty if no request could advance."""

    def record_commit(self, scheduler: Scheduler, chunks: list[Chunk]) -> None:
        """A step has been computed and committed."""

    def record_slab(self) -> None:
        """Host-driven work that writes no beacon has finished one bounded slab."""
