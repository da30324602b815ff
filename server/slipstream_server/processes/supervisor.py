"""Keeps child processes running. It opens no device, and reads nothing that a client sent."""

import contextlib
import logging
import math
import selectors
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from slipstream_engine.checkpoints.identity import ModelIdentity
from slipstream_engine.errors import SetupError
from slipstream_engine.platform.progress import Stage
from slipstream_server.processes import control
from slipstream_server.processes.channel import frame, take_frames
from slipstream_server.processes.spawn import end_all, ending, spawn

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30
_STEADY_SECONDS = 60  # A child that served this long was not in a crash loop.
_SLOW_RESTART = 10  # Times the first start, or the heartbeat's timeout if that is longer.
_STOP_SECONDS = 10  # For a running step to end. One that is killed may leave libtpu's lock file.
_RELEASE_SECONDS = 120  # For the kernel to take back a killed process's chips and pinned memory.


@dataclass(frozen=True, kw_only=True)
class Role:
    """A job that one process after another may hold."""

    name: str
    module: str
    start: Callable[["Child"], object]  # What to tell the next process.
    sockets: Sequence[socket.socket]
    environment: Mapping[str, str] = field(default_factory=dict)  # Added to ours.
    identity: ModelIdentity = field(default_factory=ModelIdentity)  # Of the model that it loads.
    # The seconds that a start may go without progress, in most stages and in opening devices.
    start_timeout: float = math.inf
    opening_timeout: float = math.inf


class Child:
    process: subprocess.Popen[bytes]

    def __init__(self, role: Role) -> None:
        self.role = role
        self.restarts = 0
        self.engine: control.Engine | None = None  # That of its first process.
        self.greeting: control.Order | None = None  # For each new process.
        self.link: socket.socket | None = None  # None between processes.
        self.received = bytearray()
        self.ready_at: float | None = None
        self.stage = Stage()  # Of a process that is not ready yet.
        self.gave_a_cause = False  # For its failure, which a crash or a hang does not.
        self.silent_seconds = 0.0
        self.failures_in_a_row = 0
        self.restart_at = self.added_at = time.monotonic()
        self.patience = math.inf  # For a restart, once its first start has shown what is usual.

    @property
    def stage_timeout(self) -> float:
        if self.stage.is_a_wait:
            return math.inf
        return self.role.opening_timeout if self.stage.opens_devices else self.role.start_timeout

    def tell(self, order: control.Order) -> None:
        with contextlib.suppress(OSError):  # Its death is noticed by the end of the stream.
            if self.link:
                self.link.sendall(frame(order))


class Supervisor:
    """Children die with the thread that starts them, which is the one in `add` or `poll`."""

    def __init__(self, *, max_restarts: int, heartbeat_timeout: float) -> None:
        self.failure: str | None = None  # Why a child has been given up.
        self.culprit: Child | None = None  # The one that failed the first start.
        self.is_starting = True  # Then a failure is the set-up's, and would only repeat.
        self.is_stopping = False
        self._max_restarts = max_restarts
        self._heartbeat_timeout = heartbeat_timeout
        self._children: list[Child] = []
        self._selector = selectors.DefaultSelector()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        serving = [x.process for x in self._children if x.link and x.ready_at]
        for child in self._children:
            self._hang_up(child)
        end_all(serving, 0 if self.is_starting else _STOP_SECONDS)
        end_all([child.process for child in self._children], 0)
        self._selector.close()

    def add(self, role: Role) -> Child:
        self._launch(child := Child(role))
        self._children.append(child)
        return child

    def remove(self, children: Sequence[Child]) -> None:
        """Kills them, and forgets their failure. It returns once nothing of theirs holds a chip."""
        for child in children:
            self.kill(child)
        deadline = time.monotonic() + _RELEASE_SECONDS
        for child in children:
            try:
                child.process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                raise SetupError(
                    f"{child.role.name} (process {child.process.pid}) has not ended "
                    f"{_RELEASE_SECONDS} s after it was killed, so it may be stuck in the driver; "
                    "restart the machine"
                ) from None
            self._children.remove(child)
        self.failure = self.culprit = None

    def await_ready(self, children: Sequence[Child]) -> None:
        """The first failure of any child ends the wait."""
        while not all(child.ready_at for child in children):
            self.poll()
            if self.failure:
                raise SetupError(self.failure)

    def poll(self) -> None:
        """Waits a moment for news, and acts on it."""
        before = time.monotonic()
        news = self._selector.select(_POLL_SECONDS)
        # If this process was stopped too, the children had no chance to be heard.
        waited = min(time.monotonic() - before, 2 * _POLL_SECONDS)
        for key, _ in news:
            self._listen_to(key.data)
        for child in self._children:
            child.silent_seconds += waited
            if child.link and child.ready_at:
                if child.silent_seconds > self._heartbeat_timeout:
                    self._lose(child, f"gave no sign of life for {self._heartbeat_timeout:g} s")
            elif not child.link and self._is_due(child):
                child.restarts += 1
                self._launch(child)
            elif child.link and child.silent_seconds > (limit := child.stage_timeout):
                self._lose(child, f"hung, with no progress for {limit:g} s (see --start-timeout)")
            elif self._restarts and time.monotonic() > child.restart_at + child.patience:
                self._lose(child, f"did not come back in {child.patience:.0f} s")

    def kill(self, child: Child) -> None:
        self._hang_up(child)
        child.process.kill()

    @property
    def _restarts(self) -> bool:
        return not (self.failure or self.is_stopping)

    def _is_due(self, child: Child) -> bool:
        # Until the old process has quite gone, it may hold the chips.
        has_gone = child.process.poll() is not None
        return has_gone and self._restarts and time.monotonic() >= child.restart_at

    def _launch(self, child: Child) -> None:
        role, (near, far) = child.role, socket.socketpair()
        with far:
            sockets = [far, *role.sockets]
            child.process = spawn(role.module, role.start(child), sockets, role.environment)
        child.link, child.received, child.ready_at = near, bytearray(), None
        child.stage, child.silent_seconds, child.gave_a_cause = Stage(), 0, False
        self._selector.register(near, selectors.EVENT_READ, child)
        if child.greeting:
            child.tell(child.greeting)

    def _listen_to(self, child: Child) -> None:
        assert child.link
        chunk, child.silent_seconds = b"", 0
        with contextlib.suppress(ConnectionError):
            child.received += (chunk := child.link.recv(2**16))
        for report in map(control.decode_report, take_frames(child.received)):
            if isinstance(report, control.Failed):
                child.gave_a_cause = True
                return self._lose(child, f"failed: {report.cause}", report.never_worked)
            if isinstance(report, control.Starting):
                child.stage = report.stage
            self.is_stopping |= isinstance(report, control.Finished)
            if isinstance(report, control.Ready):
                child.stage = Stage()
                try:  # Replicas that start together cannot know what the others have loaded.
                    child.role.identity.confirm_weights(report.weights or {})
                except SetupError as error:
                    return self._lose(child, f"failed: {error}")
                child.ready_at, child.engine = time.monotonic(), child.engine or report.engine
                if child.restarts:
                    log.info("%s is serving again", child.role.name.capitalize())
                else:
                    usual = max(child.ready_at - child.added_at, self._heartbeat_timeout)
                    child.patience = _SLOW_RESTART * usual
        if not chunk:
            end_all([child.process], _STOP_SECONDS)
            if self.is_stopping and child.process.returncode == 0:
                return self._hang_up(child)
            self._lose(child, ending(child.process.returncode))

    def _lose(self, child: Child, how: str, never_worked: bool = False) -> None:
        self.kill(child)
        name, now = child.role.name, time.monotonic()
        if child.ready_at and now - child.ready_at > _STEADY_SECONDS and not never_worked:
            child.failures_in_a_row = 0
        child.failures_in_a_row = count = child.failures_in_a_row + 1
        what = f"{name} {how}"
        if self.is_starting or child.stage != Stage():
            what = f"while {child.stage.name}, {what}"
        sentence = what[0].upper() + what[1:]
        if self.is_starting:
            if not self.failure:
                self.failure, self.culprit = what, child
        elif self.is_stopping:
            log.error("%s", sentence)
        elif count > self._max_restarts:
            streak = f"failure {count} in a row, and --max-restarts is {self._max_restarts}"
            self.failure = self.failure or f"{what} ({streak})"
        else:
            pause = min(_FIRST_PAUSE * 2 ** min(count - 1, 16), _LONGEST_PAUSE)
            child.restart_at = now + pause
            log.error("%s. It restarts in %g s", sentence, pause)

    def _hang_up(self, child: Child) -> None:
        if link := child.link:
            child.link = None
            self._selector.unregister(link)
            link.close()
