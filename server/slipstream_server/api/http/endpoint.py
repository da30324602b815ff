"""Takes a POST from its bytes to its handler's reply, unless the client hangs up first."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from slipstream_server.api.http.middleware import HOLD
from slipstream_server.config.caps import Caps
from slipstream_server.service.json_shape import parsed_bytes
from slipstream_server.service.request_model import RequestModel, parse
from slipstream_server.service.service import Service
from slipstream_server.service.thread_pool import LARGE_BYTES, request_size

Handler = Callable[[Service, Any], Awaitable[Response]]


def endpoint(
    service: Service, kind: type[RequestModel], handler: Handler
) -> Callable[[Request], Awaitable[Response]]:
    async def post(request: Request) -> Response:
        raw = await _read_body(request, service.caps, hold := request.scope[HOLD])
        return await _while_connected(request, prepare(raw, hold))

    async def prepare(raw: bytes, hold: Callable[[int], None]) -> Response:
        request_size.set(len(raw))
        if len(raw) > LARGE_BYTES:
            hold(parsed_bytes(raw, service.caps))
            body = await service.threads.run(parse, kind, raw, service.caps)
        else:  # Not worth a thread.
            body = parse(kind, raw, service.caps)
        service.adapters.pick(getattr(body, "model", None))  # It refuses an unknown name.
        return await handler(service, body)

    return post


async def _while_connected(request: Request, work: Awaitable[Response]) -> Response:
    """Cancels the work if the client hangs up. The body must have been read."""
    working, disconnect = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, disconnect], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else NoResponse()
    finally:
        working.cancel()
        disconnect.cancel()


class NoResponse(Response):
    """For a client that has hung up, so that no status is logged as if it had been sent."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pass


async def _read_body(request: Request, caps: Caps, hold: Callable[[int], None]) -> bytes:
    """Ignores the Content-Type, since `curl -d` calls everything a form."""
    if (promised := request.headers.get("content-length", "").lstrip("0")).isdecimal():
        caps.check("max_request_bytes", int(promised), "bytes")
    chunks, size = [], 0
    async for chunk in request.stream():
        size += len(chunk)
        caps.check("max_request_bytes", size, "bytes or more")
        hold(size)
        chunks.append(chunk)
    return b"".join(chunks)
