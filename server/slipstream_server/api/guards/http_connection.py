"""An HTTP connection that cannot hold the server's memory, time or files without bound.

uvicorn limits none of these: a header's size, the time to send a request, pipelined requests, and
the time that a reply may lie unread.
"""

import asyncio
import math
import time
from collections import OrderedDict
from http import HTTPStatus
from typing import Any

import httptools
import msgspec
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from slipstream_server.api.json_responses import ErrorResponse
from slipstream_server.config.caps import Caps
from slipstream_server.errors import NotReading
from slipstream_server.service.request_log import LogEntry, logged
from slipstream_server.telemetry.metrics import FrontEndMetrics

# Keys in a request's ASGI scope.
IS_SURPLUS = "slipstream.is_surplus"  # Present if the connection is over the limit.
ENTRY = "slipstream.entry"  # The request's `LogEntry`.
WRITE_CHUNK = "slipstream.write_chunk"  # The connection's `write_chunk`.

_MAX_HEAD_BYTES = 64 * 2**10
_LARGE_HEAD = f"the request's headers are larger than {_MAX_HEAD_BYTES} bytes"
_SWEEP_SECONDS = 0.25
_IDLE_HEAD_SECONDS = 1  # A connection whose headers take longer counts as idle.
# At the limit, a new connection replaces the one that has been idle longest. If none is idle, the
# server accepts up to 10% more, for this long each, to refuse them clearly or to answer a probe.
_SURPLUS_SECONDS = 2
_FEWEST_SURPLUS = 16


class ConnectionPool:
    def __init__(self, caps: Caps, metrics: FrontEndMetrics) -> None:
        self.caps, self.metrics = caps, metrics
        self.admitted: set[Connection] = set()
        self.surplus: set[Connection] = set()
        self.idle: OrderedDict[Connection, float] = OrderedDict()  # Since when, earliest first.

    @property
    def room(self) -> int:
        """How many more connections may be open, with the surplus ones."""
        most = self.caps.max_connections
        return most + max(_FEWEST_SURPLUS, most // 10) - len(self.admitted) - len(self.surplus)

    def protocol(self) -> type["Connection"]:
        return type("Connection", (Connection,), {"pool": self})

    async def sweep(self) -> None:
        """Checks all the timeouts in one pass, which costs less than timers for each request."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = time.monotonic()
            for connection in [*self.admitted, *self.surplus]:
                connection.check(now)

    def admit(self, connection: "Connection") -> bool:
        if len(self.admitted) >= self.caps.max_connections and self.idle:
            oldest = next(iter(self.idle))
            self.remove(oldest)
            oldest.transport.abort()
        has_room = len(self.admitted) < self.caps.max_connections
        (self.admitted if has_room else self.surplus).add(connection)
        return has_room

    def remove(self, connection: "Connection") -> None:
        self.admitted.discard(connection)
        self.surplus.discard(connection)
        self.idle.pop(connection, None)


class _Stop(Exception):
    """Stops the parser."""


class Connection(HttpToolsProtocol):
    pool: ConnectionPool

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._timeout = self.pool.caps.receive_timeout
        self._deadline = math.inf  # When the current request must have arrived.
        self._is_mid_request = True  # A new connection must send a request in time.
        self._head_bytes = 0
        self._plain_head = b""  # A request's head, rewritten without its Upgrade header.
        self._ignores_input = self._is_last_request = False
        self._unsent, self._last_sent_at = 0, time.monotonic()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if not self.pool.admit(self):
            self._timeout, self.app = _SURPLUS_SECONDS, self._as_surplus
            if self.pool.room < 0:
                transport.abort()
        self._deadline = time.monotonic() + self._timeout

    def connection_lost(self, exc: Exception | None) -> None:
        self.pool.remove(self)
        # After a reset, uvicorn's timer for idle connections would keep this one for minutes.
        super().data_received(b"")
        super().connection_lost(exc)

    def check(self, now: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        if not unsent or unsent < self._unsent:
            self._last_sent_at = now
        self._unsent = unsent
        is_arriving = (
            self._is_mid_request and now < self._deadline - self._timeout + _IDLE_HEAD_SECONDS
        )
        if now - self._last_sent_at > (seconds := self.pool.caps.send_timeout):
            if entry := self._entry:
                entry.record_error(NotReading.for_seconds(seconds))
            self.transport.abort()
        elif now > self._deadline:
            late = f"the request did not arrive in {self._timeout:g} seconds (--receive-timeout)"
            self._refuse(408, late)
        elif self in self.pool.admitted and not (unsent or self._is_answering or is_arriving):
            idle_since = self.pool.idle.setdefault(self, now)
            if now - idle_since > self.timeout_keep_alive:  # A blank line stops uvicorn's timer.
                self.transport.close()

    def data_received(self, data: bytes) -> None:
        if self._ignores_input:
            return
        self.pool.idle.pop(self, None)
        self._deadline = min(self._deadline, time.monotonic() + self._timeout)
        self._head_bytes += len(data)
        super().data_received(b"")  # Stops uvicorn's timer for idle connections.
        self._parse(data)
        if self._head_bytes > _MAX_HEAD_BYTES and not self._ignores_input:
            self._refuse(431, _LARGE_HEAD)
        elif not self._is_mid_request:  # Blank lines may follow a request.
            self._deadline = math.inf

    def on_message_begin(self) -> None:
        if self._is_answering:
            # A pipelined request. HTTP lets a server close instead, and the client then resends it.
            self._ignores_input, self._deadline, self.cycle.keep_alive = True, math.inf, False
            raise _Stop
        self._is_mid_request = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(x) + len(y) for x, y in self.headers) > _MAX_HEAD_BYTES:
            self._refuse(431, _LARGE_HEAD)
            raise _Stop
        if self.parser.should_upgrade() and b"upgrade" in dict(self.headers):
            kept = [b"%s: %s\r\n" % each for each in self.headers if each[0] != b"upgrade"]
            start = self.parser.get_method(), self.url, self.parser.get_http_version().encode()
            self._plain_head = b"%s %s HTTP/%s\r\n%s\r\n" % (*start, b"".join(kept))
            return
        self.scope[WRITE_CHUNK] = self.write_chunk  # type: ignore[literal-required]
        super().on_headers_complete()
        # Closing under a body that is still arriving would reset the connection, and the client
        # would never see why it was refused.
        self._is_last_request = not self.cycle.keep_alive or self in self.pool.surplus
        self.cycle.keep_alive = True

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._plain_head:
            return
        self._is_mid_request, self._head_bytes = False, 0
        super().on_message_complete()
        if self._is_last_request:
            self.shutdown()

    def write_chunk(self, body: bytes) -> bool:
        """Writes part of a stream, unless that needs ASGI's `send`, which costs a token more."""
        if self.flow.write_paused or self.cycle.disconnected or not self.cycle.chunked_encoding:
            return False
        self.transport.write(b"%x\r\n%b\r\n" % (len(body), body))
        return True

    def _parse(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            # Java's client offers HTTP/2 unasked. The parser then takes the body for that
            # protocol's, and uvicorn would drop it.
            if head := self._plain_head:
                self._plain_head = b""
                self._parse(head + data[offer.args[0] :])
        except httptools.HttpParserError:
            if not self._ignores_input:
                self._refuse(400, "the request is not valid HTTP/1.1")

    @property
    def _entry(self) -> LogEntry | None:
        """The log entry of the latest request, if that has reached the app."""
        scope: dict[str, Any] = dict(self.cycle.scope) if self._is_answering else {}
        return scope.get(ENTRY)

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _refuse(self, status: int, message: str) -> None:
        self._ignores_input, self._deadline = True, math.inf
        is_answered = self.cycle is not None and self.cycle.scope is self.scope
        if not (self.transport.is_closing() or (is_answered and self.cycle.response_started)):
            path = self.cycle.scope["path"] if self._is_answering else ""
            body, named = msgspec.json.encode(ErrorResponse(message, status).content(path)), ""
            if entry := self._entry:
                entry.status, entry.cause, named = status, message, f"x-request-id: {entry.id}\r\n"
            elif self._head_bytes:  # A connection that has sent nothing has made no request.
                with logged("", "", self.pool.metrics) as entry:
                    entry.status, entry.cause = status, message
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n{named}"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        if self.cycle is not None:
            self.cycle.disconnected = True  # uvicorn then drops whatever the app writes.
        self.transport.close()

    async def _as_surplus(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[IS_SURPLUS] = True
        await self.config.loaded_app(scope, receive, send)
