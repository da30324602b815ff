"""Reports progress through the slow stages of start-up, to the user and to the supervisor."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 10


# The supervisor chooses a stage's timeout and its fallback by the kind, and never by the name.
StageKind = Literal["open_devices", "check_kernels", "run_programs", "wait", "other"]


class Stage(NamedTuple):
    name: str = "starting"  # Messages put it after the word "while".
    kind: StageKind = "other"


_stage = Stage()
_listeners: list[Callable[[Stage], None]] = []
_lock = threading.RLock()  # Stops one thread from reporting a stage that another has just left.


def log_to_stderr(level: int = logging.INFO) -> None:
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    for package in ("slipstream_engine", "slipstream_server"):
        logging.getLogger(package).setLevel(level)


def enter_stage(name: str, kind: StageKind = "other") -> None:
    """Reports what start-up is now doing, such as "opening the TPU"."""
    global _stage
    log.debug("Stage: %s", name)
    with _lock:
        _stage = Stage(name, kind)
        note_progress()


@contextlib.contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Enters a stage that has no timeout. If the block fails, the error names this stage."""
    before = _stage
    enter_stage(f"waiting for {what}", "wait")
    yield
    enter_stage(before.name, before.kind)


def current_stage() -> Stage:
    return _stage


def note_progress() -> None:
    """Reports that the current stage is making progress. Any thread may call this."""
    with _lock:
        for listener in tuple(_listeners):
            listener(_stage)


@contextlib.contextmanager
def listening(listener: Callable[[Stage], None]) -> Iterator[None]:
    """Within the block, calls `listener` for each new stage and each report of progress."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def with_progress(items: Sequence[T], description: str, kind: StageKind = "other") -> Iterator[T]:
    """Enters a stage, and reports progress after each item."""
    enter_stage(description[:1].lower() + description[1:], kind)
    for item in _shown(items, description):
        yield item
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
