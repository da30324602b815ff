"""A replica's process: an executor and an orchestrator, with a connection to each front end."""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from slipstream_engine.checkpoints.identity import ModelIdentity
from slipstream_engine.contract import Executor, Fallback
from slipstream_engine.errors import SetupError, first_line
from slipstream_server import worker
from slipstream_server.config.options import ServerOptions
from slipstream_server.errors import Overloaded
from slipstream_server.multihost.leader import Leader
from slipstream_server.multihost.member import Member
from slipstream_server.orchestrator.loop import Orchestrator
from slipstream_server.orchestrator.messages import Stats, Update
from slipstream_server.processes import control
from slipstream_server.processes.channel import Channel, start_thread
from slipstream_server.processes.heartbeat import start_heartbeat
from slipstream_server.processes.listener import accept
from slipstream_server.processes.spawn import become_child
from slipstream_server.processes.stages import reporting_stages
from slipstream_server.replica import wire
from slipstream_server.replica.adapters import ReadFiles, ReplicaAdapters, adapter_reader
from slipstream_server.telemetry.logs import start_logging

MODULE = "slipstream_server.replica.process"  # Where it runs, its own name is __main__.

log = logging.getLogger(MODULE)


_FrontEnd = Channel[wire.FromFrontEnd]


@dataclass(frozen=True, kw_only=True)
class ReplicaArguments:
    open_executor: Callable[[], Executor] | Member
    # `open_executor` fills in or checks this object. Pickled together, the two still share it.
    identity: ModelIdentity = field(default_factory=ModelIdentity)
    options: ServerOptions
    cpus: frozenset[int] | None = None
    quiet: bool = False  # Another replica logs the same progress and warnings.
    fallbacks: dict[Fallback, str] = field(default_factory=dict)  # The supervisor took these.
    restarts: int = 0
    promised_context: int = 0  # The front ends have told their clients of this length.
    read_adapter: ReadFiles | None = None


class Replica:
    """Each front end has a thread, so that a refusal or an abort need not wait for a step."""

    def __init__(self, arguments: ReplicaArguments, supervisor: socket.socket) -> None:
        self._arguments = arguments
        self._supervisor = control.SupervisorChannel(supervisor, control.FromSupervisor)
        self._stats = Stats()
        # The key is a block of request ids. The dict is replaced and never changed, so a step can
        # read it without the lock.
        self._front_ends: dict[int, _FrontEnd] = {}
        self._lock = threading.Lock()
        self._has_failed = self._is_profiling = False

    def run(self, listener: socket.socket) -> None:
        """Returns when the supervisor hangs up, or after telling it of a failure."""
        try:
            with reporting_stages(self._supervisor):
                executor = self._open_executor()
        except SetupError as error:
            return self._fail(str(error))
        info = replace(executor.info, fallbacks=executor.info.fallbacks | self._arguments.fallbacks)
        self._engine = control.LoadedEngine(executor.limits, info)
        read_files = self._arguments.read_adapter
        read = adapter_reader(read_files, info.dtype) if read_files else None
        self.orchestrator = Orchestrator(executor, self._arguments.options, read)
        self._adapters = self.orchestrator.adapters and ReplicaAdapters(self.orchestrator)
        self._supervisor.send(control.Ready(self._engine, self._arguments.identity.weights))
        start_heartbeat(self._supervisor, self._check_deadlines)
        start_thread(self._stop_on_hang_up)
        start_thread(self._accept_front_ends, listener)
        try:
            self.orchestrator.run(self._send_outputs)
        except Exception as error:
            if not (isinstance(executor, Leader) and executor.lost_a_host()):
                log.exception("A step failed")
                self._step_failed(f"a step failed: {first_line(error)}")
        else:
            if isinstance(executor, Leader):
                executor.stop_followers()
            if self._is_profiling:
                self._finish_profile()

    def hang_up(self) -> None:
        """Does what the end of a process would, for a replica that is a thread."""
        front_ends = self._front_ends.values()
        self._fail("the replica has ended")
        for front_end in front_ends:
            front_end.close()
        self._supervisor.close()

    def _finish_profile(self) -> None:
        try:
            worker.profile(None)
        except SetupError as error:
            log.error("%s", error)

    def _open_executor(self) -> Executor:
        how, timeout = self._arguments.open_executor, self._arguments.options.host_timeout
        executor = Leader(how, timeout, self._fail) if isinstance(how, Member) else how()
        context, promised = executor.limits.max_model_len, self._arguments.promised_context
        if context < promised:
            raise SetupError(f"memory is left for a context of {context}, not {promised}")
        return executor

    def _check_deadlines(self) -> bool:
        self.orchestrator.grammars.expire()
        since, timeout = self.orchestrator.turn_began, self._arguments.options.step_timeout
        if since and time.monotonic() - since > timeout:
            self._step_failed(f"a step has not finished in {timeout:g} seconds")
            return False
        return True

    def _stop_on_hang_up(self) -> None:
        self._supervisor.receive()  # The supervisor sends a replica nothing.
        self.orchestrator.stop()

    def _step_failed(self, cause: str) -> None:
        self._fail(cause, never_worked=not self._stats.generated_tokens)

    def _fail(self, cause: str, never_worked: bool = False) -> None:
        failed = control.Failed(cause, never_worked)
        with self._lock:  # No front end's thread may close its channel until the cause is sent.
            self._has_failed, front_ends, self._front_ends = True, self._front_ends, {}
            for front_end in front_ends.values():
                front_end.send(failed)
            self._supervisor.send(failed)  # The supervisor comes last, since it kills this process.

    def _accept_front_ends(self, listener: socket.socket) -> None:
        for connection in accept(listener):
            if self._has_failed:  # The front end connects again, and so reaches the next process.
                return connection.close()
            start_thread(self._serve_front_end, Channel(connection, wire.FromFrontEnd))

    def _serve_front_end(self, front_end: _FrontEnd) -> None:
        with front_end:
            if not isinstance(hello := front_end.receive(), wire.Hello):
                return
            try:
                if hello.vocabulary:
                    self.orchestrator.set_vocabulary(hello.vocabulary)
            except Exception as error:  # The front end would otherwise reconnect for ever.
                return self._fail(
                    f"grammars cannot use the vocabulary: {first_line(error)}", never_worked=True
                )
            with self._registered(hello.first_request_id, front_end):
                while not self._has_failed and (message := front_end.receive()) is not None:
                    self._handle(message, front_end)

    @contextlib.contextmanager
    def _registered(self, first_id: int, front_end: _FrontEnd) -> Iterator[None]:
        block = first_id // wire.IDS_PER_FRONT_END
        with self._lock:
            if not self._has_failed:
                front_end.send(wire.Welcome(self._engine, self._arguments.restarts))
                front_end.send(wire.Outputs([], self._stats))
                if self._adapters:
                    front_end.send(wire.AdapterState(self._adapters.stats))
                self._front_ends = self._front_ends | {block: front_end}
        try:
            yield
        finally:
            with self._lock:
                self._front_ends = {at: x for at, x in self._front_ends.items() if at != block}
            self.orchestrator.abort_all(range(first_id, first_id + wire.IDS_PER_FRONT_END))

    def _handle(self, message: wire.FromFrontEnd, sender: _FrontEnd) -> None:
        try:
            match message:
                case wire.Abort(request_id):
                    self.orchestrator.abort(request_id)
                case wire.PrefixRouted():
                    for other in self._front_ends.values():
                        if other is not sender:
                            other.send(message)
                case wire.Submit():
                    self.orchestrator.submit(message.requests(), always=message.moved)
                    sender.send(wire.Ack())
                case wire.HoldAdapters() if self._adapters:
                    self._adapters.change(message)
                case wire.Profile(folder):
                    worker.profile(folder)
                    self._is_profiling = folder is not None
                    sender.send(wire.Ack())
        except (Overloaded, SetupError) as error:
            sender.send(wire.Ack(refusal=str(error)))

    def _send_outputs(self, updates: list[Update], stats: Stats) -> None:
        """Every front end gets the stats, since any of them may be asked for the metrics."""
        if self._adapters and self._adapters.after_turn():
            with self._lock:  # A front end that is joining must not miss the change.
                for front_end in self._front_ends.values():
                    front_end.send(wire.AdapterState(self._adapters.stats))
        self._stats, front_ends = stats, self._front_ends
        shares: dict[int, list[Update]] = {block: [] for block in front_ends}
        for update in updates:
            if (share := shares.get(update.request_id // wire.IDS_PER_FRONT_END)) is not None:
                share.append(update)
        for block, share in shares.items():
            front_ends[block].send(wire.Outputs(share, stats))


def main() -> None:
    arguments, (supervisor, listener) = become_child()
    if arguments.cpus:
        os.sched_setaffinity(0, arguments.cpus)
    start_logging(arguments.options.log_format, logging.ERROR if arguments.quiet else logging.INFO)
    Replica(arguments, supervisor).run(listener)


if __name__ == "__main__":
    main()
