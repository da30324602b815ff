"""Threads for work that would block the event loop.

Large requests have their own threads, so that they cannot delay small requests, and so that only a
few at a time take the memory that tokenizing them needs.
"""

import asyncio
import contextvars
import functools
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from slipstream_server.errors import Overloaded
from slipstream_server.processes.threads import DaemonThreads
from slipstream_server.telemetry.logs import request_id

P = ParamSpec("P")
T = TypeVar("T")

LARGE_BYTES = 64 * 2**10

request_size = contextvars.ContextVar("request_size", default=0)  # In bytes, for each task.


class ThreadPool:
    def __init__(self, timeout: float = 60, refusal: str = "too much text is waiting") -> None:
        """Work that has waited `timeout` seconds for a thread fails with the message `refusal`."""
        self._small, self._large = DaemonThreads(4), DaemonThreads(2)
        self._timeout, self._refusal = timeout, refusal

    def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        """If the future is cancelled before the work has begun, the work is dropped."""
        deadline, owner = time.monotonic() + self._timeout, request_id.get()
        job = [functools.partial(work, *args, **kwargs)]

        def call() -> T:
            if time.monotonic() > deadline:
                raise Overloaded(f"{self._refusal}; try again shortly")
            request_id.set(owner)  # What the work logs then names its request.
            return job.pop()()

        pool = self._large if request_size.get() > LARGE_BYTES else self._small
        future = asyncio.get_running_loop().run_in_executor(pool, call)
        # A cancelled call stays in the executor's queue, where it must not keep a request alive.
        future.add_done_callback(lambda _: job.clear())
        return future

    def close(self) -> None:
        for pool in (self._small, self._large):
            pool.shutdown(wait=False)
