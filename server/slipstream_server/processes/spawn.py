"""The supervisor's child processes, which never outlive it."""

import contextlib
import ctypes
import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from slipstream_server.processes.control import BEAT_SECONDS

_PR_SET_PDEATHSIG = 1
_DYING_SECONDS = 10


def spawn(
    module: str, start: object, links: Sequence[socket.socket], environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Runs a module that calls `become_child`.

    `start` names code to run, so it is pickled. It goes by the child's standard input, which only
    its parent can write, and never by a socket.
    """
    descriptors = [link.fileno() for link in links]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(os.getpid()), *map(str, descriptors)],
        stdin=subprocess.PIPE,
        env={**os.environ, **environment},
        pass_fds=descriptors,
        start_new_session=True,  # Out of the reach of a terminal's Ctrl-C.
    )
    assert process.stdin
    with contextlib.suppress(BrokenPipeError), process.stdin:  # Its sockets will show its death.
        process.stdin.write(pickle.dumps(start))
    return process


def become_child() -> tuple[Any, list[socket.socket]]:
    """Gives the `start` and the sockets that `spawn` passed."""
    supervisor, *descriptors = map(int, sys.argv[1:])
    # The kernel then kills this process with its parent, even inside a step that never returns.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != supervisor:
        sys.exit(1)
    # A signal to the whole service must not cut short the drain, which the supervisor runs.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    links = [socket.socket(fileno=descriptor) for descriptor in descriptors]
    for link in links:
        link.set_inheritable(False)  # Or a compiler that we run would keep it open after our death.
    return pickle.load(sys.stdin.buffer), links


def beats(supervisor: socket.socket) -> Iterator[None]:
    """In a child: yields whenever a heartbeat is due, until the supervisor hangs up."""
    with selectors.DefaultSelector() as hang_up:
        hang_up.register(supervisor, selectors.EVENT_READ)
        while not hang_up.select(BEAT_SECONDS):
            yield


def end_all(processes: Sequence[subprocess.Popen[bytes]], patience: float) -> None:
    """Kills those that have not ended in so many seconds."""
    deadline = time.monotonic() + patience
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in a driver.
            process.wait(_DYING_SECONDS)


def ending(status: int | None) -> str:
    if status is None:
        return "hung as it ended"
    if status == -signal.SIGKILL:
        return "was killed, perhaps for want of memory"
    return f"ended with status {status}" if status >= 0 else f"died of signal {-status}"
