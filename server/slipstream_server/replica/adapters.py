"""A replica's side of LoRA: what it holds in host memory, and what it tells the front ends."""

import logging
import threading
import time
from collections.abc import Callable

from slipstream_server.orchestrator.adapter_store import Layers, ReadAdapter
from slipstream_server.orchestrator.loop import Orchestrator
from slipstream_server.orchestrator.messages import Adapter, AdapterStats
from slipstream_server.replica import wire

log = logging.getLogger(__name__)

ReadFiles = Callable[..., Layers]  # It takes an adapter's location and digest, and `dtype`.


def adapter_reader(read_files: ReadFiles, dtype: str) -> ReadAdapter:
    def read(adapter: Adapter) -> Layers:
        try:
            return read_files(adapter.location, adapter.digest, dtype=dtype)
        except Exception as error:  # Clients are told too, but without the paths.
            log.error("Reading the adapter %s failed: %s", adapter.name, error)
            raise

    return read


class ReplicaAdapters:
    def __init__(self, orchestrator: Orchestrator) -> None:
        assert orchestrator.adapters
        self.stats = AdapterStats()
        self._orchestrator, self._store = orchestrator, orchestrator.adapters
        self._retired: dict[str, tuple[str, float]] = {}  # By digest: its name, and since when.
        self._lock = threading.Lock()

    def change(self, message: wire.HoldAdapters) -> None:
        with self._lock:
            for adapter in message.retired:
                self._retired[adapter.digest] = adapter.name, time.monotonic()
            for adapter in message.wanted:
                self._retired.pop(adapter.digest, None)
                self._store.prefetch(adapter, [x.digest for x in message.retired])
        self._orchestrator.wake()

    def after_turn(self) -> bool:
        """Returns whether `stats` has changed."""
        before, self.stats = self.stats, self._orchestrator.adapter_stats()
        if self.stats.on_device != before.on_device:
            self._store.note_use(self.stats.on_device)
        if self._retired:
            self._forget(self._orchestrator.turn_began or 0)
        return self.stats != before

    def _forget(self, turn_began: float) -> None:
        """Requests that came first may still wait for a slot, and by now the files may be gone.

        Only a turn that began later has seen all of those.
        """
        with self._lock:
            for digest, (name, since) in list(self._retired.items()):
                if since < turn_began and name not in self.stats.waiting:
                    del self._retired[digest]
                    self._store.forget(digest)
