"""Sends each request to a replica, and reports the replicas' outputs and losses."""

import asyncio
import functools
import itertools
from collections.abc import Callable, Sequence

from slipstream_engine.contract import EngineInfo, Limits
from slipstream_server.config.options import ServerOptions
from slipstream_server.errors import InvalidRequest, Overloaded
from slipstream_server.orchestrator.messages import AdapterStats, Request, Update, Vocabulary
from slipstream_server.processes.control import LoadedEngine, combine_engines
from slipstream_server.replica import wire
from slipstream_server.routing.balancer import ONLY_FRONT_END, Balancer, FrontEndRank
from slipstream_server.routing.replica_client import Callbacks, ReplicaClient


class Router:
    def __init__(
        self,
        replicas: Sequence[ReplicaClient],
        options: ServerOptions,
        front_end: FrontEndRank = ONLY_FRONT_END,
    ) -> None:
        self.front_end = front_end
        block = front_end.restarts * front_end.count + front_end.rank
        self.first_request_id = block * wire.IDS_PER_FRONT_END
        self.replicas = replicas
        _, self.limits = self._combined()
        self.balancer = Balancer(
            len(replicas),
            self.limits,
            queue=options.max_queued_requests,
            prefix_caching=options.enable_prefix_caching,
            front_end=front_end,
            by_priority=options.scheduling_policy == "priority",
        )
        self._last_loss = "they are starting"

    @property
    def info(self) -> EngineInfo:
        """It is computed each time, since a restarted replica may have taken other fallbacks."""
        return self._combined()[0]

    @property
    def problem(self) -> str | None:
        """Why nothing may be submitted, if that is so."""
        if any(replica.is_up for replica in self.replicas):
            return None
        return f"no replica is serving; {self._last_loss}"

    def start(
        self,
        vocabulary: Vocabulary | None,
        on_updates: Callable[[list[Update]], None],
        on_loss: Callable[[list[int], str], None],  # The requests that were lost, and why.
        on_change: Callable[[], None],  # A replica has come or gone.
        on_up: Callable[[int], None],
        on_adapters_used: Callable[[Sequence[str]], None],
    ) -> None:
        def receive(index: int, updates: list[Update]) -> None:
            self.balancer.record(updates)
            if self.front_end.count > 1:
                stats = self.replicas[index].stats
                self.balancer.observe(index, stats.running + stats.waiting)
            on_updates(updates)

        def adapters_changed(index: int, before: AdapterStats) -> None:
            now = self.replicas[index].adapters
            self.balancer.note_adapters(index, now.on_device)
            on_adapters_used(before.running + now.running)

        def up(index: int) -> None:
            self.balancer.regain(index)
            on_up(index)
            on_change()

        def down(index: int, cause: str) -> None:
            self._last_loss = f"replica {index} has stopped serving: {cause}"
            on_loss(self.balancer.lose(index), self._last_loss)
            on_change()

        hello = wire.Hello(self.first_request_id, vocabulary)
        for index, replica in enumerate(self.replicas):
            self.balancer.lose(index)  # It counts as down until it answers.
            callbacks = (receive, self.balancer.note_prefix, adapters_changed, up, down)
            replica.start(hello, Callbacks(*(functools.partial(x, index) for x in callbacks)))

    async def submit(self, requests: Sequence[Request]) -> None:
        """Returns once all are queued. If it raises, the caller must abort every request."""
        if len(requests) > (capacity := self.balancer.capacity * len(self.replicas)):
            raise InvalidRequest(
                f"the request asks for {len(requests)} completions, "
                f"and the server holds at most {capacity} at once (--max-queued-requests)",
                code="limit_exceeded",
                reason="--max-queued-requests",
            )
        for ack in self._send(requests, moved=False):
            if refusal := await ack:
                raise Overloaded(refusal)

    def move(self, requests: Sequence[Request]) -> None:
        """Resubmits lost completions of one client request. A full queue does not refuse them."""
        self._send(requests, moved=True)

    async def profile(self, folder: str | None) -> None:
        """Starts a profile of each replica, or with None finishes them."""
        acks = (
            replica.ask(wire.Profile(folder and f"{folder}/replica-{index}"))
            for index, replica in enumerate(self.replicas)
            if replica.is_up
        )
        if refusal := next(filter(None, await asyncio.gather(*acks)), None):
            raise InvalidRequest(refusal)

    def abort(self, request_id: int) -> None:
        if (index := self.balancer.end(request_id)) is not None:
            self.replicas[index].send(wire.Abort(request_id))

    def stop(self) -> None:
        for replica in self.replicas:
            replica.stop()

    def _combined(self) -> tuple[EngineInfo, Limits]:
        return combine_engines([LoadedEngine(x.limits, x.info) for x in self.replicas])

    def _send(
        self, requests: Sequence[Request], *, moved: bool
    ) -> list[asyncio.Future[str | None]]:
        shares: dict[int, list[Request]] = {}
        for _, same_prompt in itertools.groupby(requests, lambda request: request.prompt):
            # Choices stay together, to share their prompt, as far as they can run together.
            while group := list(itertools.islice(same_prompt, self.limits.max_sequences)):
                shares.setdefault(index := self.balancer.place(group), []).extend(group)
                if self.front_end.count > 1 and (keys := self.balancer.keys_of(group[0].id)):
                    self.replicas[index].send(wire.PrefixRouted(keys))
        return [self.replicas[at].ask(wire.Submit.of(x, moved=moved)) for at, x in shares.items()]
