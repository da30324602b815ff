"""Chooses the replica for each prompt. Pure bookkeeping, like the scheduler.

Work is counted in tokens still to compute. Which replica holds which prefix is a guess, made from
what each was sent and has said. A wrong guess costs time, and never changes an answer.
"""

import zlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slipstream_engine.contract import Limits
from slipstream_server.orchestrator.messages import Request, Update

# Chat clients allow the whole context and use little of it, so no answer counts for more.
_LONGEST_ANSWER = 512
# A replica that holds the prefix is "much busier" past this share of extra work,
_BUSIER_SHARE = 0.5
# plus long answers in this share of its slots, and the tokens that it saves. That part shrinks as
# other prompts ask for the same prefix, since a popular one is worth having everywhere.
_BUSIER_SLOTS = 0.25


class Seat(NamedTuple):
    """A front end's place among those that share the replicas."""

    number: int = 0
    of: int = 1
    restarts: int = 0


ALONE = Seat()


@dataclass(slots=True)
class _Page:
    uses: int = 0  # Prompts whose match ended here, apart from those that went on from `rest`.
    rest: tuple[int, ...] | None = None  # Of the last prompt that had this as its last full page.


class _Load:
    def __init__(self, last_chosen: int) -> None:
        self.is_up = True
        self.sequences = 0
        self.work = 0
        self.foreign = 0  # Of the sequences, those of other front ends.
        self.last_chosen = last_chosen
        self.pages: OrderedDict[int, _Page] = OrderedDict()  # By key, least recent first.

    def matching(self, keys: Sequence[int]) -> int:
        return next((index for index, key in enumerate(keys) if key not in self.pages), len(keys))


@dataclass(slots=True)
class _Ticket:
    replica: int
    request: Request
    keys: Sequence[int]  # Of the prompt's full pages.
    rest: list[int]  # Its other tokens, and the answer so far.
    remaining: int
    work: int
    started: bool = False


class Balancer:
    def __init__(
        self, replicas: int, limits: Limits, *, queue: int, prefix_caching: bool, seat: Seat = ALONE
    ) -> None:
        self.capacity = limits.max_sequences + queue  # Of each replica.
        self._limits = limits
        self._follows_prefixes = prefix_caching and replicas > 1
        # Or in a burst all front ends would begin with the same replica.
        first = seat.number * replicas // seat.of
        self._loads = [_Load((index - first) % replicas - replicas) for index in range(replicas)]
        self._tickets: dict[int, _Ticket] = {}
        self._choices = 0

    def outstanding_work(self) -> list[int]:
        return [load.work for load in self._loads]

    @property
    def is_full(self) -> bool:
        return all(load.sequences >= self.capacity for load in self._loads if load.is_up)

    def lose(self, replica: int) -> list[int]:
        """Forgets a replica's cache and its requests, whose ids this gives."""
        lost = [id_ for id_, ticket in self._tickets.items() if ticket.replica == replica]
        for request_id in lost:
            del self._tickets[request_id]
        self._loads[replica] = _Load(self._loads[replica].last_chosen)
        self._loads[replica].is_up = False
        return lost

    def regain(self, replica: int) -> None:
        self._loads[replica].is_up = True

    def observe(self, replica: int, sequences: int) -> None:
        """Takes what a replica holds beyond our own requests for other front ends', half done."""
        load = self._loads[replica]
        change = max(-load.foreign, sequences - load.sequences)
        load.foreign += change
        load.sequences += change
        load.work += change * (_LONGEST_ANSWER // 2)

    def keys_of(self, request_id: int) -> list[int]:
        """Of its prompt's pages. Integers hash alike in every process, so others can use them."""
        return list(self._tickets[request_id].keys)

    def hear_of(self, replica: int, keys: Sequence[int]) -> None:
        """Of a prompt that another front end has placed."""
        self._remember(self._loads[replica], keys)

    def place(self, requests: Sequence[Request]) -> int:
        """The replica for requests that share a prompt. One must be up."""
        prompt, size = requests[0].prompt, self._limits.page_size
        root = self._root(requests[0], len(prompt))
        keys, rest = self._keys(root, prompt), prompt[len(prompt) // size * size :]
        load = self._choose(keys, len(requests))
        replica, found = self._loads.index(load), load.matching(keys)
        if keys and load.sequences + len(requests) <= self.capacity:  # Or it will be refused.
            if found:
                self._count_use(load.pages[keys[found - 1]], prompt[found * size :])
            self._remember(load, keys)
            load.pages[keys[-1]].rest = rest
        load.last_chosen = self._choices = self._choices + 1
        uncached = len(prompt) - found * size
        for request in requests:
            work = uncached + min(request.max_tokens, _LONGEST_ANSWER)
            self._tickets[request.id] = _Ticket(
                replica, request, keys, list(rest), request.max_tokens, work
            )
            load.sequences += 1
            load.work += work
            uncached = 0
        return replica

    def record(self, updates: Iterable[Update]) -> None:
        for request_id, tokens, _, finish, _, _ in updates:
            if ticket := self._tickets.get(request_id):
                ticket.rest += tokens
                ticket.remaining = left = ticket.remaining - len(tokens)
                work = left if left < _LONGEST_ANSWER else _LONGEST_ANSWER
                self._loads[ticket.replica].work += work - ticket.work
                ticket.work, ticket.started = work, True
                if finish:
                    self.end(request_id)

    def end(self, request_id: int) -> int | None:
        """Forgets a request, and gives its replica unless it had already ended."""
        if (ticket := self._tickets.pop(request_id, None)) is None:
            return None
        load = self._loads[ticket.replica]
        load.sequences -= 1
        load.work -= ticket.work
        if ticket.started:  # A chat's next turn starts with the answer too.
            keys = self._final_keys(ticket)
            self._remember(load, keys)
            if len(keys) > len(ticket.keys):
                load.pages[keys[-1]].rest = ()
        return ticket.replica

    def _choose(self, keys: Sequence[int], count: int) -> _Load:
        slots = self._limits.max_sequences
        margin = max(2, _BUSIER_SLOTS * slots)

        def fits(load: _Load, room: float) -> bool:
            return load.sequences + count <= min(room, self.capacity)

        # Best of all is to start at once, and next best is not to be refused.
        loads = [load for load in self._loads if load.is_up]
        loads = [load for load in loads if fits(load, self.capacity)] or loads
        loads = sorted(loads, key=lambda x: (not fits(x, slots), x.work, x.last_chosen))
        idlest = loads[0]
        if fits(idlest, slots):  # A prefix is worth only a short wait for a slot.
            loads = [load for load in loads if fits(load, slots + margin)]
        holder = max(loads, key=lambda load: load.matching(keys))
        if holder is idlest:
            return idlest
        found = holder.matching(keys)
        saved = (found - idlest.matching(keys)) * self._limits.page_size
        uses = sum(page.uses for x in self._loads if (page := x.pages.get(keys[found - 1])))
        slack = (margin * _LONGEST_ANSWER + saved) / (1 + uses) ** 2
        return holder if holder.work <= idlest.work * (1 + _BUSIER_SHARE) + slack else idlest

    @staticmethod
    def _count_use(page: _Page, after: tuple[int, ...]) -> None:
        """Several short turns of one chat may end on the same page, and do not make it popular."""
        earlier, page.rest = page.rest, None  # Only one prompt can be the next turn.
        goes_on = earlier is not None and after != earlier and after[: len(earlier)] == earlier
        page.uses += not goes_on

    def _root(self, request: Request, length: int) -> int:
        """What the keys of a sequence of this length are chained to."""
        return zlib.crc32(request.cache_salt.encode(), self._limits.is_long(length))

    def _final_keys(self, ticket: _Ticket) -> list[int]:
        """Of the prompt and the answer, whose last token was never computed."""
        request, rest, size = ticket.request, ticket.rest[:-1], self._limits.page_size
        in_pages = len(request.prompt) // size * size
        root = self._root(request, max(len(request.prompt), in_pages + len(rest)))
        if root == self._root(request, len(request.prompt)):
            return self._keys(root, rest, ticket.keys)
        # It crossed LongRoPE's threshold, so the replica computed its prompt again.
        return self._keys(root, [*request.prompt[:in_pages], *rest])

    def _keys(self, root: int, tokens: Sequence[int], earlier: Sequence[int] = ()) -> list[int]:
        """Of all full pages, where `tokens` follow those with the `earlier` keys."""
        size, keys = self._limits.page_size, [root, *earlier]
        for end in range(size, len(tokens) + 1 if self._follows_prefixes else 0, size):
            keys.append(hash((keys[-1], *tokens[end - size : end])))
        return keys[1:]

    def _remember(self, load: _Load, keys: Sequence[int]) -> None:
        """Evicts as a replica does: the end of a prefix before its start."""
        for key in reversed(keys):
            load.pages[key] = load.pages.pop(key, _Page())
        while len(load.pages) > max(self._limits.page_count, len(keys)):
            load.pages.popitem(last=False)
