"""Sends requests over HTTP, and tracks how far each has got."""

import json
import os
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import httpx
from httpx_sse import EventSource, SSEError

from stallscope.harness.targets.server.adapters.base import PARSE_ERRORS, parse_count
from stallscope.harness.targets.server.connection import (
    MAX_RESPONSE_BYTES,
    ResponseTooLargeError,
    describe_failure,
    extract_error_message,
    make_excerpt,
)
from stallscope.harness.targets.server.workloads.endpoint import Endpoint
from stallscope.harness.targets.server.workloads.portable.completion import Completion, StreamError
from stallscope.harness.targets.server.workloads.portable.player import RequestHandle, TracePlayer
from stallscope.harness.targets.server.workloads.portable.prompts import (
    PlannedRequest,
    generate_prompt,
)
from stallscope.harness.targets.server.workloads.portable.request_format import (
    API_PATHS,
    RequestFormat,
)
from stallscope.harness.targets.server.workloads.records import RequestProgress, WorkloadResult

_MAX_BYTES_PER_EVENT = 4096


class RequestFailedError(Exception):
    def __init__(self, **result_fields: Any) -> None:
        self.result = WorkloadResult(**result_fields)


@dataclass(eq=False)
class RequestState:
    """Times are from `time.monotonic`."""

    index: int
    request: PlannedRequest
    completion: Completion
    number: int = 0
    started: float = 0
    first_token_at: float | None = None
    ended: float | None = None
    is_cancelled: bool = False
    was_batched: bool = False
    """Another request of ours was open at the same time."""
    prefilled: int = 0
    generated: int = 0


@dataclass(frozen=True)
class Batch:
    """Requests that are played as one trace."""

    requests: Sequence[PlannedRequest]
    request_format: RequestFormat
    seed: int = 0
    prompt_salt: str = field(default_factory=lambda: os.urandom(8).hex())
    reuses_cache: bool = False
    cache_salt: str = ""
    states: list[RequestState] = field(default_factory=list)
    """In the order of sending."""


class Transport:
    """`play_batch` runs on the connection's thread; `get_progress` may be called from any."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.has_prefill_events = False
        self._endpoint = endpoint
        self._open: list[RequestState] = []
        self._latest: RequestState | None = None
        self._started_count = self._done_tokens = 0

    def get_progress(self) -> RequestProgress:
        open_states = self._open.copy()
        progress = RequestProgress(
            done=self._done_tokens, started_count=self._started_count, active_count=len(open_states)
        )
        if state := open_states[0] if open_states else self._latest:
            progress.number, progress.prompt_tokens = state.number, state.request.prompt_tokens
            progress.prefilled, progress.generated = state.prefilled, state.generated
            progress.begun = state.completion.prefilled_tokens is not None or state.generated > 0
        return progress

    async def play_batch(self, batch: Batch) -> list[RequestState]:
        """Raises `RequestFailedError` at the first request that fails."""
        await TracePlayer(batch.requests, lambda handle: self._send_request(batch, handle)).play()
        return sorted(batch.states, key=lambda state: state.index)

    async def _send_request(self, batch: Batch, handle: RequestHandle) -> None:
        request, endpoint = handle.request, self._endpoint
        state = RequestState(handle.index, request, Completion(request.output_tokens))
        body = batch.request_format.encode_body(
            endpoint.adapter.model,
            generate_prompt(request, batch.seed, batch.prompt_salt),
            request.output_tokens,
            batch.reuses_cache,
            batch.cache_salt,
        )

        async def upload_body() -> AsyncIterator[bytes]:
            # The server cannot start before the last byte, so a long upload does not delay it.
            yield body[:-1]
            await handle.wait_until_due()
            self._record_start(batch, state)
            yield body[-1:]

        max_bytes = MAX_RESPONSE_BYTES + _MAX_BYTES_PER_EVENT * request.output_tokens
        path = API_PATHS[endpoint.api]
        try:
            async with endpoint.connection.post(
                path, upload_body(), len(body), max_bytes
            ) as response:
                await self._read_response(state, handle, response)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            self._record_start(batch, state)
            raise RequestFailedError(kind="unreachable", message=describe_failure(error)) from None
        except (SSEError, ResponseTooLargeError) as error:
            raise RequestFailedError(kind="nonsense", message=describe_failure(error)) from None
        except httpx.HTTPError as error:
            raise RequestFailedError(kind="broken", message=describe_failure(error)) from None
        finally:
            state.is_cancelled, state.ended = handle.is_cancelled, time.monotonic()
            if state in self._open:
                self._open.remove(state)
        if not (state.completion.finish_reason or state.completion.defect):
            raise RequestFailedError(
                kind="broken", message="the stream ended before its last token"
            )
        self._record_progress(state, request.prompt_tokens, request.output_tokens)

    async def _read_response(
        self, state: RequestState, handle: RequestHandle, response: httpx.Response
    ) -> None:
        if response.status_code != 200 or self._endpoint.api == "embeddings":
            await response.aread()
            if response.status_code != 200:
                message = extract_error_message(response.text)
                raise RequestFailedError(
                    kind="status", status=response.status_code, message=message
                )
            self._add_event(state, response.text)
            return
        async with aclosing(EventSource(response).aiter_sse()) as events:
            async for event in events:
                if event.data.strip() == "[DONE]":
                    return
                if event.data and event.event in ("message", "error"):
                    self._add_event(state, event.data)
                    handle.record_output(state.generated)
                if state.completion.defect:
                    return

    def _add_event(self, state: RequestState, data: str) -> None:
        completion = state.completion
        try:
            completion.add_event(json.loads(data))
        except StreamError as failure:
            (error,) = failure.args
            status = parse_count(error.get("code")) if isinstance(error, dict) else None
            message = extract_error_message(json.dumps(error))
            raise RequestFailedError(kind="stream_error", status=status, message=message) from None
        except (*PARSE_ERRORS, AttributeError):
            raise RequestFailedError(kind="nonsense", message=make_excerpt(data)) from None
        self.has_prefill_events |= completion.prefilled_tokens is not None
        if completion.token_event_count:
            state.first_token_at = state.first_token_at or time.monotonic()
            self._record_progress(state, state.request.prompt_tokens, completion.token_event_count)
        else:
            self._record_progress(state, completion.prefilled_tokens or 0, 0)

    def _record_start(self, batch: Batch, state: RequestState) -> None:
        self._started_count += 1
        state.number, state.started = self._started_count, time.monotonic()
        if self._open:
            state.was_batched = self._open[-1].was_batched = True
        self._open.append(state)
        self._latest = state
        batch.states.append(state)

    def _record_progress(self, state: RequestState, prefilled: int, generated: int) -> None:
        """Only forwards, and no further than requested: an endless stream is not progress."""
        before, request = state.prefilled + state.generated, state.request
        state.prefilled = max(state.prefilled, min(prefilled, request.prompt_tokens))
        state.generated = max(state.generated, min(generated, request.output_tokens))
        shared = 0 if before else min(request.shared_tokens, state.prefilled)
        self._done_tokens += state.prefilled + state.generated - before - shared
