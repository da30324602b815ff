"""A service on an event loop of its own, for callers that have none or must not block theirs."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

from slipstream_server.service.service import Service

T = TypeVar("T")
Opener = contextlib.AbstractContextManager[Service]


class BackgroundService:
    def __init__(self, opener: Opener) -> None:
        self._service: Service | None = None
        self._replicas = contextlib.ExitStack()
        self._loop = uvloop.new_event_loop()
        self._closing = asyncio.Event()
        self._closed = False
        self._lock = threading.Lock()  # Keeps work from reaching a loop that has stopped.
        # The interpreter joins non-daemon threads before it runs the exit handler that ends ours.
        self._thread = threading.Thread(target=self._run, name="slipstream", daemon=True)
        self._thread.start()
        try:
            # Replicas die with the thread that spawns them. Spawn them on the main thread if we
            # are on it, so that Ctrl-C can interrupt loading. Any other may end, so use our own.
            on_main = threading.current_thread() is threading.main_thread()
            opened = self._replicas.enter_context(opener) if on_main else None

            async def start() -> None:
                service = opened or self._replicas.enter_context(opener)
                await service.start()
                self._service = service

            self._wait(start)
        except BaseException:
            self.close()
            raise

    def call(self, work: Callable[[Service], Coroutine[Any, Any, T]]) -> T:
        """Blocks for the result. Ctrl-C cancels the work."""
        service = self._service
        assert service
        return self._wait(lambda: work(service))

    def close(self) -> None:
        with self._lock:
            if not self._closed and self._thread.is_alive():
                self._loop.call_soon_threadsafe(self._closing.set)
            self._closed = True
        if threading.current_thread() is not self._thread:  # A finalizer may run on it.
            self._thread.join()

    def check_open(self) -> None:
        if self._closed:
            raise RuntimeError("this LLM is closed")
        if not self._thread.is_alive():
            raise RuntimeError("an LLM cannot be used after a fork; make one in this process")

    def _wait(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        with self._lock:
            self.check_open()
            future = asyncio.run_coroutine_threadsafe(work(), self._loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise RuntimeError("this LLM was closed before it finished") from None
        finally:
            future.cancel()

    def _run(self) -> None:
        with self._replicas, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._until_closed())

    async def _until_closed(self) -> None:
        await self._closing.wait()
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        if self._service:
            await self._service.drain(0)
            self._service.threads.close()
            self._service.template_threads.close()
