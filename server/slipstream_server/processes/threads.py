"""A pool of threads that still takes work after the main thread has ended.

`ThreadPoolExecutor` refuses work from then on, although the program's other threads may run for
hours and call an `LLM`.
"""

import queue
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar

from slipstream_server.processes.channel import start_thread

P = ParamSpec("P")
T = TypeVar("T")


_Jobs = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


class DaemonThreads(Executor):
    """One thread submits, such as an event loop's."""

    def __init__(self, count: int) -> None:
        self._unstarted, self._jobs = count, _Jobs()
        self._stop = weakref.finalize(self, self._jobs.put, None)
        self._stop.atexit = False  # The program's own exit handlers may still have work.

    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if not self._stop.alive:
            raise RuntimeError("the threads have been shut down")
        if self._unstarted:
            start_thread(_work, self._jobs)
            self._unstarted -= 1
        future: Future[T] = Future()
        self._jobs.put((future, lambda: work(*args, **kwargs)))
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Never waits. The threads end once they have done what is queued and not cancelled."""
        self._stop()


def _work(jobs: _Jobs) -> None:
    while job := jobs.get():
        _run(*job)
        del job  # An idle thread would otherwise hold its last request.
    jobs.put(None)  # The next thread ends too.


def _run(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            del future  # The error's traceback holds this frame, which would make a cycle.
