"""The entry point of reproduce.py, and its HTTP transport."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import http.client
import json
import os
import socket
import sys
import threading
import time
import urllib.parse
from collections.abc import Callable
from typing import Any

from stallscope.harness.targets.server.workloads.portable.completion import (
    Completion,
    measure_distances,
)
from stallscope.harness.targets.server.workloads.portable.player import RequestHandle, TracePlayer
from stallscope.harness.targets.server.workloads.portable.prompts import (
    PlannedRequest,
    generate_prompt,
)
from stallscope.harness.targets.server.workloads.portable.request_format import (
    API_PATHS,
    KEY_VARIABLE,
    MODEL_VARIABLE,
    URL_SUFFIX,
    RequestFormat,
)

_DRAIN_SECONDS = 10


class FailureReproducedError(Exception):
    pass


class Reproducer:
    def __init__(self, url: str, plan: dict[str, Any]) -> None:
        self._url = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
        self._plan = plan
        self._format = RequestFormat(**plan["format"])
        self._requests = [PlannedRequest(**request) for request in plan["requests"]]
        self._model = self._salt = ""
        self._last_progress = time.monotonic()
        self._open: dict[RequestHandle, tuple[float, Completion]] = {}

    async def run(self) -> None:
        threading.Thread(target=self._poll_metrics, daemon=True).start()
        sending = asyncio.ensure_future(self._send_all())
        while not (await asyncio.wait([sending], timeout=0.2))[0]:
            self._check_timeouts()
        sending.result()

    def _check_timeouts(self) -> None:
        now, timeout = time.monotonic(), self._plan["stall_seconds"]
        if self._model and not self._open:
            self._last_progress = now
        if now - self._last_progress > timeout:
            raise FailureReproducedError(f"HANG: no progress in {timeout} s")
        limit = self._plan["first_token_seconds"]
        for handle, (started, completion) in self._open.items():
            if limit and not completion.token_event_count and now - started > limit:
                raise FailureReproducedError(f"HANG: request {handle.index} waited over {limit} s")

    async def _send_all(self) -> None:
        self._model = os.environ.get(MODEL_VARIABLE) or await _run_in_thread(
            lambda: json.loads(self._fetch("/v1/models"))["data"][0]["id"]
        )
        initial_kv_usage = await _run_in_thread(self._read_kv_usage)
        for _ in range(self._plan["repeats"]):
            self._salt = os.urandom(8).hex()
            reuses_cache = any(request.shared_tokens for request in self._requests)
            completions = await self._play(self._requests, reuses_cache)
            if comparison := self._plan["comparison"]:
                await self._compare(completions[comparison["request"]], **comparison)
        deadline = time.monotonic() + _DRAIN_SECONDS
        while (kv_usage := await _run_in_thread(self._read_kv_usage)) > initial_kv_usage:
            if time.monotonic() > deadline:
                raise FailureReproducedError(
                    f"LEAK: KV use stays at {kv_usage:.2%} with no request"
                )
            await asyncio.sleep(0.2)

    def _read_kv_usage(self) -> float:
        """0 unless the failure was a leak."""
        if not (name := self._plan["leak_metric"]):
            return 0
        lines = self._fetch("/metrics").decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    async def _compare(
        self, subject: Completion, request: int, is_cached: bool, tolerance: float
    ) -> None:
        alone = PlannedRequest(self._requests[request].segments, max(len(subject.choices), 1))
        cache_salt = "" if is_cached else os.urandom(8).hex()
        reference = (await self._play([alone], is_cached, cache_salt))[0]
        if (distance := max(measure_distances(subject, reference), default=0)) > tolerance:
            raise FailureReproducedError(
                f"MISMATCH: request {request} differs from its repeat by {distance:.3g}; "
                f"the tolerance is {tolerance:.3g}"
            )

    async def _play(
        self, requests: list[PlannedRequest], reuses_cache: bool, cache_salt: str = ""
    ) -> list[Completion]:
        completions = [Completion(request.output_tokens) for request in requests]

        async def send(handle: RequestHandle) -> None:
            request = handle.request
            prompt = generate_prompt(request, self._plan["seed"], self._salt)
            body = self._format.encode_body(
                self._model, prompt, request.output_tokens, reuses_cache, cache_salt
            )
            await self._complete(handle, body, completions[handle.index])

        await TracePlayer(requests, send).play()
        return completions

    async def _complete(self, handle: RequestHandle, body: bytes, completion: Completion) -> None:
        loop, connection = asyncio.get_running_loop(), self._create_connection()
        path = API_PATHS[self._format.api]
        await _run_in_thread(connection.connect)
        stream = connection.sock

        def read_events() -> None:
            response = _read_response(connection, path)
            is_streamed = self._format.api != "embeddings"
            for line in response if is_streamed else [b"data:" + response.read()]:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    completion.add_event(json.loads(line[5:]))
                    self._last_progress = time.monotonic()
                    loop.call_soon_threadsafe(handle.record_output, completion.token_event_count)
                if completion.defect:
                    raise FailureReproducedError(f"MISMATCH: the output is {completion.defect}")
            if not completion.finish_reason:
                raise OSError("the stream ended early")
            if completion.get_count("completion_tokens") == 0 and is_streamed:
                raise FailureReproducedError("MISMATCH: the output is empty")

        self._open[handle] = (time.monotonic(), completion)
        try:
            # The server cannot start before the last byte, so a long upload does not delay it.
            await _run_in_thread(lambda: self._send_request(connection, path, body[:-1], len(body)))
            del self._open[handle]
            await handle.wait_until_due()
            stream.sendall(body[-1:])
            self._open[handle] = (time.monotonic(), completion)
            print(f"sending {handle.request.prompt_tokens:,} tokens", flush=True)
            await _run_in_thread(read_events)
        finally:
            self._open.pop(handle, None)
            with contextlib.suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)

    def _poll_metrics(self) -> None:
        """A long prefill may send no event, and still change these metrics."""
        names, previous = tuple(self._plan["progress_metrics"]), None
        while names:
            with contextlib.suppress(OSError, http.client.HTTPException):
                lines = self._fetch("/metrics").decode().splitlines()
                if (current := [line for line in lines if line.startswith(names)]) != previous:
                    self._last_progress, previous = time.monotonic(), current
            time.sleep(1)

    def _create_connection(self) -> http.client.HTTPConnection:
        """It uses no proxy and follows no redirect."""
        if self._url.scheme == "https":
            return http.client.HTTPSConnection(self._url.netloc)
        return http.client.HTTPConnection(self._url.netloc)

    def _fetch(self, path: str) -> bytes:
        with contextlib.closing(self._create_connection()) as connection:
            self._send_request(connection, path)
            return _read_response(connection, path).read()

    def _send_request(
        self, connection: http.client.HTTPConnection, path: str, body: bytes = b"", length: int = 0
    ) -> None:
        headers = {"Content-Type": "application/json", "Content-Length": str(length)}
        if key := os.environ.get(KEY_VARIABLE):
            headers["Authorization"] = f"Bearer {key.strip()}"
        root = URL_SUFFIX.sub("", self._url.path, count=1)
        connection.request("POST" if body else "GET", root + path, body, headers)


def _read_response(connection: http.client.HTTPConnection, path: str) -> http.client.HTTPResponse:
    response = connection.getresponse()
    if response.status != 200:
        raise OSError(f"{path}: HTTP {response.status}: {response.read(400)!r}")
    return response


async def _run_in_thread(function: Callable[[], Any]) -> Any:
    """In a daemon thread of its own, since an executor limits concurrency and delays the exit."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def main(arguments: list[str], plan: dict[str, Any]) -> int:
    if len(arguments) != 1 or arguments[0].startswith("-"):
        print(__doc__, file=sys.stderr)
        return 2
    try:
        asyncio.run(Reproducer(arguments[0], plan).run())
    except FailureReproducedError as failure:
        print(failure)
        return 1
    except Exception as error:
        print(f"failed: {error}")
        return 2
    print("answered: no hang")
    return 0
