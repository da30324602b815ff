"""A replica's process: an executor and an orchestrator, with a socket to each front end."""

import logging
import os
import socket
import threading
from collections.abc import Iterator, Sequence

from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.progress import log_to_stderr
from slipstream_server import worker
from slipstream_server.children import become_child
from slipstream_server.errors import Overloaded
from slipstream_server.orchestrator.loop import Orchestrator
from slipstream_server.orchestrator.messages import Report, Update, Vocabulary
from slipstream_server.replicas import wire
from slipstream_server.replicas.outbox import Outbox

log = logging.getLogger("slipstream_server.replicas.process")  # Its own name is __main__.


class _FrontEnd:
    def __init__(self, index: int, link: socket.socket) -> None:
        self.commands = wire.read_frames(link)
        self.ids = range(index * wire.IDS_PER_FRONT_END, (index + 1) * wire.IDS_PER_FRONT_END)
        self._outbox = Outbox(link)

    def send(self, event: wire.Event) -> None:
        self._outbox.send(wire.frame(event))


def serve_replica(
    links: Sequence[socket.socket], start: wire.Start, commands: Iterator[bytes]
) -> None:
    """Returns when all front ends have hung up, or after telling them of a failure.

    `commands` are the rest of the first link's.
    """
    front_ends = [_FrontEnd(index, link) for index, link in enumerate(links)]
    front_ends[0].commands = commands
    try:
        executor = start.open_executor()
    except SetupError as error:
        return front_ends[0].send(wire.Failed(str(error)))
    orchestrator = Orchestrator(executor, start.queueing)
    all_gone = threading.Barrier(len(links), action=orchestrator.stop)
    for each in front_ends:
        # Threads, so that a refusal or an abort need not wait for a step to end.
        arguments = (each, [x for x in front_ends if x is not each], orchestrator, all_gone)
        threading.Thread(target=_obey, args=arguments, daemon=True).start()
    front_ends[0].send(wire.Ready(executor.limits, executor.info))
    try:
        orchestrator.run(lambda report: _share_out(report, front_ends))
    except Exception as error:
        log.exception("A step failed")
        for each in front_ends:
            each.send(wire.Failed(f"a step failed: {first_line(error)}"))


def _share_out(report: Report, front_ends: Sequence[_FrontEnd]) -> None:
    """All get the stats, since any of them may be asked for the metrics."""
    if len(front_ends) == 1:
        return front_ends[0].send(wire.Stepped(report))
    shares: list[list[Update]] = [[] for _ in front_ends]
    for update in report.updates:
        shares[update.request_id // wire.IDS_PER_FRONT_END].append(update)
    for front_end, share in zip(front_ends, shares, strict=True):
        front_end.send(wire.Stepped(Report(share, report.stats)))


def _obey(
    front_end: _FrontEnd,
    others: Sequence[_FrontEnd],
    orchestrator: Orchestrator,
    all_gone: threading.Barrier,
) -> None:
    for command in map(wire.decode_command, front_end.commands):
        try:
            match command:
                case wire.Abort(request_id):
                    orchestrator.abort(request_id)
                    continue
                case wire.Tell(keys):
                    for other in others:
                        other.send(wire.Placed(keys))
                    continue
                case Vocabulary():
                    orchestrator.learn(command)
                case wire.Submit(requests):
                    orchestrator.submit(requests)
                case wire.Profile(folder):
                    worker.profile(folder)
        except (Overloaded, SetupError) as error:
            front_end.send(wire.Verdict(str(error)))
        else:
            front_end.send(wire.Verdict())
    orchestrator.abort_all(front_end.ids)
    all_gone.wait()


def main() -> None:
    links = become_child()
    commands = wire.read_frames(links[0])
    start = wire.decode_command(next(commands))
    assert isinstance(start, wire.Start)
    if start.cpus:
        os.sched_setaffinity(0, start.cpus)
    log_to_stderr(logging.ERROR if start.quiet else logging.INFO)
    serve_replica(links, start, commands)


if __name__ == "__main__":
    main()
