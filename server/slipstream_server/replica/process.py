"""A replica's process: an executor and an orchestrator, with a connection to each front end."""

import contextlib
import logging
import math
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
from slipstream_server.config.options import LogFormat
from slipstream_server.errors import Overloaded
from slipstream_server.multihost.leader import Leader
from slipstream_server.multihost.member import Member
from slipstream_server.orchestrator.loop import Orchestrator, OrchestratorOptions
from slipstream_server.orchestrator.messages import Report, Stats, Update
from slipstream_server.processes import control
from slipstream_server.processes.channel import frame, read_frames
from slipstream_server.processes.outbox import Outbox
from slipstream_server.processes.spawn import beats, become_child
from slipstream_server.processes.stages import reporting_stages
from slipstream_server.replica import wire
from slipstream_server.replica.listener import visitors
from slipstream_server.telemetry.logs import start_logging
from slipstream_server.text.grammars.lark import CHECKING_STACK_BYTES

MODULE = "slipstream_server.replica.process"  # Where it runs, its own name is __main__.

log = logging.getLogger(MODULE)


@dataclass(frozen=True, kw_only=True)
class Start:
    open_executor: Callable[[], Executor] | Member
    # The object that `open_executor` fills in or checks. Pickled together, the two still share it.
    identity: ModelIdentity = field(default_factory=ModelIdentity)
    queueing: OrchestratorOptions
    step_timeout: float
    host_timeout: float = math.inf
    cpus: frozenset[int] | None = None  # To keep to.
    log_format: LogFormat = "text"
    quiet: bool = False  # Another replica reports the same progress and warnings.
    fallbacks: dict[Fallback, str] = field(default_factory=dict)  # Those that the supervisor took.
    restarts: int = 0
    context: int = 0  # That the front ends have promised their clients.


def serve_replica(start: Start, supervisor: socket.socket, door: socket.socket) -> None:
    """Returns when the supervisor hangs up, or after telling it of a failure."""
    _Replica(start, supervisor).run(door)


class _Replica:
    """Each front end has a thread, so that a refusal or an abort need not wait for a step."""

    def __init__(self, start: Start, supervisor: socket.socket) -> None:
        self._start = start
        self._supervisor = supervisor
        self._reports = Outbox(supervisor)
        self._stats = Stats()
        # By the block of ids that each uses. Replaced and never changed, so a step needs no lock.
        self._front_ends: dict[int, Outbox] = {}
        self._lock = threading.Lock()
        self._has_failed = self._is_profiling = False

    def run(self, door: socket.socket) -> None:
        try:
            with reporting_stages(self._reports):
                executor = self._open_executor()
        except SetupError as error:
            return self._fail(str(error))
        info = replace(executor.info, fallbacks=executor.info.fallbacks | self._start.fallbacks)
        self._engine = control.Engine(executor.limits, info)
        self._orchestrator = Orchestrator(executor, self._start.queueing)
        self._reports.send(frame(control.Ready(self._engine, self._start.identity.weights)))
        threading.Thread(target=self._watch, daemon=True).start()
        threading.Thread(target=self._admit, args=[door], daemon=True).start()
        try:
            self._orchestrator.run(self._share_out)
        except Exception as error:
            if not (isinstance(executor, Leader) and executor.lost_a_host()):
                log.exception("A step failed")
                self._step_failed(f"a step failed: {first_line(error)}")
        else:
            if isinstance(executor, Leader):
                executor.dismiss()
            if self._is_profiling:
                self._finish_profile()

    def _finish_profile(self) -> None:
        try:
            worker.profile(None)
        except SetupError as error:
            log.error("%s", error)

    def _open_executor(self) -> Executor:
        start, how = self._start, self._start.open_executor
        executor = Leader(how, start.host_timeout, self._fail) if isinstance(how, Member) else how()
        if (context := executor.limits.max_model_len) < start.context:
            raise SetupError(f"memory is left for a context of {context}, not {start.context}")
        return executor

    def _watch(self) -> None:
        """Health means progress while work waits."""
        timeout = self._start.step_timeout
        for _ in beats(self._supervisor):
            since = self._orchestrator.turn_began
            if since and time.monotonic() - since > timeout:
                return self._step_failed(f"a step has not finished in {timeout:g} seconds")
            self._reports.send(frame(control.Beat()))
        self._orchestrator.stop()

    def _step_failed(self, cause: str) -> None:
        self._fail(cause, never_worked=not self._stats.output_tokens)

    def _fail(self, cause: str, never_worked: bool = False) -> None:
        failed = frame(control.Failed(cause, never_worked))
        with self._lock:  # Until the cause has gone out, no front end's thread may close its link.
            self._has_failed, front_ends, self._front_ends = True, self._front_ends, {}
            # The supervisor comes last, since it kills this process.
            for outbox in (*front_ends.values(), self._reports):
                outbox.send(failed)

    def _admit(self, door: socket.socket) -> None:
        for link in visitors(door):
            if self._has_failed:  # It knocks again, for the next process.
                return link.close()
            threading.Thread(target=self._attend, args=[link], daemon=True).start()

    def _attend(self, link: socket.socket) -> None:
        commands, outbox = map(wire.decode_command, read_frames(link)), Outbox(link)
        with link:
            if not isinstance(hello := next(commands, None), wire.Hello):
                return
            try:
                if hello.vocabulary:
                    self._orchestrator.learn(hello.vocabulary)
            except Exception as error:  # Or the front end would knock for ever.
                return self._fail(
                    f"grammars cannot use the vocabulary: {first_line(error)}", never_worked=True
                )
            with self._seated(hello.first_request_id, outbox):
                while not self._has_failed and (command := next(commands, None)) is not None:
                    if verdict := self._obey(command, outbox):
                        outbox.send(frame(verdict))

    @contextlib.contextmanager
    def _seated(self, first_id: int, outbox: Outbox) -> Iterator[None]:
        block = first_id // wire.IDS_PER_FRONT_END
        with self._lock:
            if not self._has_failed:
                outbox.send(frame(wire.Welcome(self._engine, self._start.restarts)))
                outbox.send(frame(wire.Stepped(Report([], self._stats))))
                self._front_ends = self._front_ends | {block: outbox}
        try:
            yield
        finally:
            with self._lock:
                self._front_ends = {at: x for at, x in self._front_ends.items() if at != block}
            self._orchestrator.abort_all(range(first_id, first_id + wire.IDS_PER_FRONT_END))

    def _obey(self, command: wire.Command, sender: Outbox) -> wire.Verdict | None:
        try:
            match command:
                case wire.Abort(request_id):
                    self._orchestrator.abort(request_id)
                case wire.Tell(keys):
                    for other in self._front_ends.values():
                        if other is not sender:
                            other.send(frame(wire.Placed(keys)))
                case wire.Submit():
                    self._orchestrator.submit(command.requests(), always=command.moved)
                    return wire.Verdict()
                case wire.Profile(folder):
                    worker.profile(folder)
                    self._is_profiling = folder is not None
                    return wire.Verdict()
        except (Overloaded, SetupError) as error:
            return wire.Verdict(str(error))
        return None

    def _share_out(self, report: Report) -> None:
        """All get the stats, since any of them may be asked for the metrics."""
        self._stats, front_ends = report.stats, self._front_ends
        shares: dict[int, list[Update]] = {block: [] for block in front_ends}
        for update in report.updates:
            if (share := shares.get(update.request_id // wire.IDS_PER_FRONT_END)) is not None:
                share.append(update)
        for block, share in shares.items():
            front_ends[block].send(frame(wire.Stepped(Report(share, report.stats))))


def main() -> None:
    start, (supervisor, door) = become_child()
    if start.cpus:
        os.sched_setaffinity(0, start.cpus)
    start_logging(start.log_format, logging.ERROR if start.quiet else logging.INFO)
    # So that a grammar which passed the front end's check cannot overflow a stack here.
    threading.stack_size(2 * CHECKING_STACK_BYTES)
    serve_replica(start, supervisor, door)


if __name__ == "__main__":
    main()
