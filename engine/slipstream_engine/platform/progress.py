"""Progress through the slow parts of start-up, for the user and for whoever times it."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 10


class Stage(NamedTuple):
    name: str = "starting"  # It must read well after "while".
    is_a_wait: bool = False  # For another process, which has its own limit.

    @property
    def opens_devices(self) -> bool:
        return self.name in ("opening the TPU", "opening the GPU", "opening the CPU")

    @property
    def checks_kernels(self) -> bool:
        return self.name in ("checking the pallas kernels", "checking the xla kernels")

    @property
    def runs_programs(self) -> bool:
        return self.name in ("compiling programs", "running each program once")


_stage = Stage()
_listeners: list[Callable[[Stage], None]] = []
_telling = threading.RLock()  # Or one thread could tell of a stage that another has just left.


def log_to_stderr(level: int = logging.INFO) -> None:
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    for package in ("slipstream_engine", "slipstream_server"):
        logging.getLogger(package).setLevel(level)


def enter_stage(name: str) -> None:
    """Says what the start is now doing, such as "opening the TPU"."""
    _enter(Stage(name))


@contextlib.contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """A stage that is never taken to have hung. A failure within it keeps its name."""
    before = _stage
    _enter(Stage(f"waiting for {what}", is_a_wait=True))
    yield
    _enter(before)


def current_stage() -> Stage:
    return _stage


def note_progress() -> None:
    """Says that the stage is still getting somewhere. Any thread may call it."""
    with _telling:
        for listener in tuple(_listeners):
            listener(_stage)


@contextlib.contextmanager
def listening(listener: Callable[[Stage], None]) -> Iterator[None]:
    """Within the block, it hears of each new stage and each sign of progress."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def with_progress(items: Sequence[T], description: str) -> Iterator[T]:
    """A stage, in which each item is progress."""
    enter_stage(description[:1].lower() + description[1:])
    for item in _shown(items, description):
        yield item
        note_progress()


def _enter(stage: Stage) -> None:
    global _stage
    log.debug("Stage: %s", stage.name)
    with _telling:
        _stage = stage
        note_progress()


def _shown(items: Sequence[T], description: str) -> Iterator[T]:
    """Shows a bar on a terminal, and an occasional line in a log."""
    console = Console(stderr=True)
    if console.is_terminal and log.isEnabledFor(logging.WARNING):
        yield from track(items, description, console=console)
        return
    log.info("%s", description)
    last_line = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last_line > _LOG_EVERY_SECONDS:
            log.info("%s: %d of %d", description, done, len(items))
            last_line = time.monotonic()
        yield item
