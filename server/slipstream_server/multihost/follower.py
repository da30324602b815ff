"""A follower's process, which runs each plan that the first host sends."""

import logging
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor

from slipstream_engine.contract import Executor, StepResult
from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.platform import progress
from slipstream_server.multihost import wire
from slipstream_server.multihost.member import Member
from slipstream_server.multihost.peer import Peer
from slipstream_server.multihost.rendezvous import join
from slipstream_server.processes import control
from slipstream_server.processes.channel import Channel, start_thread
from slipstream_server.processes.heartbeat import Heartbeat, start_heartbeat
from slipstream_server.processes.spawn import become_child
from slipstream_server.processes.stages import reporting_stages
from slipstream_server.telemetry.logs import start_logging

MODULE = "slipstream_server.multihost.follower"  # Where it runs, its own name is __main__.

log = logging.getLogger(MODULE)


class _Follower:
    def __init__(self, supervisor: control.SupervisorChannel) -> None:
        self._supervisor = supervisor
        self._leader: Peer | None = None
        self._is_over = threading.Event()

    def run(self, member: Member, host_timeout: float) -> None:
        try:
            with reporting_stages(self._supervisor):
                executor, leader = self._load(member)
        except SetupError as error:
            self._fail(str(error))
        else:
            leader.timeout = host_timeout
            self._supervisor.send(control.Ready())
            start_heartbeat(self._supervisor)
            start_thread(self._exit_when_told)
            try:
                self._follow(executor, leader)
            except Exception as error:
                self._step_failed(error)
            else:
                self._is_over.set()
                return self._supervisor.send(control.Finished())
        threading.Event().wait()  # The supervisor kills it. An exit would wait for the other hosts.

    def _load(self, member: Member) -> tuple[Executor, Peer]:
        with progress.waiting_for("the other hosts to join"):
            self._leader = leader = join(member)
            # Only the supervisor is told of the others' progress, or it would echo for ever.
            leader.watch(self._fail, lambda: self._supervisor.send(Heartbeat()))
            leader.expect(wire.Load)
        with progress.listening(lambda _: leader.send(wire.Progress())):
            executor, facts = member.load()
        leader.send(wire.Loaded(dict(facts)))
        with progress.waiting_for("the other hosts to load"):
            leader.expect(wire.Serve)
        return executor, leader

    def _follow(self, executor: Executor, leader: Peer) -> None:
        # Results are read only for their errors, on another thread, so that no step starts late.
        with ThreadPoolExecutor(1) as checking:
            while isinstance(message := leader.receive(), wire.Execute):
                step = executor.execute(message.plan)
                checking.submit(step.result).add_done_callback(self._check)

    def _check(self, step: Future[StepResult]) -> None:
        if error := step.exception():
            self._step_failed(error)

    def _step_failed(self, error: BaseException) -> None:
        if not self._is_over.wait(1):  # A lost host is the likelier cause, and the clearer one.
            log.error("A step failed", exc_info=error)
            self._fail(f"a step failed: {first_line(error)}")

    def _exit_when_told(self) -> None:
        """Host 0 needs this host for its drain, so only a second `Drain` or a hang-up ends it."""
        self._supervisor.receive()
        self._supervisor.receive()
        if not self._is_over.is_set():
            os._exit(0)  # Host 0 sees the connection close.

    def _fail(self, cause: str) -> None:
        self._is_over.set()
        if self._leader:
            self._leader.send(control.Failed(cause))
        self._supervisor.send(control.Failed(cause))


def main() -> None:
    (member, options), (supervisor,) = become_child()
    start_logging(options.log_format)
    _Follower(Channel(supervisor, control.FromSupervisor)).run(member, options.host_timeout)


if __name__ == "__main__":
    main()
