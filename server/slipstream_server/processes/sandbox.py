"""Runs a stranger's program, such as a template or a grammar, in a process that can be lost.

A thread could not be stopped in time or held to a share of memory, and a stack that overflowed
would take every stream with it. Only JSON crosses, in both directions.
"""

import importlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable
from typing import Any

from slipstream_server.errors import Unavailable
from slipstream_server.processes.channel import read_frames, with_length

_MODULE = "slipstream_server.processes.sandbox"
_MEMORY_BYTES = 2**30
_START_SECONDS = 30  # On top of a call's own time, before a silent process is given up.


class Overrun(Exception):
    """The message says what the call did, such as "took more than 5 seconds"."""


class Sandbox:
    """For any thread. It keeps as many processes as have been needed at once."""

    def __init__(self, function: Callable[..., Any], seconds: float, flag: str) -> None:
        """`function` is at the top of a module, and returns its own failures as data.

        `flag` is the one that sets `seconds`.
        """
        self._words = [function.__module__, function.__name__, str(seconds)]
        self._seconds, self._flag = seconds, flag
        self._idle: list[_Worker] = []

    def __call__(self, *arguments: Any) -> Any:
        asked = with_length(json.dumps(arguments).encode())
        worker = self._take()
        if (answer := worker.ask(asked, self._seconds + _START_SECONDS)) is not None:
            self._idle.append(worker)
            return json.loads(answer)
        if (status := worker.end()) == -signal.SIGALRM:
            raise Overrun(f"took more than {self._seconds:g} seconds ({self._flag})")
        if status in (-signal.SIGABRT, -signal.SIGSEGV):  # Of the heap, and of the stack.
            raise Overrun("needed too much memory")
        raise Unavailable(f"a helper process ended with status {status}; try again")

    def close(self) -> None:
        while self._idle:
            self._idle.pop().end()

    def _take(self) -> "_Worker":
        while True:
            try:
                worker = self._idle.pop()
            except IndexError:
                break
            if worker.process.poll() is None:
                return worker
        try:
            return _Worker(self._words)
        except OSError as error:
            raise Unavailable(f"a helper process cannot start: {error.strerror}") from error


class _Worker:
    def __init__(self, words: list[str]) -> None:
        self._link, far = socket.socketpair()
        with far:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", _MODULE, *words],
                stdin=far.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # A panic may quote the request.
                start_new_session=True,  # Out of the reach of a terminal's Ctrl-C.
            )
        self.end = weakref.finalize(self, _end, self.process, self._link)

    def ask(self, question: bytes, seconds: float) -> bytes | None:
        self._link.settimeout(seconds)
        try:
            self._link.sendall(question)
            return next(read_frames(self._link), None)
        except OSError:
            return None


def _end(process: subprocess.Popen[bytes], link: socket.socket) -> int:
    link.close()
    process.kill()
    return process.wait()


def _serve(module: str, name: str, seconds: str) -> None:
    """Until its parent hangs up, or dies."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Sent to the whole service, it starts a drain.
    function = getattr(importlib.import_module(module), name)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if not 0 <= resource.getrlimit(resource.RLIMIT_DATA)[1] < _MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    link = socket.socket(fileno=sys.stdin.fileno())
    for question in read_frames(link):
        signal.setitimer(signal.ITIMER_REAL, float(seconds))  # Its signal kills, whatever runs.
        answer = json.dumps(function(*json.loads(question))).encode()
        signal.setitimer(signal.ITIMER_REAL, 0)
        link.sendall(with_length(answer))


if __name__ == "__main__":
    try:
        _serve(*sys.argv[1:])
    except MemoryError:
        os.abort()
