"""A replica as the front end's event loop sees it: the near end of its socket."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from slipstream_server.errors import Overloaded, ServiceError, Unavailable
from slipstream_server.orchestrator.messages import Report, Request, Stats, Update, Vocabulary
from slipstream_server.replicas import wire


class Link(NamedTuple):
    socket: socket.socket
    ready: wire.Ready


class Replica(asyncio.Protocol):
    def __init__(self, link: socket.socket, ready: wire.Ready, *, step_timeout: float) -> None:
        self.limits = ready.limits
        self.info = ready.info
        self.stats = Stats()
        self._link = link
        self._step_timeout = step_timeout
        self._received = bytearray()
        self._verdicts: deque[asyncio.Future[ServiceError | None]] = deque()
        self._unfinished: set[int] = set()
        self._last_progress = 0.0
        self._ended = False
        self._why_ended = "the replica has stopped"

    async def start(
        self,
        on_updates: Callable[[list[Update]], None],
        on_placed: Callable[[list[int]], None],
        on_failure: Callable[[str], None],
    ) -> None:
        self._on_updates, self._on_placed, self._on_failure = on_updates, on_placed, on_failure
        self._loop = asyncio.get_running_loop()
        self._transport, _ = await self._loop.create_unix_connection(lambda: self, sock=self._link)
        self._watch()

    def submit(self, requests: Sequence[Request]) -> asyncio.Future[ServiceError | None]:
        """The future gives None once they are queued, or why not. Abort them in that case."""
        if not self._has_work:
            self._last_progress = self._loop.time()
        self._unfinished.update(request.id for request in requests)
        return self._ask(wire.Submit(requests))

    def learn(self, vocabulary: Vocabulary) -> asyncio.Future[ServiceError | None]:
        return self._ask(vocabulary)

    def profile(self, folder: str | None) -> asyncio.Future[ServiceError | None]:
        return self._ask(wire.Profile(folder))

    def tell_others(self, keys: list[int]) -> None:
        self._send(wire.Tell(keys))

    def abort(self, request_id: int) -> None:
        self._unfinished.discard(request_id)
        self._send(wire.Abort(request_id))

    def stop(self) -> None:
        """Its process finishes the running step, and ends."""
        self._ended = True
        self._transport.abort()
        while self._verdicts:
            self._settle(Unavailable(self._why_ended))

    def data_received(self, data: bytes) -> None:
        self._received += data
        for body in wire.take_frames(self._received):
            match None if self._ended else wire.decode_event(body):
                case wire.Stepped(report):
                    self._receive(report)
                case wire.Verdict(refusal):
                    self._settle(Overloaded(refusal) if refusal else None)
                case wire.Placed(keys):
                    self._on_placed(keys)
                case wire.Failed(cause):
                    self._fail(cause)

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("its process has died")

    @property
    def _has_work(self) -> bool:
        # A step may be stuck although all who waited for it have hung up.
        return bool(self._unfinished or self.stats.running or self.stats.waiting)

    def _ask(self, command: wire.Command) -> asyncio.Future[ServiceError | None]:
        self._verdicts.append(verdict := self._loop.create_future())
        self._send(command)
        if self._ended:
            self._settle(Unavailable(self._why_ended))
        return verdict

    def _send(self, command: wire.Command) -> None:
        if not self._transport.is_closing():
            self._transport.write(wire.frame(command))

    def _receive(self, report: Report) -> None:
        self.stats, self._last_progress = report.stats, self._loop.time()
        self._unfinished -= {update.request_id for update in report.updates if update.finish}
        self._on_updates(report.updates)

    def _settle(self, refusal: ServiceError | None) -> None:
        if not (verdict := self._verdicts.popleft()).cancelled():
            verdict.set_result(refusal)

    def _watch(self) -> None:
        """Health means progress while work waits."""
        waited = self._loop.time() - self._last_progress if self._has_work else 0
        if waited >= self._step_timeout:
            self._fail(f"a step has not finished in {self._step_timeout:g} seconds")
        elif not self._ended:
            self._loop.call_later(self._step_timeout - waited, self._watch)

    def _fail(self, cause: str) -> None:
        if not self._ended:
            self.stats = self.stats._replace(running=0, waiting=0, pages_in_use=0)
            self._why_ended += f": {cause}"
            self.stop()
            self._on_failure(cause)
