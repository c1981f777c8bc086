"""HTTP to one address. Requests run on a dedicated event loop, and can be cancelled."""

import asyncio
import json
import os
import ssl
import threading
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import httpx

from stallscope.harness.targets.server.address import Address
from stallscope.reports.redaction.text import redact

MAX_RESPONSE_BYTES = 16 * 2**20
RESPONSE_TIMEOUT_SECONDS = 10.0
_MAX_EXCERPT_LENGTH = 400


class ResponseTooLargeError(httpx.TransportError):
    pass


class _LimitedStream(httpx.AsyncByteStream):
    def __init__(self, stream: Any, max_bytes: int) -> None:
        self._stream, self._max_bytes = stream, max_bytes

    async def __aiter__(self) -> AsyncIterator[bytes]:
        received = 0
        async for chunk in self._stream:
            if (received := received + len(chunk)) > self._max_bytes:
                raise ResponseTooLargeError(f"it runs past {self._max_bytes // 2**20} MB")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


class Connection:
    """Uses no proxy from the environment and follows no redirect."""

    def __init__(self, address: Address) -> None:
        self.root = address.root
        headers = {"Accept-Encoding": "identity"}
        if address.key:
            headers["Authorization"] = f"Bearer {address.key}"
        tls_context = ssl.create_default_context() if self.root.startswith("https") else False

        def create_client(keepalive_count: int) -> httpx.AsyncClient:
            return httpx.AsyncClient(
                base_url=self.root,
                headers=headers,
                auth=address.login,
                verify=tls_context,
                trust_env=False,
                follow_redirects=False,
                timeout=httpx.Timeout(None, connect=RESPONSE_TIMEOUT_SECONDS),
                limits=httpx.Limits(
                    max_connections=None, max_keepalive_connections=keepalive_count
                ),
            )

        # A keep-alive connection may close as it is reused, which would look like a crash.
        self._clients = {"GET": create_client(4), "POST": create_client(0)}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def start[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Cancelling the future disconnects."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def post(
        self, path: str, content: AsyncIterator[bytes], content_length: int, max_bytes: int
    ) -> AbstractAsyncContextManager[httpx.Response]:
        """Streams a JSON body. Reading over `max_bytes` raises `ResponseTooLargeError`."""
        headers = {"Content-Type": "application/json", "Content-Length": str(content_length)}
        return self._open("POST", path, max_bytes, content=content, headers=headers)

    async def post_json(self, path: str, body: object) -> None:
        """Returns when the response's headers arrive. There is no timeout."""
        async with self._open("POST", path, MAX_RESPONSE_BYTES, json=body):
            return

    @asynccontextmanager
    async def _open(
        self, method: str, path: str, max_bytes: int, **request: Any
    ) -> AsyncIterator[httpx.Response]:
        async with self._clients[method].stream(method, path, **request) as response:
            # Compression was not requested, and would bypass `max_bytes`.
            response.headers.pop("Content-Encoding", None)
            response.stream = _LimitedStream(response.stream, max_bytes)
            yield response
        # The stream refers to its response, and that cycle would keep each body until a collection.
        response.stream = httpx.ByteStream(b"")

    async def fetch(self, path: str, timeout_seconds: float | None) -> httpx.Response:
        """`timeout_seconds` applies to the whole response."""
        try:
            async with (
                asyncio.timeout(timeout_seconds),
                self._open("GET", path, MAX_RESPONSE_BYTES) as response,
            ):
                await response.aread()
                return response
        except TimeoutError:
            raise httpx.ReadTimeout(f"no answer within {timeout_seconds:g} s") from None

    def get(self, path: str, timeout_seconds: float = RESPONSE_TIMEOUT_SECONDS) -> httpx.Response:
        return self.start(self.fetch(path, timeout_seconds)).result()

    def get_object(
        self, path: str, timeout_seconds: float = RESPONSE_TIMEOUT_SECONDS
    ) -> dict[str, Any]:
        """Returns the JSON object at `path`, or an empty one after any failure."""
        with suppress(httpx.HTTPError, ValueError, RecursionError):
            if isinstance(value := self.get(path, timeout_seconds).raise_for_status().json(), dict):
                return value
        return {}

    def close(self) -> None:
        if self._loop.is_closed():
            return
        self.start(self._disconnect()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _disconnect(self) -> None:
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=1)
        for client in self._clients.values():
            await client.aclose()
        await self._loop.shutdown_asyncgens()


def describe_failure(error: BaseException) -> str:
    if isinstance(error, httpx.ConnectTimeout):
        return f"no connection within {RESPONSE_TIMEOUT_SECONDS:g} s"
    cause = error
    while inner := (
        cause.exceptions[0]
        if isinstance(cause, BaseExceptionGroup)
        else cause.__cause__ or cause.__context__
    ):
        cause = inner
    if isinstance(cause, ConnectionError) and cause.errno:
        return os.strerror(cause.errno).lower()
    return make_excerpt(str(error) or type(error).__name__)


def extract_error_message(body: str) -> str:
    """The message of an error in any of the usual shapes, or else the start of the text."""
    value: Any = body
    with suppress(ValueError, RecursionError):
        value = json.loads(body)
    for key in ("error", "message", "detail"):
        value = value.get(key, value) if isinstance(value, dict) else value
    return make_excerpt(str(value))


def make_excerpt(text: str) -> str:
    # Redacted before it is truncated, since part of a secret would not be recognized.
    return " ".join(redact(text[: 20 * _MAX_EXCERPT_LENGTH]).split())[:_MAX_EXCERPT_LENGTH]
