"""Sends a generation over HTTP, whole or as server-sent events, and aborts it on a disconnect."""

import abc
import asyncio
import time
from collections.abc import AsyncIterator, Callable

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from slipstream_server.api.guards.http_connection import WRITE_CHUNK
from slipstream_server.api.json_responses import Json, error_response, json_response
from slipstream_server.errors import ServiceError
from slipstream_server.service.generation import Generation
from slipstream_server.service.thread_pool import LARGE_BYTES

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Tells nginx not to buffer the stream.
]
# A proxy cuts a stream that is silent for long. Ours is silent for at most twice these seconds.
_KEEP_ALIVE_SECONDS = 5
_KEEP_ALIVE = b": keep-alive\n\n"  # Clients of server-sent events ignore such a comment.


class AbortingResponse(Response, abc.ABC):
    """Aborts its generation as soon as the client disconnects.

    Starlette notices a disconnect only when it next writes, which may be never for a request that
    is queued or not streamed.
    """

    def __init__(self, generation: Generation, *, streamed: bool) -> None:
        super().__init__()
        self._generation = generation
        self._streamed = streamed

    @abc.abstractmethod
    async def _whole(self) -> Json:
        """May raise, since no status has been sent yet."""

    @abc.abstractmethod
    def _events(self) -> AsyncIterator[bytes]:
        """What to write for each batch of deltas, even if empty. A failure must be an event."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = asyncio.create_task(
            self._send_events(send, scope[WRITE_CHUNK])
            if self._streamed
            else self._send_whole(scope, receive, send)
        )
        # The body has been read, so the next message can only be the disconnect.
        disconnect = asyncio.ensure_future(receive())
        timeout = _KEEP_ALIVE_SECONDS if self._streamed else None
        try:
            while not (answer.done() or disconnect.done()):
                self._generation.poll()
                await asyncio.wait(
                    [answer, disconnect], timeout=timeout, return_when=asyncio.FIRST_COMPLETED
                )
            if answer.done():
                answer.result()
        finally:
            answer.cancel()
            disconnect.cancel()
            self._generation.close()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = json_response(await self._whole())
        except ServiceError as error:
            response = error_response(error)
        self._generation.close()  # From here on, the middleware counts the reply's bytes.
        await response(scope, receive, send)

    async def _send_events(self, send: Send, write_chunk: Callable[[bytes], bool]) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        sent_at = time.monotonic()
        async for body in self._events():
            if body or time.monotonic() - sent_at >= _KEEP_ALIVE_SECONDS:
                # The middleware sends a large body in parts, as fast as the client reads them.
                if len(body := body or _KEEP_ALIVE) > LARGE_BYTES or not write_chunk(body):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                sent_at = time.monotonic()
        await send({"type": "http.response.body"})


def data_event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def named_event(content: Json) -> bytes:
    return b"event: %s\n%s" % (content["type"].encode(), data_event(content))
