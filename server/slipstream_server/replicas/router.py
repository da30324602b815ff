"""Several replicas, as one."""

import asyncio
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Sequence

from slipstream_server.errors import InvalidRequest
from slipstream_server.orchestrator.loop import OrchestratorOptions
from slipstream_server.orchestrator.messages import Request, Update, Vocabulary
from slipstream_server.replicas.balance import ALONE, Balancer, Seat
from slipstream_server.replicas.replica import Replica
from slipstream_server.replicas.wire import IDS_PER_FRONT_END

log = logging.getLogger(__name__)


class Router:
    def __init__(
        self, replicas: Sequence[Replica], queueing: OrchestratorOptions, seat: Seat = ALONE
    ) -> None:
        self.seat = seat
        self.first_request_id = seat.number * IDS_PER_FRONT_END
        self.replicas = replicas
        # Each planned with the memory that it found, so they can differ a little.
        self.limits = min((replica.limits for replica in replicas), key=lambda x: x.page_count)
        first, count = replicas[0].info, len(replicas)
        self.info = dataclasses.replace(
            first,
            chips=first.chips * (1 if first.platform == "cpu" else count),
            weight_bytes=first.weight_bytes * count,
            cache_bytes=sum(replica.info.cache_bytes for replica in replicas),
        )
        self.balancer = Balancer(
            count,
            self.limits,
            queue=queueing.max_queued_requests,
            prefix_caching=queueing.prefix_caching,
            seat=seat,
        )
        self.failure: str | None = None  # Of the first replica that failed.
        self.failed = asyncio.Event()

    async def start(
        self,
        on_updates: Callable[[list[Update]], None],
        on_failure: Callable[[list[int], str], None],  # The requests that were lost, and why.
    ) -> None:
        def receive(index: int, updates: list[Update]) -> None:
            self.balancer.record(updates)
            if self.seat.of > 1:
                stats = self.replicas[index].stats
                self.balancer.observe(index, stats.running + stats.waiting)
            on_updates(updates)

        def fail(index: int, cause: str) -> None:
            cause = f"replica {index} has stopped serving: {cause}"
            if self.seat.number == 0:
                log.error("%s", cause[0].upper() + cause[1:])
            self.failure = self.failure or cause
            self.failed.set()
            on_failure(self.balancer.requests_on(index), cause)

        for index, replica in enumerate(self.replicas):
            hearers = (receive, self.balancer.hear_of, fail)
            await replica.start(*(functools.partial(each, index) for each in hearers))

    async def learn(self, vocabulary: Vocabulary) -> None:
        """Returns once all can compile grammars. Getting there would stall running streams."""
        await asyncio.gather(*(replica.learn(vocabulary) for replica in self.replicas))

    async def submit(self, requests: Sequence[Request]) -> None:
        """Returns once all are queued, or raises why some were refused. Then abort them all."""
        if len(requests) > (capacity := self.balancer.capacity * len(self.replicas)):
            raise InvalidRequest(
                f"the request asks for {len(requests)} completions, "
                f"and the server holds at most {capacity} at once"
            )
        shares: dict[int, list[Request]] = {}
        for _, same_prompt in itertools.groupby(requests, lambda request: request.prompt):
            # Choices stay together, to share their prompt, as far as they can run together.
            while group := list(itertools.islice(same_prompt, self.limits.max_sequences)):
                shares.setdefault(index := self.balancer.place(group), []).extend(group)
                if self.seat.of > 1 and (keys := self.balancer.keys_of(group[0].id)):
                    self.replicas[index].tell_others(keys)
        for verdict in [self.replicas[index].submit(share) for index, share in shares.items()]:
            if refusal := await verdict:
                raise refusal

    async def profile(self, folder: str | None) -> None:
        """Starts a profile of each replica, or with None finishes them."""
        verdicts = (
            replica.profile(folder and f"{folder}/replica-{index}")
            for index, replica in enumerate(self.replicas)
        )
        if refusal := next(filter(None, await asyncio.gather(*verdicts)), None):
            raise InvalidRequest(str(refusal))

    def abort(self, request_id: int) -> None:
        if (index := self.balancer.end(request_id)) is not None:
            self.replicas[index].abort(request_id)

    def stop(self) -> None:
        for replica in self.replicas:
            replica.stop()
