"""A follower's process: an executor that does as the first host says."""

import logging
import os
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from slipstream_engine.contract import Executor, StepResult
from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.platform import progress
from slipstream_server.config.options import LogFormat
from slipstream_server.multihost import wire
from slipstream_server.multihost.member import Member
from slipstream_server.multihost.peer import Link
from slipstream_server.multihost.rendezvous import join
from slipstream_server.processes import control
from slipstream_server.processes.channel import frame
from slipstream_server.processes.outbox import Outbox
from slipstream_server.processes.spawn import beats, become_child
from slipstream_server.processes.stages import reporting_stages
from slipstream_server.telemetry.logs import start_logging

MODULE = "slipstream_server.multihost.follower"  # Where it runs, its own name is __main__.

log = logging.getLogger(MODULE)


@dataclass(frozen=True, kw_only=True)
class Start:
    member: Member
    patience: float  # With a silent first host.
    log_format: LogFormat


class _Follower:
    def __init__(self, start: Start, supervisor: socket.socket) -> None:
        self._start = start
        self._supervisor = supervisor
        self._reports = Outbox(supervisor)
        self._leader: Link | None = None
        self._is_over = threading.Event()

    def run(self) -> None:
        try:
            with reporting_stages(self._reports):
                executor, leader = self._load()
        except SetupError as error:
            self._fail(str(error))
        else:
            leader.patience = self._start.patience
            self._reports.send(frame(control.Ready()))
            threading.Thread(target=self._beat, daemon=True).start()
            try:
                self._follow(executor, leader)
            except Exception as error:
                self._step_failed(error)
            else:
                self._is_over.set()
                return self._reports.send(frame(control.Finished()))
        threading.Event().wait()  # To be killed. An exit would wait for the other hosts.

    def _load(self) -> tuple[Executor, Link]:
        with progress.waiting_for("the other hosts to join"):
            self._leader = leader = join(self._start.member)
            # Only the supervisor hears of the others' progress, or it would echo for ever.
            leader.watch(self._fail, lambda: self._reports.send(frame(control.Beat())))
            leader.expect(wire.Load)
        with progress.listening(lambda _: leader.send(frame(wire.Progress()))):
            executor, facts = self._start.member.load()
        leader.send(frame(wire.Loaded(dict(facts))))
        with progress.waiting_for("the other hosts to load"):
            leader.expect(wire.Serve)
        return executor, leader

    def _follow(self, executor: Executor, leader: Link) -> None:
        # Results are read only for their errors, and on the side, so that no step starts late.
        with ThreadPoolExecutor(1) as checking:
            while isinstance(word := leader.receive(), wire.Forward):
                executor.forward(word.plan)
                step = executor.sample(word.plan, leader.expect(wire.Sample).masks)
                checking.submit(step.result).add_done_callback(self._check)

    def _check(self, step: Future[StepResult]) -> None:
        if error := step.exception():
            self._step_failed(error)

    def _step_failed(self, error: BaseException) -> None:
        if not self._is_over.wait(1):  # A lost host is the likelier cause, and the clearer one.
            log.error("A step failed", exc_info=error)
            self._fail(f"a step failed: {first_line(error)}")

    def _beat(self) -> None:
        for _ in beats(self._supervisor):
            self._reports.send(frame(control.Beat()))
        if not self._is_over.is_set():
            # The first host sees the link close, as it does if the kernel ends this process first.
            os._exit(0)

    def _fail(self, cause: str) -> None:
        self._is_over.set()
        if self._leader:
            self._leader.send(frame(control.Failed(cause)))
        self._reports.send(frame(control.Failed(cause)))


def main() -> None:
    start, (supervisor,) = become_child()
    start_logging(start.log_format)
    _Follower(start, supervisor).run()


if __name__ == "__main__":
    main()
