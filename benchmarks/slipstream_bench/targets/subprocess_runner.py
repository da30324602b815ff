"""Runs an engine in a process of its own: one that has opened a TPU keeps it until it ends."""

import contextlib
import logging
import math
import multiprocessing
import signal
import time
from collections.abc import Callable, Collection, Generator, Iterator
from multiprocessing.connection import Connection
from typing import TypeVar

import psutil

from slipstream_bench.common.progress import show_progress
from slipstream_bench.load.watch import family
from slipstream_engine.errors import SetupError
from slipstream_server.processes.spawn import ending

log = logging.getLogger(__name__)

T = TypeVar("T")

_LOOK_SECONDS = 1
_EXIT_SECONDS = 30  # A TPU's driver takes a while to unpin a process's memory.


class OutOfTime(SetupError):
    pass


def apart(
    produce: Callable[[], Iterator[T]], seconds: float = math.inf
) -> Generator[T, None, None]:
    """However it ends, that process and all that it started are gone afterwards."""
    deadline = time.monotonic() + seconds
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe(duplex=False)
    process = context.Process(target=_send_all, args=(produce, far))
    process.start()
    far.close()
    # They are noted while it lives, since a crash would leave no trace of whose they were.
    started: set[psutil.Process] = set()

    def receive() -> T | SetupError | None:
        while (left := deadline - time.monotonic()) > 0:
            has_sent = near.poll(min(left, _LOOK_SECONDS))
            started.update(family(process.pid))
            if has_sent:
                item: T | SetupError | None = near.recv()
                return item
        raise OutOfTime(f"it did not end within {seconds:.0f} s")

    try:
        while (item := receive()) is not None:
            if isinstance(item, SetupError):
                raise item
            yield item
        process.join(_EXIT_SECONDS)
    except EOFError as error:
        process.join(_EXIT_SECONDS)
        raise SetupError(f"the engine's process {ending(process.exitcode)}") from error
    finally:
        _kill(started.union(family(process.pid) if process.is_alive() else ()))
        process.join(_LOOK_SECONDS)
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


def _kill(processes: Collection[psutil.Process]) -> None:
    orphans = [x for each in processes if each.is_running() for x in family(each.pid)]
    for process in (everyone := {*processes, *orphans}):
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS
    while left := [x.pid for x in everyone if _has_threads(x)]:
        if time.monotonic() > deadline:
            log.warning("process %d does not end, and may still hold a chip", left[0])
            return
        time.sleep(0.02)


def _has_threads(process: psutil.Process) -> bool:
    """A process shows as a zombie once its first thread ends, but its last closes the files."""
    with contextlib.suppress(psutil.Error):
        is_zombie = process.status() == psutil.STATUS_ZOMBIE
        return process.is_running() and (not is_zombie or process.num_threads() > 1)
    return False
