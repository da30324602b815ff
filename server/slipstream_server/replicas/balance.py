"""Chooses the replica for each prompt. Pure bookkeeping, like the scheduler.

Work is counted in tokens still to compute. Which replica holds which prefix is a guess, made from
what each was sent and has said. A wrong guess costs time, and never changes an answer.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from slipstream_engine.contract import Limits
from slipstream_server.orchestrator.messages import Request, Update

# Chat clients allow the whole context and use little of it, so no answer counts for more.
_LONGEST_ANSWER = 512
# A replica that holds the prefix is "much busier" past this share of extra work,
_BUSIER_SHARE = 0.5
# plus this many tokens and those that it saves. That part shrinks each time the same prefix is
# asked for, since a popular one is worth having everywhere.
_BUSIER_TOKENS = 2 * _LONGEST_ANSWER


class _Load:
    def __init__(self) -> None:
        self.sequences = 0
        self.work = 0
        self.last_chosen = 0
        # By the key of a full page, least recent first: how often a prompt's match ended there.
        self.pages: OrderedDict[int, int] = OrderedDict()

    def matching(self, keys: Sequence[int]) -> int:
        return next((index for index, key in enumerate(keys) if key not in self.pages), len(keys))


@dataclass(slots=True)
class _Ticket:
    replica: int
    tokens: list[int]  # The prompt, and the answer so far.
    end: int  # How many those can become.
    work: int


class Balancer:
    def __init__(self, replicas: int, limits: Limits, *, queue: int, prefix_caching: bool) -> None:
        self._limits = limits
        self._capacity = limits.max_sequences + queue
        self._follows_prefixes = prefix_caching and replicas > 1
        self._loads = [_Load() for _ in range(replicas)]
        self._tickets: dict[int, _Ticket] = {}
        self._choices = 0

    def outstanding_work(self) -> list[int]:
        return [load.work for load in self._loads]

    def requests_on(self, replica: int) -> list[int]:
        return [id_ for id_, ticket in self._tickets.items() if ticket.replica == replica]

    def place(self, requests: Sequence[Request]) -> int:
        """The replica for requests that share a prompt."""
        prompt = requests[0].prompt
        keys = self._keys(prompt)
        load = self._choose(keys, len(requests))
        replica, found = self._loads.index(load), load.matching(keys)
        if found:
            load.pages[keys[found - 1]] += 1
        self._remember(load, keys)
        load.last_chosen = self._choices = self._choices + 1
        uncached = len(prompt) - found * self._limits.page_size
        for request in requests:
            work = uncached + min(request.max_tokens, _LONGEST_ANSWER)
            end = len(prompt) + request.max_tokens
            self._tickets[request.id] = _Ticket(replica, list(prompt), end, work)
            load.sequences += 1
            load.work += work
            uncached = len(prompt) % self._limits.page_size
        return replica

    def record(self, updates: Iterable[Update]) -> None:
        for update in updates:
            if ticket := self._tickets.get(update.request_id):
                ticket.tokens += update.tokens
                work = min(ticket.end - len(ticket.tokens), _LONGEST_ANSWER)
                self._loads[ticket.replica].work += work - ticket.work
                ticket.work = work
                if update.finish:
                    self.end(update.request_id)

    def end(self, request_id: int) -> int | None:
        """Forgets a request, and gives its replica unless it had already ended."""
        if (ticket := self._tickets.pop(request_id, None)) is None:
            return None
        load = self._loads[ticket.replica]
        load.sequences -= 1
        load.work -= ticket.work
        self._remember(
            load, self._keys(ticket.tokens[:-1])
        )  # A chat's next turn starts with these.
        return ticket.replica

    def _choose(self, keys: Sequence[int], count: int) -> _Load:
        # Best of all is to start at once, and next best is not to be refused.
        open_now, queueing = (
            [load for load in self._loads if load.sequences + count <= room]
            for room in (self._limits.max_sequences, self._capacity)
        )
        loads = sorted(open_now or queueing or self._loads, key=lambda x: (x.work, x.last_chosen))
        idlest, holder = loads[0], max(loads, key=lambda load: load.matching(keys))
        if holder is idlest:
            return idlest
        found = holder.matching(keys)
        saved = (found - idlest.matching(keys)) * self._limits.page_size
        uses = sum(load.pages.get(keys[found - 1], 0) for load in self._loads)
        slack = (_BUSIER_TOKENS + saved) / (1 + uses) ** 2
        return holder if holder.work <= idlest.work * (1 + _BUSIER_SHARE) + slack else idlest

    def _keys(self, tokens: Sequence[int]) -> list[int]:
        size, keys = self._limits.page_size, [0]
        for end in range(size, len(tokens) + 1 if self._follows_prefixes else 0, size):
            keys.append(hash((keys[-1], *tokens[end - size : end])))
        return keys[1:]

    def _remember(self, load: _Load, keys: Sequence[int]) -> None:
        """Evicts as a replica does: the end of a prefix before its start."""
        for key in reversed(keys):
            load.pages[key] = load.pages.pop(key, 0)
        while len(load.pages) > self._limits.page_count:
            load.pages.popitem(last=False)
