"""Runs an engine in a process of its own: one that has opened a TPU keeps it until it ends."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import TypeVar

from slipstream_bench.progress import show_progress
from slipstream_engine.errors import SetupError

T = TypeVar("T")


def apart(produce: Callable[[], Iterator[T]]) -> Iterator[T]:
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe(duplex=False)
    process = context.Process(target=_send_all, args=(produce, far))
    process.start()
    far.close()
    try:
        while (item := near.recv()) is not None:
            if isinstance(item, SetupError):
                raise item
            yield item
        process.join()
    except EOFError as error:
        process.join()
        raise SetupError(f"the engine's process ended with status {process.exitcode}") from error
    finally:
        process.kill()
        process.join()
        near.close()


def _send_all(produce: Callable[[], Iterator[object]], link: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    show_progress()
    try:
        for item in produce():
            link.send(item)
        link.send(None)
    except SetupError as error:
        link.send(error)
