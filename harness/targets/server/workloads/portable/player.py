"""Starts and cancels the requests of a trace at their times, over any transport."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from stallscope.harness.targets.server.workloads.portable.prompts import PlannedRequest

# A transport connects and uploads this long before a start, and holds back the last byte.
_PREPARATION_SECONDS = 0.5
_MAX_INITIAL_PREPARATION_SECONDS = 2.0
# Without it, a request that is cancelled at once would never reach the server.
_MIN_LIFETIME_SECONDS = 0.002


class RequestHandle:
    """What a transport calls while it sends one request of a trace."""

    def __init__(self, player: TracePlayer, index: int, due_time: float | None) -> None:
        self.index, self.request = index, player.requests[index]
        self.is_cancelled = False
        self.task: asyncio.Task[None] | None = None
        self._player, self._due_time = player, due_time

    async def wait_until_due(self) -> None:
        loop = asyncio.get_running_loop()
        if self._due_time is None:
            self._due_time = await self._player.wait_for_origin() + self.request.start_seconds
        if self._due_time > loop.time():
            await asyncio.sleep(self._due_time - loop.time())
        if (lifetime := self.request.cancel_after_seconds) is not None:
            loop.call_later(max(lifetime, _MIN_LIFETIME_SECONDS), self.cancel)

    def record_output(self, token_count: int) -> None:
        if token_count:
            self._player.start_dependents(self.index, "first_token")
        if token_count >= (self.request.cancel_after_output_tokens or float("inf")):
            self.cancel()

    def cancel(self) -> None:
        if self.task and not self.is_cancelled:
            self.is_cancelled = self.task.cancel()


class TracePlayer:
    def __init__(
        self, requests: Sequence[PlannedRequest], send: Callable[[RequestHandle], Awaitable[None]]
    ) -> None:
        self.requests, self._send = requests, send
        self._unmet_counts = [len(request.start_after) for request in requests]
        self._dependents: dict[tuple[int, str], list[int]] = {}
        for index, request in enumerate(requests):
            for earlier in request.start_after:
                self._dependents.setdefault((earlier, request.start_on), []).append(index)
        self._tasks: set[asyncio.Task[None]] = set()
        self._unprepared_count = 0

    async def play(self) -> None:
        """Returns when every request has ended. The first failure cancels the rest."""
        loop = asyncio.get_running_loop()
        self._origin: asyncio.Future[float] = loop.create_future()
        self._outcome: asyncio.Future[None] = loop.create_future()
        independent = [n for n, request in enumerate(self.requests) if not request.start_after]
        initial = {n for n in independent if self.requests[n].start_seconds < _PREPARATION_SECONDS}
        self._unprepared_count = len(initial)
        timer = loop.call_later(_MAX_INITIAL_PREPARATION_SECONDS * bool(initial), self._set_origin)
        for index in independent:
            self._start_task(self._run_request(index, None, index in initial))
        try:
            await self._outcome
        finally:
            timer.cancel()
            self._dependents.clear()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def wait_for_origin(self) -> float:
        """The trace's time 0 is when all of its initial requests are ready to be sent."""
        self._unprepared_count -= 1
        if not self._unprepared_count:
            self._set_origin()
        return await asyncio.shield(self._origin)

    def start_dependents(self, index: int, event: str) -> None:
        for dependent in self._dependents.pop((index, event), ()):
            self._unmet_counts[dependent] -= 1
            if not self._unmet_counts[dependent]:
                self._start_task(self._run_request(dependent, asyncio.get_running_loop().time()))

    def _set_origin(self) -> None:
        if not self._origin.done():
            self._origin.set_result(asyncio.get_running_loop().time())

    def _start_task(self, coroutine: Any) -> None:
        task = asyncio.ensure_future(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._finish_task)

    def _finish_task(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if self._outcome.done():
            return
        if error:
            self._outcome.set_exception(error)
        elif not self._tasks:
            self._outcome.set_result(None)

    async def _run_request(
        self, index: int, origin: float | None, is_initial: bool = False
    ) -> None:
        due_time = None
        if not is_initial:
            origin = await asyncio.shield(self._origin) if origin is None else origin
            due_time = origin + self.requests[index].start_seconds
            await asyncio.sleep(due_time - _PREPARATION_SECONDS - asyncio.get_running_loop().time())
        handle = RequestHandle(self, index, due_time)
        handle.task = asyncio.current_task()
        try:
            await self._send(handle)
        except asyncio.CancelledError:
            if not handle.is_cancelled:
                raise
        self.start_dependents(index, "first_token")
        self.start_dependents(index, "end")
