"""Several replicas, as one."""

import asyncio
import functools
import itertools
from collections.abc import Callable, Sequence

from slipstream_engine.contract import EngineInfo, Limits
from slipstream_server.errors import InvalidRequest, Overloaded
from slipstream_server.orchestrator.loop import OrchestratorOptions
from slipstream_server.orchestrator.messages import Request, Update, Vocabulary
from slipstream_server.processes.channel import frame
from slipstream_server.processes.control import Engine, whole_of
from slipstream_server.replica import wire
from slipstream_server.routing.balancer import ALONE, Balancer, Seat
from slipstream_server.routing.replica_client import Hearers, Replica


class Router:
    def __init__(
        self, replicas: Sequence[Replica], queueing: OrchestratorOptions, seat: Seat = ALONE
    ) -> None:
        self.seat = seat
        self.first_request_id = (seat.restarts * seat.of + seat.number) * wire.IDS_PER_FRONT_END
        self.replicas = replicas
        _, self.limits = self._whole()
        self.balancer = Balancer(
            len(replicas),
            self.limits,
            queue=queueing.max_queued_requests,
            prefix_caching=queueing.prefix_caching,
            seat=seat,
        )
        self._last_loss = "they are starting"

    @property
    def info(self) -> EngineInfo:
        """As of now, since a restarted replica may have taken other fallbacks."""
        return self._whole()[0]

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
    ) -> None:
        def receive(index: int, updates: list[Update]) -> None:
            self.balancer.record(updates)
            if self.seat.of > 1:
                stats = self.replicas[index].stats
                self.balancer.observe(index, stats.running + stats.waiting)
            on_updates(updates)

        def up(index: int) -> None:
            self.balancer.regain(index)
            on_change()

        def down(index: int, cause: str) -> None:
            self._last_loss = f"replica {index} has stopped serving: {cause}"
            on_loss(self.balancer.lose(index), self._last_loss)
            on_change()

        hello = frame(wire.Hello(self.first_request_id, vocabulary))
        for index, replica in enumerate(self.replicas):
            self.balancer.lose(index)  # Until it answers.
            hearers = (receive, self.balancer.hear_of, up, down)
            replica.start(hello, Hearers(*(functools.partial(each, index) for each in hearers)))

    async def submit(self, requests: Sequence[Request]) -> None:
        """Returns once all are queued, or raises why some were refused. Then abort them all."""
        if len(requests) > (capacity := self.balancer.capacity * len(self.replicas)):
            raise InvalidRequest(
                f"the request asks for {len(requests)} completions, "
                f"and the server holds at most {capacity} at once (--max-queued-requests)"
            )
        for verdict in self._send(requests, moved=False):
            if refusal := await verdict:
                raise Overloaded(refusal)

    def move(self, requests: Sequence[Request]) -> None:
        """For lost completions of one client request. No queue refuses them."""
        self._send(requests, moved=True)

    async def profile(self, folder: str | None) -> None:
        """Starts a profile of each replica, or with None finishes them."""
        verdicts = (
            replica.profile(folder and f"{folder}/replica-{index}")
            for index, replica in enumerate(self.replicas)
            if replica.is_up
        )
        if refusal := next(filter(None, await asyncio.gather(*verdicts)), None):
            raise InvalidRequest(refusal)

    def abort(self, request_id: int) -> None:
        if (index := self.balancer.end(request_id)) is not None:
            self.replicas[index].abort(request_id)

    def stop(self) -> None:
        for replica in self.replicas:
            replica.stop()

    def _whole(self) -> tuple[EngineInfo, Limits]:
        return whole_of([Engine(x.limits, x.info) for x in self.replicas])

    def _send(
        self, requests: Sequence[Request], *, moved: bool
    ) -> list[asyncio.Future[str | None]]:
        shares: dict[int, list[Request]] = {}
        for _, same_prompt in itertools.groupby(requests, lambda request: request.prompt):
            # Choices stay together, to share their prompt, as far as they can run together.
            while group := list(itertools.islice(same_prompt, self.limits.max_sequences)):
                shares.setdefault(index := self.balancer.place(group), []).extend(group)
                if self.seat.of > 1 and (keys := self.balancer.keys_of(group[0].id)):
                    self.replicas[index].tell_others(keys)
        return [self.replicas[at].submit(share, moved=moved) for at, share in shares.items()]
