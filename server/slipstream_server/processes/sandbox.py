"""Runs an untrusted program, such as a template or a grammar, in a process that can be killed.

A thread could not be stopped in time or held to a share of memory, and a stack that overflowed
would take every stream with it. Only JSON crosses, in both directions.
"""

import json
import os
import resource
import signal
import subprocess
import weakref
from collections.abc import Callable
from typing import Any

from slipstream_server.errors import Unavailable
from slipstream_server.processes.channel import Channel
from slipstream_server.processes.spawn import become_child, spawn

_MODULE = "slipstream_server.processes.sandbox"
_MEMORY_BYTES = 2**30
_START_SECONDS = 30  # A silent process is given so long, on top of the call's own time.


class Overrun(Exception):
    """The message says what the call did, such as "took more than 5 seconds"."""


class OutOfTime(Overrun):
    """Given longer, the call might succeed."""


class Sandbox:
    """Any thread may call it. It keeps as many processes as have been needed at once."""

    def __init__(self, function: Callable[..., Any], seconds: float, flag: str) -> None:
        """`function` is at the top of a module, and returns its own failures as data.

        `flag` is the one that sets `seconds`.
        """
        self._function, self._seconds, self._flag = function, seconds, flag
        self._idle: list[_Worker] = []

    def __call__(self, *arguments: Any, seconds: float | None = None) -> Any:
        """`seconds` gives this call less time than usual."""
        seconds = seconds or self._seconds
        question, worker = json.dumps([seconds, arguments]).encode(), self._take()
        worker.channel.send(question)
        if (answer := worker.channel.receive()) is not None:
            self._idle.append(worker)
            return json.loads(answer)
        if (status := worker.end()) == -signal.SIGALRM:
            raise OutOfTime(f"took more than {seconds:g} seconds ({self._flag})")
        if status in (-signal.SIGABRT, -signal.SIGSEGV):  # The heap or the stack ran out.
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
            return _Worker(self._function, self._seconds)
        except OSError as error:
            raise Unavailable(f"a helper process cannot start: {error.strerror}") from error


class _Worker:
    def __init__(self, function: Callable[..., Any], seconds: float) -> None:
        # Its output is dropped, since a panic may quote the request.
        self.process, connection = spawn(_MODULE, function, [], {}, output=subprocess.DEVNULL)
        connection.settimeout(seconds + _START_SECONDS)
        self.channel = Channel[bytes](connection, bytes)
        self.end = weakref.finalize(self, _end, self.process, self.channel)


def _end(process: subprocess.Popen[bytes], channel: Channel[bytes]) -> int:
    process.kill()
    channel.close()
    return process.wait()


def _serve() -> None:
    # The thread that spawned this process may end before it, so only a hang-up ends it.
    function, (connection,) = become_child(die_with_parent=False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if not 0 <= resource.getrlimit(resource.RLIMIT_DATA)[1] < _MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    parent = Channel[bytes](connection, bytes)
    for question in parent:
        seconds, arguments = json.loads(question)
        signal.setitimer(signal.ITIMER_REAL, seconds)  # Its signal kills, whatever code is running.
        answer = json.dumps(function(*arguments)).encode()
        signal.setitimer(signal.ITIMER_REAL, 0)
        parent.send(answer)


if __name__ == "__main__":
    try:
        _serve()
    except MemoryError:
        os.abort()
