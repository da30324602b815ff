"""The policy "priority": a request with a lower number is more urgent, and goes first.

The scheduler serves its sequences from the first, and preempts from the last. So this policy keeps
them sorted by priority, and equals keep their usual order. It adds two rules. A waiting request
preempts less urgent ones for a slot or pages. A step's prompts all have one priority, since any
other chunk would delay their first tokens. Nothing keeps the least urgent from starving.
"""

from collections import OrderedDict
from collections.abc import Collection

from slipstream_engine.contract import Limits
from slipstream_server.orchestrator.messages import Request
from slipstream_server.orchestrator.scheduler import Scheduler, Step
from slipstream_server.orchestrator.sequence import Sequence

# A replica holds this many times its usual capacity, of all priorities together.
CAPACITY_FACTOR = 4


def has_room(held: Collection[int], count: int, priority: int, capacity: int) -> bool:
    """Whether to accept so many requests. `held` has the priority of each that is unfinished."""
    ahead = sum(other <= priority for other in held)
    return ahead + count <= capacity and len(held) + count <= CAPACITY_FACTOR * capacity


def _priority(sequence: Sequence) -> int:
    return sequence.request.priority


def _in_order(sequences: dict[int, Sequence]) -> list[tuple[int, Sequence]]:
    return sorted(sequences.items(), key=lambda item: item[1].request.priority)


class PriorityScheduler(Scheduler):
    def __init__(self, limits: Limits, *, prefix_caching: bool = True) -> None:
        super().__init__(limits, prefix_caching=prefix_caching)
        self._is_sorted = True  # Of the queue, which may be too long to sort at every step.
        self._turn = 0  # The priority of the prompts that may start now.

    def add(self, request: Request, now: float = 0) -> None:
        super().add(request, now)
        self._is_sorted = False

    def _requeue(self, request_id: int) -> None:
        super()._requeue(request_id)
        self._is_sorted = False

    def _first_waiting(self) -> Sequence | None:
        if not self._is_sorted:
            self._waiting, self._is_sorted = OrderedDict(_in_order(self._waiting)), True
        return next(iter(self._waiting.values()), None)

    def _make_room(self, step: Step) -> None:
        """This comes before the decodes, since a sequence that is in the step cannot give way."""
        self._running = dict(_in_order(self._running))
        if not (first := self._first_waiting()) or first.pending:
            return
        self._turn = _priority(first)
        if self._victim() is None or not (slots := self._slots_wanted()):
            return
        while len(self._free_slots) < slots and (victim := self._victim()):
            self._preempt(victim.request.id)
        while (victim := self._victim()) and not self._admit(step, first):
            self._preempt(victim.request.id)
        self._running = dict(_in_order(self._running))

    def _victim(self) -> Sequence | None:
        last = next(reversed(self._running.values()), None)
        return last if last and _priority(last) > self._turn else None

    def _slots_wanted(self) -> int:
        """How many waiting sequences the step could start, if they had slots."""
        tokens, slots, before = self._limits.max_step_tokens, 0, None
        for started in self._running.values():
            if _priority(started) <= self._turn and not (started.pending or started.is_decoding()):
                if _priority(started) < self._turn:
                    return 0
                tokens -= started.uncomputed
        for sequence in self._waiting.values():
            is_choice = before is not None and sequence.is_choice_after(before)
            if _priority(sequence) != self._turn or not (tokens > 0 or is_choice):
                break
            tokens -= 0 if is_choice else len(sequence.tokens)
            slots, before = slots + 1, sequence
        return slots

    def _add_prefills(self, step: Step, unfinished: list[Sequence], beside_decodes: bool) -> None:
        if not (next_up := [*unfinished[:1], *filter(None, [self._first_waiting()])]):
            return
        self._turn = turn = min(map(_priority, next_up))
        # Only streams that are at least as urgent are protected from a long step.
        beside_decodes = beside_decodes and _priority(step.owners[0]) <= turn
        super()._add_prefills(step, [x for x in unfinished if _priority(x) == turn], beside_decodes)

    def _admit(self, step: Step, sequence: Sequence | None = None) -> Sequence | None:
        sequence = sequence or self._first_waiting()
        if sequence is None or _priority(sequence) != self._turn:
            return None
        return super()._admit(step, sequence)
