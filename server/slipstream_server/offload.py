"""Threads for work that would hold up the event loop.

Large requests have threads of their own. So they cannot keep small ones waiting, and only a few at
a time take the memory that tokenizing them needs.
"""

import asyncio
import contextvars
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

LARGE_BYTES = 64 * 2**10

_is_large = contextvars.ContextVar("is_large", default=False)


def note_request_size(size: int) -> None:
    """Holds for the rest of the calling task."""
    _is_large.set(size > LARGE_BYTES)


class Offload:
    def __init__(self) -> None:
        self._small, self._large = ThreadPoolExecutor(4), ThreadPoolExecutor(2)

    def __call__(
        self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        pool = self._large if _is_large.get() else self._small
        call = functools.partial(work, *args, **kwargs)
        return asyncio.get_running_loop().run_in_executor(pool, call)

    def close(self) -> None:
        for pool in (self._small, self._large):
            pool.shutdown(wait=False)
