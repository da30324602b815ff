"""Stands between the server's processes and a stderr that may be stuck, closed or on a full disk.

The supervisor makes its stderr a pipe, which its children inherit and which it always empties. A
logging handler could not do this job, since native libraries and tracebacks write to stderr too.
"""

import atexit
import functools
import logging
import os
import queue
import select
import sys
import termios
import threading
import time
import tty

log = logging.getLogger(__name__)

_STDERR, _CLOSED = 2, -1
_MAX_WAITING_BYTES = 2**20
_READ_BYTES = 2**16  # This is all that a pipe holds, so a read does not end within a line.
_FLUSH_SECONDS = 10  # An exit waits so long for a slow reader.
_STALL_SECONDS = 1  # A reader that takes nothing for so long is not waited for.


class StderrRelay:
    def __init__(self, source: int, target: int) -> None:
        self._source, self._target = source, target
        self._chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._lock = threading.RLock()  # A signal handler may flush while its thread is flushing.
        # Each count has one thread that changes it.
        self._queued_bytes = self._lines_without_room = 0
        self._done_bytes = self._lines_refused = 0
        for work in (self._read, self._write):
            threading.Thread(target=work, daemon=True).start()

    @property
    def dropped_lines(self) -> int:
        return self._lines_without_room + self._lines_refused

    def flush(self) -> None:
        """Waits until all that has been written so far has gone out, unless stderr is stuck."""
        start = progress_at = time.monotonic()
        done = self._done_bytes
        while not self._is_empty():
            time.sleep(0.005)
            now = time.monotonic()
            if done != self._done_bytes:
                done, progress_at = self._done_bytes, now
            if now > min(progress_at + _STALL_SECONDS, start + _FLUSH_SECONDS):
                return

    def _is_empty(self) -> bool:
        with self._lock:
            readable, _, _ = select.select([self._source], [], [], 0)
            return self._done_bytes == self._queued_bytes and not readable

    def _read(self) -> None:
        while True:
            select.select([self._source], [], [])
            with self._lock:  # `flush` must find each byte either in the pipe or in the count.
                chunk = os.read(self._source, _READ_BYTES)
                if self._queued_bytes - self._done_bytes < _MAX_WAITING_BYTES:
                    self._queued_bytes += len(chunk)
                    self._chunks.put(chunk)
                else:
                    self._lines_without_room += chunk.count(b"\n")

    def _write(self) -> None:
        reported = 0
        while True:
            works = self._write_chunk(self._chunks.get())
            if works and self._chunks.empty() and (dropped := self.dropped_lines) > reported:
                log.warning("Dropped %d log lines that stderr did not take", dropped - reported)
                reported = dropped

    def _write_chunk(self, chunk: bytes) -> bool:
        while chunk:
            # Small writes show a slow reader's progress. Whole lines mix with no other program's.
            size = chunk.rfind(b"\n", 0, select.PIPE_BUF) + 1 or select.PIPE_BUF
            try:
                written = os.write(self._target, chunk[:size])
            except BlockingIOError:  # Whoever shares stderr with us has made it non-blocking.
                select.select([], [self._target], [])
                continue
            except OSError:
                self._lines_refused += chunk.count(b"\n")
                self._done_bytes += len(chunk)
                return False
            chunk = chunk[written:]
            self._done_bytes += written
        return True


@functools.cache
def relay_stderr() -> StderrRelay:
    """From the first call until the process ends, no write to stderr blocks for long or fails."""
    fill_closed_streams()
    if os.isatty(_STDERR):  # A progress bar is shown only on a terminal.
        source, sink = os.openpty()
        tty.setraw(sink)
        termios.tcsetwinsize(sink, termios.tcgetwinsize(_STDERR))
    else:
        source, sink = os.pipe()
    relay = StderrRelay(source, os.dup(_STDERR) if sys.__stderr__ else _CLOSED)
    os.dup2(sink, _STDERR)
    os.close(sink)
    atexit.register(relay.flush)
    return relay


def fill_closed_streams() -> None:
    """A socket or a file would otherwise get a closed stream's number, and with it the log."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if sys.stderr is None:
        sys.stderr = open(_STDERR, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
