"""The LoRA adapters in host memory. The least recently used gives way, and can be read again."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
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
        self._prefetched: set[str] = set()  # No request has asked for these.
        self._lock = threading.Lock()
        self._readers = ThreadPoolExecutor(_READERS, "adapter-reader")
        # A replica that starts prefetches many adapters, and a request must not wait behind them.
        self._prefetcher = ThreadPoolExecutor(1, "adapter-prefetcher")

    def fetch(self, adapter: Adapter) -> Future[Layers]:
        """The result stays valid for its holder even if the store then drops it."""
        with self._lock:
            found = self._take(adapter.digest)
            if found is None or _has_failed(found):
                found = self._start(self._readers, adapter)
            self._held[adapter.digest] = found
            while len(self._held) > self._capacity:
                self._take(next(iter(self._held)))
        return found

    def prefetch(self, adapter: Adapter, leaving: Iterable[str] = ()) -> None:
        """Only into spare room, since what is there has been asked for and this has not.

        The room of the digests in `leaving` counts as spare, as they will soon be forgotten.
        """
        with self._lock:
            if (found := self._held.get(adapter.digest)) and not _has_failed(found):
                return
            if len(self._held.keys() - {adapter.digest, *leaving}) < self._capacity:
                self._held[adapter.digest] = self._start(self._prefetcher, adapter)
                self._prefetched.add(adapter.digest)

    def note_use(self, digests: Iterable[str]) -> None:
        """For adapters on the device, which no request fetches however often they are used."""
        with self._lock:
            for digest in filter(self._held.__contains__, digests):
                self._held.move_to_end(digest)

    def forget(self, digest: str) -> None:
        with self._lock:
            self._take(digest)
        self._on_change()

    def digests(self) -> list[str]:
        with self._lock:
            return [key for key, x in self._held.items() if x.done() and not _has_failed(x)]

    def close(self) -> None:
        for pool in (self._readers, self._prefetcher):
            pool.shutdown(wait=False, cancel_futures=True)

    def _start(self, pool: ThreadPoolExecutor, adapter: Adapter) -> Future[Layers]:
        read = pool.submit(self._read, adapter)
        read.add_done_callback(lambda _: self._on_change())
        return read

    def _take(self, digest: str) -> Future[Layers] | None:
        """Removes an adapter, and cancels its prefetch if that has not begun."""
        found = self._held.pop(digest, None)
        if found and digest in self._prefetched:
            self._prefetched.remove(digest)
            found.cancel()
        return found


def _has_failed(read: Future[Layers]) -> bool:
    return read.cancelled() or (read.done() and read.exception() is not None)
