"""A replica's process: an executor and an orchestrator, at the far end of a socket."""

import contextlib
import ctypes
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator

from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.progress import log_to_stderr
from slipstream_server.errors import Overloaded
from slipstream_server.orchestrator.loop import Orchestrator
from slipstream_server.orchestrator.messages import Vocabulary
from slipstream_server.replicas import wire

log = logging.getLogger("slipstream_server.replicas.process")  # Its own name is __main__.

_PR_SET_PDEATHSIG = 1


def serve_replica(link: socket.socket, start: wire.Start, commands: Iterator[bytes]) -> None:
    """Returns when the front end hangs up, or after telling it of a failure."""
    lock = threading.Lock()

    def send(event: wire.Event) -> None:
        with lock, contextlib.suppress(OSError):  # The end of the commands will stop the loop.
            link.sendall(wire.frame(event))

    try:
        executor = start.open_executor()
    except SetupError as error:
        return send(wire.Failed(str(error)))
    orchestrator = Orchestrator(executor, start.queueing)
    # A thread, so that a refusal or an abort need not wait for a step to end.
    threading.Thread(target=_obey, args=(commands, orchestrator, send), daemon=True).start()
    send(wire.Ready(executor.limits, executor.info))
    try:
        orchestrator.run(lambda report: send(wire.Stepped(report)))
    except Exception as error:
        log.exception("A step failed")
        send(wire.Failed(f"a step failed: {first_line(error)}"))


def _obey(
    commands: Iterator[bytes], orchestrator: Orchestrator, send: Callable[[wire.Event], None]
) -> None:
    for command in map(wire.decode_command, commands):
        match command:
            case wire.Abort(request_id):
                orchestrator.abort(request_id)
            case Vocabulary():
                orchestrator.learn(command)
                send(wire.Verdict())
            case wire.Submit(requests):
                try:
                    orchestrator.submit(requests)
                except Overloaded as error:
                    send(wire.Verdict(str(error)))
                else:
                    send(wire.Verdict())
    orchestrator.stop()


def _end_with(supervisor: int) -> None:
    """Has the kernel kill this process with its parent, even inside a step that never returns."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != supervisor:
        sys.exit(1)
    # A signal to the whole service must not cut short the drain, which the supervisor runs.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)


def main() -> None:
    descriptor, supervisor = map(int, sys.argv[1:3])
    _end_with(supervisor)
    link = socket.socket(fileno=descriptor)
    link.set_inheritable(False)  # Or a compiler that we run would keep it open after our death.
    commands = wire.read_frames(link)
    start = wire.decode_command(next(commands))
    assert isinstance(start, wire.Start)
    if start.cpus:
        os.sched_setaffinity(0, start.cpus)
    log_to_stderr(logging.ERROR if start.quiet else logging.INFO)
    serve_replica(link, start, commands)


if __name__ == "__main__":
    main()
