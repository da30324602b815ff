"""Runs an engine in a subprocess, since a process that has opened a TPU holds it until it exits."""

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
from slipstream_bench.load.watch import process_tree
from slipstream_engine.errors import SetupError
from slipstream_server.processes.spawn import ending

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 1
_EXIT_SECONDS = 30  # A TPU's driver takes a while to unpin a process's memory.


class SubprocessTimeout(SetupError):
    pass


def in_subprocess(
    produce: Callable[[], Iterator[T]], seconds: float = math.inf
) -> Generator[T, None, None]:
    """Yields what `produce` yields. Afterwards the subprocess and all its children are killed."""
    deadline = time.monotonic() + seconds
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe(duplex=False)
    process = context.Process(target=_send_all, args=(produce, far))
    process.start()
    far.close()
    # Record the children while the subprocess lives, since a crash would orphan them untraceably.
    started: set[psutil.Process] = set()

    def receive() -> T | SetupError | None:
        while (left := deadline - time.monotonic()) > 0:
            has_sent = near.poll(min(left, _POLL_SECONDS))
            started.update(process_tree(process.pid))
            if has_sent:
                item: T | SetupError | None = near.recv()
                return item
        raise SubprocessTimeout(f"it did not end within {seconds:.0f} s")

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
        _kill(started.union(process_tree(process.pid) if process.is_alive() else ()))
        process.join(_POLL_SECONDS)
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
    orphans = [x for each in processes if each.is_running() for x in process_tree(each.pid)]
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
    """A process is a zombie once its main thread ends, but holds its files until all have."""
    with contextlib.suppress(psutil.Error):
        is_zombie = process.status() == psutil.STATUS_ZOMBIE
        return process.is_running() and (not is_zombie or process.num_threads() > 1)
    return False
