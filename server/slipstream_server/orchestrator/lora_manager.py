"""Gives LoRA adapters their slots on the device.

A request with an adapter waits here until that adapter is in a slot, and only then goes to the
scheduler, so it holds up no other. It keeps the slot in use until it ends.

When every slot is in use, the one with the fewest requests is drained for the adapter that has
waited longest: it takes no new requests. So no adapter waits for ever behind popular ones. By
priority, the adapter with the most urgent request chooses first.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from slipstream_engine.contract import NO_ADAPTER, AdapterLayer, AdapterLoad, LoraLimits, StepPlan
from slipstream_engine.errors import first_line
from slipstream_server.orchestrator.messages import Adapter, AdapterStats, Request, Update
from slipstream_server.orchestrator.scheduler import Scheduler

Fetch = Callable[[Adapter], Future[Sequence[AdapterLayer]]]

_BYTES_A_STEP = 4 * 2**20  # Loading this much delays a step by a few milliseconds.


@dataclass(eq=False)
class _Slot:
    index: int
    digest: str | None = None
    users: dict[int, Request] = field(default_factory=dict)
    source: Future[Sequence[AdapterLayer]] | None = None  # It is None once the slot is loaded.
    location: str = ""  # Where `source` was asked to read.
    loaded_layers: int = 0
    drains_for: str | None = None  # The digest of the adapter that gets it next.


class LoraManager:
    def __init__(
        self, limits: LoraLimits, scheduler: Scheduler, fetch: Fetch, by_priority: bool = False
    ) -> None:
        self._by_priority = by_priority
        self._scheduler, self._fetch = scheduler, fetch
        self._slots = [_Slot(index) for index in range(limits.slots)]  # The least recent is first.
        self._slot_of: dict[int, _Slot] = {}  # By request id.
        # By digest, in order of arrival: each request with the time at which it came.
        self._waiting: dict[str, dict[int, tuple[Request, float]]] = {}

    @property
    def waiting(self) -> int:
        return sum(map(len, self._waiting.values()))

    @property
    def has_work(self) -> bool:
        """Whether `advance` can do anything while the scheduler is idle."""
        sources = [slot.source for slot in self._slots if slot.source]
        if any(source.done() for source in sources):
            return True
        loading = {slot.digest for slot in self._slots if slot.source}
        return len(sources) < len(self._slots) and not self._waiting.keys() <= loading

    def stats(self) -> AdapterStats:
        waiting = (request for each in self._waiting.values() for request, _ in each.values())
        return AdapterStats(
            on_device=tuple(sorted(x.digest for x in self._slots if x.digest and not x.source)),
            running=_names(request for slot in self._slots for request in slot.users.values()),
            waiting=_names(waiting),
        )

    def add(self, request: Request, now: float) -> None:
        assert request.adapter
        self._waiting.setdefault(request.adapter.digest, {})[request.id] = request, now

    def release(self, request_id: int) -> None:
        """For a request that has ended. Steps run in order, so its slot may be loaded at once."""
        if slot := self._slot_of.pop(request_id, None):
            del slot.users[request_id]
            self._slots.remove(slot)
            self._slots.append(slot)
            return
        for digest, requests in self._waiting.items():
            if requests.pop(request_id, None):
                if not requests:
                    del self._waiting[digest]
                return

    def advance(self) -> tuple[list[AdapterLoad], list[Update]]:
        """Returns what to load before the next step, and the requests whose adapter failed."""
        for slot in self._slots:
            if slot.drains_for not in self._waiting:
                slot.drains_for = None
        digests = list(self._waiting)
        if self._by_priority:
            digests.sort(key=lambda x: min(each.priority for each, _ in self._waiting[x].values()))
        for digest in digests:
            self._find_slot(digest)
        loads: list[AdapterLoad] = []
        failed: list[Update] = []
        for slot in self._slots:
            if slot.source and slot.source.done() and not loads:
                if error := slot.source.exception():
                    failed += self._fail(slot, first_line(error))
                else:
                    loads = self._next_loads(slot, slot.source.result())
        return loads, failed

    def with_slots(self, plan: StepPlan) -> StepPlan:
        if not self._slot_of:
            return plan
        running = self._scheduler.running()
        own = {x.slot: slot.index for x in running if (slot := self._slot_of.get(x.request.id))}
        return plan._replace(adapter_slots=tuple(own.get(x.slot, NO_ADAPTER) for x in plan.spans))

    def _find_slot(self, digest: str) -> None:
        if slot := next((x for x in self._slots if x.digest == digest), None):
            if not (slot.source or slot.drains_for):
                self._admit(slot)
            return
        request, _ = next(iter(self._waiting[digest].values()))
        assert request.adapter
        usable = [x for x in self._slots if not x.source and x.drains_for in (None, digest)]
        if not usable:
            return
        # Of the unused slots, one that a later request waits for is the last to give way.
        slot = min(usable, key=lambda x: (len(x.users), x.digest in self._waiting))
        drained = next((x for x in usable if x.drains_for), None)
        if not slot.users:
            slot.digest, slot.source, slot.loaded_layers = digest, self._fetch(request.adapter), 0
            slot.location = request.adapter.location
            if drained:
                drained.drains_for = None
        elif not drained:
            slot.drains_for = digest
            self._fetch(request.adapter)  # It is read while the slot drains.

    def _next_loads(self, slot: _Slot, layers: Sequence[AdapterLayer]) -> list[AdapterLoad]:
        loads, size, is_alone = [], 0, self._scheduler.is_idle
        while slot.loaded_layers < len(layers) and (is_alone or size < _BYTES_A_STEP):
            loads.append(AdapterLoad(slot.index, slot.loaded_layers, layers[slot.loaded_layers]))
            size += sum(len(x.a) + len(x.b) for x in loads[-1].matrices.values())
            slot.loaded_layers += 1
        if slot.loaded_layers == len(layers):
            slot.source = None
            self._admit(slot)
        return loads

    def _admit(self, slot: _Slot) -> None:
        for request, arrived_at in self._waiting.pop(slot.digest or "", {}).values():
            slot.users[request.id], self._slot_of[request.id] = request, slot
            self._scheduler.add(request, arrived_at)

    def _fail(self, slot: _Slot, cause: str) -> list[Update]:
        """Another name may have the same content in files that are intact, so it tries those."""
        requests = (request for request, _ in self._waiting.get(slot.digest or "", {}).values())
        ids = [x.id for x in requests if x.adapter and x.adapter.location == slot.location]
        for each in ids:
            self.release(each)
        slot.digest = slot.source = None
        return [Update(each, (), (), "error", None, adapter_error=cause) for each in ids]


def _names(requests: Iterable[Request]) -> tuple[str, ...]:
    return tuple(sorted({request.adapter.name for request in requests if request.adapter}))
