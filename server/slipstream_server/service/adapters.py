"""The models that a front end serves by name: the base, and its LoRA adapters."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from slipstream_engine.checkpoints import peft
from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_server.errors import InvalidRequest
from slipstream_server.orchestrator.messages import Adapter
from slipstream_server.processes.control import ServedAdapter
from slipstream_server.replica import wire
from slipstream_server.routing.router import Router
from slipstream_server.telemetry.lora_gauges import LoraUse

Tier = Literal["device", "host"]

LORA_IS_OFF = "LoRA adapters are off; start the server with --enable-lora"


def find_served(name: str, source: str, base: Checkpoint, max_rank: int) -> ServedAdapter:
    """It reads and checks the files, so it must not run on an event loop."""
    files = peft.find_adapter(source, base, max_rank)
    return ServedAdapter(name, files.location, files.digest, files.size, int(time.time()))


def for_replica(served: ServedAdapter) -> Adapter:
    return Adapter(served.name, served.location, served.digest)


class Adapters:
    """An adapter that came in the model's own folder is in the list under the model's name."""

    def __init__(self, model_names: Sequence[str], router: Router) -> None:
        self.by_name: dict[str, ServedAdapter] = {}
        self.last_used: dict[str, float] = {}  # In seconds since the epoch.
        self._model_name, self._other_names = model_names[0], model_names[1:]
        self._router = router

    def pick(self, name: str | None, param: str = "model") -> Adapter | None:
        """Returns None for the base alone."""
        name = None if name in self._other_names else name
        if served := self.by_name.get(name or self._model_name):
            return for_replica(served)
        if not name or name == self._model_name:
            return None
        if param != "model" and not self._router.limits.lora:
            raise InvalidRequest(f"{param}: {LORA_IS_OFF}", param=param, code="unsupported")
        names = [x.name for x in self.listed()]
        others = f", with the adapters {', '.join(names[:8])}" + " and more" * (len(names) > 8)
        raise InvalidRequest(
            f"the model {name!r} is not served here; {self._model_name!r} is{others * bool(names)}",
            param=param,
            code="model_not_found",
        )

    def listed(self) -> list[ServedAdapter]:
        return [x for name, x in sorted(self.by_name.items()) if name != self._model_name]

    def update(self, changes: Mapping[str, ServedAdapter | None]) -> None:
        for name, served in changes.items():
            self.by_name.pop(name, None)
            self.last_used.pop(name, None)
            if served:
                self.by_name[name] = served

    def note_use(self, names: Iterable[str]) -> None:
        self.last_used |= dict.fromkeys(filter(self.by_name.__contains__, names), time.time())

    def fill(self, replica: int) -> None:
        """Has a replica that has just started read as many as its host memory takes."""
        if self.by_name and self._router.front_end.rank == 0:
            wanted = list(map(for_replica, self.by_name.values()))
            self._router.replicas[replica].send(wire.HoldAdapters(wanted, []))

    def tell_replicas(self, old: ServedAdapter | None, new: ServedAdapter | None) -> None:
        if old and any(x.digest == old.digest for x in self.by_name.values()):
            old = None
        wanted, retired = ([for_replica(x)] if x else [] for x in (new, old))
        for replica in self._router.replicas:
            replica.send(wire.HoldAdapters(wanted, retired))

    def digests_on(self, tier: Tier) -> set[str]:
        """Those that any replica has there."""
        stats = (replica.adapters for replica in self._router.replicas)
        return set[str]().union(*(x.on_device if tier == "device" else x.on_host for x in stats))

    def use(self) -> LoraUse | None:
        if not (lora := self._router.limits.lora):
            return None
        stats = [replica.adapters for replica in self._router.replicas]
        on_device = self.digests_on("device")
        return LoraUse(
            slots=lora.slots * len(stats),
            running=sorted({name for x in stats for name in x.running} - {self._model_name}),
            waiting=sorted({name for x in stats for name in x.waiting} - {self._model_name}),
            on_device=[x.name for x in self.listed() if x.digest in on_device],
        )
