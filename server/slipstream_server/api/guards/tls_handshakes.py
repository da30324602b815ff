"""Puts TLS handshakes on the HTTP port under the limits on connections.

Under uvicorn's own TLS, a connection is unknown to us until its handshake is over. Silent ones
could use up the process's files, for the event loop's 60 s each.
"""

import asyncio
import contextlib
import functools
import socket
import ssl
from collections.abc import Callable
from typing import Any

from slipstream_server.api.guards.http_connection import ConnectionPool


class Handshakes:
    def __init__(self, pool: ConnectionPool, tls: ssl.SSLContext) -> None:
        self._pool, self._tls, self._connection = pool, tls, pool.protocol()
        self._tasks: dict[asyncio.Task[None], None] = {}  # The oldest is first.

    def protocol(self, **keywords: Any) -> asyncio.Protocol:
        """uvicorn calls this for each connection that it accepts."""
        return _Accepted(functools.partial(self._begin, keywords))

    def _begin(self, keywords: dict[str, Any], link: socket.socket) -> None:
        if self._tasks and len(self._tasks) >= self._pool.room:
            del self._tasks[oldest := next(iter(self._tasks))]
            oldest.cancel()
        self._tasks[task := asyncio.create_task(self._shake_hands(keywords, link))] = None
        task.add_done_callback(functools.partial(self._end, link))

    async def _shake_hands(self, keywords: dict[str, Any], link: socket.socket) -> None:
        with contextlib.suppress(OSError):  # The client has left, is late, or speaks no TLS.
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: self._connection(**keywords),
                socket.socket(fileno=link.detach()),
                ssl=self._tls,
                ssl_handshake_timeout=self._pool.caps.receive_timeout,
            )

    def _end(self, link: socket.socket, task: asyncio.Task[None]) -> None:
        self._tasks.pop(task, None)
        link.close()  # It is still ours only if the task was cancelled before it began.


class _Accepted(asyncio.Protocol):
    """Takes the socket from its transport. uvloop would read the client's greeting before
    `start_tls` could begin."""

    def __init__(self, take: Callable[[socket.socket], None]) -> None:
        self._take = take

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        with contextlib.suppress(OSError):  # The process has no file to spare.
            self._take(transport.get_extra_info("socket").dup())
        transport.abort()
