"""Chooses the replica for each prompt. It is pure bookkeeping, like the scheduler.

Work is counted in tokens still to compute. Which replica holds which prefix is a guess, made from
what each was sent and has said. A wrong guess costs time, and never changes an answer.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from slipstream_engine.contract import Limits
from slipstream_server.orchestrator.messages import Adapter, Request, Update
from slipstream_server.orchestrator.prefix_keys import page_keys, root_key
from slipstream_server.orchestrator.priority import CAPACITY_FACTOR

# Chat clients allow the whole context and use little of it, so no answer counts for more.
_LONGEST_ANSWER = 512
# A prompt goes to the replica that holds its prefix, unless that has this share more work,
_BUSIER_SHARE = 0.5
# plus long answers in this share of its slots, and the tokens that it saves. That part shrinks as
# other prompts ask for the same prefix, since a popular one is worth having everywhere.
_BUSIER_SLOTS = 0.25
# The same share holds for a replica that has a request's adapter, plus this much work. Beyond that
# another replica loads it too, so a popular adapter spreads.
_BUSIER_FOR_AN_ADAPTER = 2 * _LONGEST_ANSWER


@dataclass(frozen=True)
class FrontEndRank:
    """A front end's place among those that share the replicas."""

    rank: int = 0
    count: int = 1
    restarts: int = 0


ONLY_FRONT_END = FrontEndRank()


@dataclass(slots=True)
class _Page:
    uses: int = 0  # So many prompts' matches ended here, not counting a chat's own next turn.
    rest: tuple[int, ...] | None = None  # These followed it, in the last prompt that ended there.


class _Load:
    def __init__(self, last_chosen: int) -> None:
        self.is_up = True
        self.sequences = 0
        self.work = 0
        self.foreign = 0  # So many of the sequences belong to other front ends.
        self.last_chosen = last_chosen
        self.pages: OrderedDict[bytes, _Page] = OrderedDict()  # The least recent is first.
        self.on_device: Sequence[str] = ()  # Adapters' digests, as the replica last said.
        self.adapter_users = Counter[str]()  # Our sequences, whose adapters it has or will load.
        self.priorities = Counter[int]()  # Of our sequences, under that policy.

    def ahead_of(self, priority: int) -> tuple[int, float]:
        """Its sequences and its work, without the share of those that would give way."""
        if not (behind := sum(n for other, n in self.priorities.items() if other > priority)):
            return self.sequences, self.work
        return self.sequences - behind, self.work * (1 - behind / self.sequences)

    def has(self, adapter: Adapter) -> bool:
        return adapter.digest in self.adapter_users or adapter.digest in self.on_device

    def matching(self, keys: Sequence[bytes]) -> int:
        return next((index for index, key in enumerate(keys) if key not in self.pages), len(keys))


@dataclass(slots=True)
class _Routed:
    replica: int
    request: Request
    keys: Sequence[bytes]  # These are the keys of the prompt's full pages.
    rest: list[int]  # These are its other tokens, and the answer so far.
    remaining: int
    work: int
    started: bool = False


class Balancer:
    def __init__(
        self,
        replicas: int,
        limits: Limits,
        *,
        queue: int,
        prefix_caching: bool,
        front_end: FrontEndRank = ONLY_FRONT_END,
        by_priority: bool = False,
    ) -> None:
        self._by_priority = by_priority
        self.capacity = limits.max_sequences + queue  # Of each replica.
        # Before a request is read, it may be the most urgent of all.
        self._most_held = self.capacity * (CAPACITY_FACTOR if by_priority else 1)
        self._limits = limits
        self._follows_prefixes = prefix_caching and replicas > 1
        # Each front end begins with another replica, so that a burst is spread.
        first = front_end.rank * replicas // front_end.count
        self._loads = [_Load((index - first) % replicas - replicas) for index in range(replicas)]
        self._routed: dict[int, _Routed] = {}
        self._choices = 0

    def outstanding_work(self) -> list[int]:
        return [load.work for load in self._loads]

    @property
    def is_full(self) -> bool:
        return all(load.sequences >= self._most_held for load in self._loads if load.is_up)

    def lose(self, replica: int) -> list[int]:
        """Forgets a replica's cache and its requests, whose ids this gives."""
        lost = [id_ for id_, routed in self._routed.items() if routed.replica == replica]
        for request_id in lost:
            del self._routed[request_id]
        self._loads[replica] = _Load(self._loads[replica].last_chosen)
        self._loads[replica].is_up = False
        return lost

    def regain(self, replica: int) -> None:
        self._loads[replica].is_up = True

    def observe(self, replica: int, sequences: int) -> None:
        """Counts a replica's sequences beyond our own as other front ends', and as half done."""
        load = self._loads[replica]
        change = max(-load.foreign, sequences - load.sequences)
        load.foreign += change
        load.sequences += change
        load.work += change * (_LONGEST_ANSWER // 2)

    def keys_of(self, request_id: int) -> list[bytes]:
        """The keys of its prompt's pages, which are the same in every process."""
        return list(self._routed[request_id].keys)

    def note_prefix(self, replica: int, keys: Sequence[bytes]) -> None:
        """Remembers a prompt that another front end has sent there."""
        self._remember(self._loads[replica], keys)

    def note_adapters(self, replica: int, on_device: Sequence[str]) -> None:
        self._loads[replica].on_device = on_device

    def place(self, requests: Sequence[Request]) -> int:
        """Chooses the replica for requests that share a prompt. At least one must be up."""
        prompt, size = requests[0].prompt, self._limits.page_size
        keys, rest = self._keys(requests[0], prompt), prompt[len(prompt) // size * size :]
        adapter, priority = requests[0].adapter, requests[0].priority
        load = self._choose(keys, len(requests), adapter, priority)
        is_taken = load.ahead_of(priority)[0] + len(requests) <= self.capacity
        if self._by_priority:
            load.priorities[priority] += len(requests)
        if adapter:
            load.adapter_users[adapter.digest] += len(requests)
        replica, found = self._loads.index(load), load.matching(keys)
        if keys and is_taken:
            if found:
                self._count_use(load.pages[keys[found - 1]], prompt[found * size :])
            self._remember(load, keys)
            load.pages[keys[-1]].rest = rest
        load.last_chosen = self._choices = self._choices + 1
        uncached = len(prompt) - found * size
        for request in requests:
            work = uncached + min(request.max_tokens, _LONGEST_ANSWER)
            self._routed[request.id] = _Routed(
                replica, request, keys, list(rest), request.max_tokens, work
            )
            load.sequences += 1
            load.work += work
            uncached = 0
        return replica

    def record(self, updates: Iterable[Update]) -> None:
        for update in updates:
            if routed := self._routed.get(update.request_id):
                routed.rest += update.tokens
                routed.remaining = left = routed.remaining - len(update.tokens)
                work = left if left < _LONGEST_ANSWER else _LONGEST_ANSWER
                self._loads[routed.replica].work += work - routed.work
                routed.work, routed.started = work, True
                if update.finish:
                    self.end(update.request_id)

    def end(self, request_id: int) -> int | None:
        """Forgets a request, and gives its replica unless it had already ended."""
        if (routed := self._routed.pop(request_id, None)) is None:
            return None
        load = self._loads[routed.replica]
        load.sequences -= 1
        load.work -= routed.work
        if adapter := routed.request.adapter:
            load.adapter_users -= Counter([adapter.digest])  # This drops a count of zero.
        if self._by_priority:
            load.priorities -= Counter([routed.request.priority])
        if routed.started:  # A chat's next turn starts with the answer too.
            keys = self._final_keys(routed)
            self._remember(load, keys)
            if len(keys) > len(routed.keys):
                load.pages[keys[-1]].rest = ()
        return routed.replica

    def _choose(
        self, keys: Sequence[bytes], count: int, adapter: Adapter | None, priority: int
    ) -> _Load:
        slots = self._limits.max_sequences
        margin = max(2, _BUSIER_SLOTS * slots)
        sequences, work = dict[_Load, int](), dict[_Load, float]()
        for load in self._loads:
            sequences[load], work[load] = load.ahead_of(priority)

        def fits(load: _Load, room: float) -> bool:
            return sequences[load] + count <= min(room, self.capacity)

        # Best of all is to start at once, and next best is not to be refused.
        loads = [load for load in self._loads if load.is_up]
        loads = [load for load in loads if fits(load, self.capacity)] or loads
        loads = sorted(loads, key=lambda x: (not fits(x, slots), work[x], x.work, x.last_chosen))
        idlest = loads[0]
        if fits(idlest, slots):  # A prefix is worth only a short wait for a slot.
            loads = [load for load in loads if fits(load, slots + margin)]
        if adapter:
            most = work[idlest] * (1 + _BUSIER_SHARE) + _BUSIER_FOR_AN_ADAPTER
            idlest = next((x for x in loads if x.has(adapter) and work[x] <= most), idlest)
        holder = max([idlest, *loads], key=lambda load: load.matching(keys))
        if holder is idlest:
            return idlest
        found = holder.matching(keys)
        saved = (found - idlest.matching(keys)) * self._limits.page_size
        uses = sum(page.uses for x in self._loads if (page := x.pages.get(keys[found - 1])))
        slack = (margin * _LONGEST_ANSWER + saved) / (1 + uses) ** 2
        return holder if work[holder] <= work[idlest] * (1 + _BUSIER_SHARE) + slack else idlest

    @staticmethod
    def _count_use(page: _Page, after: tuple[int, ...]) -> None:
        """Several short turns of one chat may end on the same page, and do not make it popular."""
        earlier, page.rest = page.rest, None  # Only one prompt can be the next turn.
        goes_on = earlier is not None and after != earlier and after[: len(earlier)] == earlier
        page.uses += not goes_on

    def _final_keys(self, routed: _Routed) -> list[bytes]:
        """The keys of the prompt and the answer, whose last token was never computed."""
        prompt, rest, size = routed.request.prompt, routed.rest[:-1], self._limits.page_size
        in_pages = len(prompt) // size * size
        # A sequence that crosses LongRoPE's threshold is computed again, under another root.
        has_crossed = self._limits.is_long(in_pages + len(rest)) > self._limits.is_long(len(prompt))
        if routed.keys and not has_crossed:
            return [*routed.keys, *page_keys(routed.keys[-1], rest, size)]
        return self._keys(routed.request, [*prompt[:in_pages], *rest])

    def _keys(self, request: Request, tokens: Sequence[int]) -> list[bytes]:
        if not self._follows_prefixes:
            return []
        is_long = self._limits.is_long(max(len(request.prompt), len(tokens)))
        return page_keys(root_key(request, is_long=is_long), tokens, self._limits.page_size)

    def _remember(self, load: _Load, keys: Sequence[bytes]) -> None:
        """Evicts as a replica does: the end of a prefix before its start."""
        capacity = self._limits.cache_tokens // self._limits.page_size
        for key in reversed(keys):
            load.pages[key] = load.pages.pop(key, _Page())
        while len(load.pages) > max(capacity, len(keys)):
            load.pages.popitem(last=False)
