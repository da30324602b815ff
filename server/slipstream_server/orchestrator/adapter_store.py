"""The LoRA adapters in host memory. The least recently used gives way, and can be read again."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from slipstream_engine.contract import AdapterLayer
from slipstream_server.orchestrator.messages import Adapter

Layers = Sequence[AdapterLayer]
ReadAdapter = Callable[[Adapter], Layers]  # It raises if the files no longer have that digest.

_READERS = 2  # So that one slow bucket does not hold up every other adapter.


class AdapterStore:
    """Any thread may call it. Files are read on its own threads, so that no step waits for them."""

    def __init__(self, read: ReadAdapter, capacity: int, on_change: Callable[[], None]) -> None:
        self._read, self._capacity, self._on_change = read, capacity, on_change
        self._held: OrderedDict[str, Future[Layers]] = OrderedDict()  # By digest, the oldest first.
        self._lock = threading.Lock()
        self._readers = ThreadPoolExecutor(_READERS, "adapter-reader")

    def fetch(self, adapter: Adapter) -> Future[Layers]:
        """The result stays valid for its holder even if the store then drops it."""
        with self._lock:
            found = self._held.pop(adapter.digest, None)
            if found is None or (found.done() and found.exception()):
                found = self._readers.submit(self._read, adapter)
                found.add_done_callback(lambda _: self._on_change())
            self._held[adapter.digest] = found
            while len(self._held) > self._capacity:
                self._held.popitem(last=False)
        return found

    def prefetch(self, adapter: Adapter) -> None:
        """Only into spare room, since what is there has been asked for and this has not."""
        if len(self._held) < self._capacity:
            self.fetch(adapter)

    def forget(self, digest: str) -> None:
        with self._lock:
            self._held.pop(digest, None)
        self._on_change()

    def digests(self) -> list[str]:
        with self._lock:
            return [key for key, x in self._held.items() if x.done() and not x.exception()]

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
