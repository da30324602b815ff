"""Tells the supervisor how a child's start-up is progressing.

The supervisor does the timing, since a child that hangs may hold the GIL.
"""

import contextlib
import threading
from collections.abc import Iterator

import psutil

from slipstream_engine.platform import progress
from slipstream_server.processes import control
from slipstream_server.processes.channel import start_thread
from slipstream_server.processes.heartbeat import HEARTBEAT_SECONDS

_PROGRESS_BYTES = 16 * 2**20  # Far more than a library logs while it tries the same thing again.


@contextlib.contextmanager
def reporting_stages(supervisor: control.SupervisorChannel) -> Iterator[None]:
    is_over = threading.Event()
    with progress.listening(lambda stage: supervisor.send(control.Starting(stage))):
        start_thread(_watch_bytes, is_over)
        try:
            yield
        finally:
            is_over.set()


def _watch_bytes(is_over: threading.Event) -> None:
    """A download, or the reading of one large tensor, has no items to count. But it moves bytes."""
    process = psutil.Process()
    noted = _bytes_moved(process)
    while not is_over.wait(HEARTBEAT_SECONDS):
        if (moved := _bytes_moved(process)) < noted:  # Memory was freed.
            noted = moved
        elif moved - noted >= _PROGRESS_BYTES:
            noted = moved
            if progress.current_stage().kind != "open_devices":
                progress.note_progress()


def _bytes_moved(process: psutil.Process) -> int:
    """What comes from a socket shows only as memory, and a mapped file only as the disk's reads."""
    moved: int = process.memory_info().rss
    with contextlib.suppress(AttributeError, psutil.Error, OSError, RuntimeError, ValueError):
        counts = process.io_counters()  # Only Linux has all of these, and not in every sandbox.
        moved += counts.write_chars + counts.read_bytes
    return moved
