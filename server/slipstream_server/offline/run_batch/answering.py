"""Hands each line to the HTTP app as a call, so a batch has every route that a server has."""

import asyncio
from collections.abc import Callable, Iterator

import msgspec
from starlette.types import ASGIApp, Message

from slipstream_server.api.http.app import create_app
from slipstream_server.api.json_responses import error_json
from slipstream_server.config.options import ServerOptions
from slipstream_server.errors import Unavailable
from slipstream_server.offline.batch import await_a_replica, room_in, run_workers
from slipstream_server.offline.opening import Restarts
from slipstream_server.offline.run_batch.input_file import Line, Request
from slipstream_server.offline.run_batch.output_file import Reply, request_id_of
from slipstream_server.service.service import Service

_BUSY_SECONDS = 0.5


async def answer_lines(
    service: Service,
    options: ServerOptions,
    restarts: Restarts,
    lines: Iterator[Line],
    on_reply: Callable[[Line, Reply], None],
) -> None:
    """A line is read only when there is room for it. Raises if the replicas are lost for good."""
    app = create_app(service, options, None)

    async def answer(line: Line) -> Reply:
        if isinstance(line.request, str):
            await asyncio.sleep(0)  # A long run of bad lines must not hold up the others.
            content = error_json(line.request, 400, code="invalid_line")
            return Reply(400, msgspec.json.encode(content))
        # Neither a busy service nor a lost replica is the line's fault, so neither is its reply.
        losses = 0
        while losses <= restarts.limit:
            await await_a_replica(service, restarts)
            reply = await _post(app, line.request, request_id_of(line))
            if reply.status == 429:
                await asyncio.sleep(_BUSY_SECONDS)
            elif reply.status == 503:
                losses += 1
            else:
                return reply
        cause = msgspec.json.decode(reply.body)["error"]["message"]
        raise Unavailable(f"line {line.number} was tried {losses} times (--max-restarts): {cause}")

    async def work() -> None:
        for line in lines:
            on_reply(line, await answer(line))

    await run_workers(work, room_in(service))


async def _post(app: ASGIApp, request: Request, request_id: str) -> Reply:
    unread, sent = [bytes(request.body)], list[Message]()

    async def receive() -> Message:
        if not unread:  # The app now listens for a hang-up, which never comes.
            await asyncio.Future()
        return {"type": "http.request", "body": unread.pop()}

    async def send(message: Message) -> None:
        sent.append(message)

    path = request.url.rstrip("/")  # The app would answer a last slash with a redirect.
    scope = {
        "type": "http",
        "method": request.method,
        "path": path,
        "raw_path": path.encode(),
        "query_string": b"",
        "headers": [(b"host", b"localhost"), (b"x-request-id", request_id.encode())],
    }
    await app(scope, receive, send)
    # The app turns a cancellation into a reply, as a server that is shutting down must.
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
    start, *parts = sent
    return Reply(start["status"], b"".join(part.get("body", b"") for part in parts))
