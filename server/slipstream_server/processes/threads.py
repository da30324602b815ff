"""A pool of threads that still takes work after the main thread has ended.

`ThreadPoolExecutor` refuses work from then on, although the program's other threads may run for
hours and call an `LLM`.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class DaemonThreads(Executor):
    """One thread submits, such as an event loop's. The owner must call `shutdown`."""

    def __init__(self, count: int) -> None:
        self._count, self._started = count, 0
        self._queue: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._queue = queue.SimpleQueue()
        self._is_shut_down = False

    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if self._is_shut_down:
            raise RuntimeError("the threads have been shut down")
        if self._started < self._count:
            threading.Thread(target=self._work, daemon=True).start()
            self._started += 1
        future: Future[T] = Future()
        self._queue.put((future, lambda: work(*args, **kwargs)))
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Never waits. The threads end once they have done what is queued and not cancelled."""
        self._is_shut_down = True
        for _ in range(self._started):
            self._queue.put(None)

    def _work(self) -> None:
        while job := self._queue.get():
            _run(*job)
            del job  # An idle thread would otherwise hold its last request.


def _run(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            del future  # The error's traceback holds this frame, which would make a cycle.
