"""Starts and ends the server's child processes."""

import contextlib
import ctypes
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from slipstream_engine.errors import SetupError

_PR_SET_PDEATHSIG = 1
_DYING_SECONDS = 10
_FILES_OF_OUR_OWN, _FILES_A_CHILD = 58, 3


def spawn(
    module: str,
    arguments: object,
    sockets: Sequence[socket.socket],
    environment: Mapping[str, str],
    *,
    output: int | None = None,
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Runs a module that calls `become_child`, and returns its process and a connection to it.

    `arguments` may name code to run, so they are pickled. They go by the child's standard input,
    which only its parent can write, and never by a socket.
    """
    near, far = socket.socketpair()
    with far:
        descriptors = [each.fileno() for each in (far, *sockets)]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(os.getpid()), *map(str, descriptors)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**os.environ, **environment},
            pass_fds=descriptors,
            start_new_session=True,  # A terminal's Ctrl-C then does not reach it.
        )
    assert process.stdin
    with contextlib.suppress(BrokenPipeError), process.stdin:  # The connection will show its death.
        process.stdin.write(pickle.dumps(arguments))
    return process, near


def become_child(*, die_with_parent: bool = True) -> tuple[Any, list[socket.socket]]:
    """Returns the arguments of `spawn`, and its sockets, after the connection to the parent.

    With `die_with_parent`, the kernel kills this process when the thread that spawned it ends, even
    inside a step that never returns.
    """
    parent, *descriptors = map(int, sys.argv[1:])
    if die_with_parent and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        sys.exit(1)
    # A signal to the whole service must not cut short the drain, which the supervisor runs.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
    for each in sockets:
        each.set_inheritable(False)  # A compiler that we run must not keep it open after our death.
    return pickle.load(sys.stdin.buffer), sockets


def allow_open_files() -> int:
    """Raises the limit, often 1,024, as far as is allowed, since each stream is a connection."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def check_open_files(children: int) -> int:
    """Returns how many are left for clients. With too few, native code crashes without a cause."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit <= (needed := _FILES_OF_OUR_OWN + _FILES_A_CHILD * children):
        raise SetupError(
            f"a process may open only {limit} files, and more than {needed} are needed; "
            "raise the limit with `ulimit -n`, or LimitNOFILE under systemd"
        )
    return limit - needed


def end_all(processes: Sequence[subprocess.Popen[bytes]], timeout: float) -> None:
    """Kills those that have not ended in so many seconds."""
    deadline = time.monotonic() + timeout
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
