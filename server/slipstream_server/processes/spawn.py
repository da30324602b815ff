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
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from slipstream_engine.errors import SetupError

_PR_SET_PDEATHSIG = 1
_DYING_SECONDS = 10
_MAX_SOCKETS = 253  # Linux passes no more in one message.
_FILES_OF_OUR_OWN, _FILES_A_CHILD = 58, 3


class Standby:
    """A process of a module that calls `become_child`, which has not yet been given its work.

    What it is given may name code to run, so that is pickled. It goes by the child's standard
    input, which only its parent can write, and never by a socket.
    """

    def __init__(
        self,
        module: str,
        environment: Mapping[str, str],
        *,
        prepare: Callable[[], object] | None = None,  # The child calls this while it waits.
        output: int | None = None,
    ) -> None:
        self.module, self.environment, self.is_waiting = module, environment, True
        self._connection, far = socket.socketpair()
        with far:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(os.getpid()), str(far.fileno())],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={**os.environ, **environment},
                pass_fds=[far.fileno()],
                start_new_session=True,  # A terminal's Ctrl-C then does not reach it.
            )
        assert self._process.stdin
        self._input = self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            os.write(self._input.fileno(), pickle.dumps(prepare))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Ends the process, unless it has been given work."""
        if self.is_waiting:
            end_all([self._process], 0)
            self._input.close()
            self._connection.close()

    def assign(
        self, arguments: object, sockets: Sequence[socket.socket]
    ) -> tuple[subprocess.Popen[bytes], socket.socket]:
        """Returns the process and a connection to it, which will show if it has died."""
        with contextlib.suppress(ConnectionError), self._input:
            socket.send_fds(self._connection, [b"."], [each.fileno() for each in sockets])
            self._input.write(pickle.dumps(arguments))
        self.is_waiting = False
        return self._process, self._connection


def spawn(
    module: str,
    arguments: object,
    sockets: Sequence[socket.socket],
    environment: Mapping[str, str],
    *,
    output: int | None = None,
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Starts a child and gives it its work at once."""
    with Standby(module, environment, output=output) as child:
        return child.assign(arguments, sockets)


def become_child(*, die_with_parent: bool = True) -> tuple[Any, list[socket.socket]]:
    """Returns the arguments of `spawn`, and its sockets, after the connection to the parent.

    With `die_with_parent`, the kernel kills this process when the thread that spawned it ends, even
    inside a step that never returns.
    """
    parent, descriptor = map(int, sys.argv[1:])
    if die_with_parent and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        sys.exit(1)
    # A signal to the whole service must not cut short the drain, which the supervisor runs.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    connection = socket.socket(fileno=descriptor)
    if prepare := pickle.load(sys.stdin.buffer):
        prepare()
    is_assigned, descriptors, *_ = socket.recv_fds(connection, 1, _MAX_SOCKETS)
    if not is_assigned:
        sys.exit(1)
    sockets = [connection, *(socket.socket(fileno=each) for each in descriptors)]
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
