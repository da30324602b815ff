"""Keeps child processes running. It opens no device, and reads nothing that a client sent."""

import contextlib
import functools
import itertools
import logging
import math
import queue
import socket
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from slipstream_engine.checkpoints.identity import ModelIdentity
from slipstream_engine.errors import SetupError
from slipstream_engine.platform.progress import Stage
from slipstream_server.config.options import ServerOptions
from slipstream_server.processes import control
from slipstream_server.processes.channel import Channel, start_thread
from slipstream_server.processes.listener import Listener
from slipstream_server.processes.spawn import Standby, end_all, ending

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30
_STEADY_SECONDS = 60  # A child that served this long was not in a crash loop.
_SLOW_RESTART = 10  # A restart may take so many times as long as the first start.
_STOP_SECONDS = 10  # A running step gets so long to end, since a kill may leave libtpu's lock file.
_RELEASE_SECONDS = 120  # The kernel gets so long to take back a killed process's chips and memory.


@dataclass(frozen=True, kw_only=True)
class ChildSpec:
    """Says how to start a child, the first time and at each restart."""

    name: str
    module: str
    arguments: Callable[["Child"], object]
    sockets: Sequence[socket.socket] = ()
    environment: Mapping[str, str] = field(default_factory=dict)  # These are added to ours.
    identity: ModelIdentity = field(default_factory=ModelIdentity)  # Of the model that it loads.
    # The seconds that a start may go without progress, in most stages and in opening devices.
    start_timeout: float = math.inf
    opening_timeout: float = math.inf
    # It also gets each message of each of the child's processes, and None when one has gone.
    on_message: Callable[[Channel[control.FromChild], control.FromChild | None], None] | None = None


class Child:
    process: subprocess.Popen[bytes]

    def __init__(self, spec: ChildSpec) -> None:
        self.spec = spec
        self.restarts = 0
        self.engine: control.LoadedEngine | None = None  # Its first process loaded this.
        self.first_message: control.FromSupervisor | None = None  # Each new process is sent it.
        self.channel: Channel[control.FromChild] | None = None  # It is None between processes.
        self.ready_at: float | None = None
        self.was_ready = False
        self.stage = Stage()
        self.gave_a_cause = False  # A child that crashes or hangs does not say why.
        self.silent_seconds = 0.0
        self.failures_in_a_row = 0
        self.restart_at = self.added_at = time.monotonic()
        self.restart_timeout = math.inf  # Its first start shows how long is usual.

    @property
    def stage_timeout(self) -> float:
        if self.stage.kind == "wait":  # The process that it waits for has its own timeout.
            return math.inf
        is_opening = self.stage.kind == "open_devices"
        return self.spec.opening_timeout if is_opening else self.spec.start_timeout

    def send(self, message: control.FromSupervisor) -> None:
        if self.channel:
            self.channel.send(message)

    def hang_up(self) -> None:
        if channel := self.channel:
            self.channel = None
            channel.close()

    def kill(self) -> None:
        self.hang_up()
        self.process.kill()


class Supervisor:
    """Children die with the thread that starts them, which is the one in `add` or `poll`."""

    def __init__(self, options: ServerOptions, standby: Standby | None = None) -> None:
        """`standby` becomes the first child that has its module and environment."""
        self.options, self._standby = options, standby
        # They are kept by replica, and outlive the processes on both sides.
        self.listeners: defaultdict[int, Listener] = defaultdict(Listener)
        self.failure: str | None = None  # It says why a child has been given up.
        self.failed_at_start: Child | None = None
        self.is_stopping = False
        self._children: list[Child] = []
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        serving = [x.process for x in self._children if x.channel and x.ready_at]
        for child in self._children:
            child.hang_up()
        end_all(serving, 0 if self._is_starting else _STOP_SECONDS)
        end_all([child.process for child in self._children], 0)
        for listener in self.listeners.values():
            listener.close()

    def add(self, spec: ChildSpec) -> Child:
        try:
            self._launch(child := Child(spec))
        except OSError as error:
            raise SetupError(f"{spec.name} cannot start: {error.strerror}") from error
        self._children.append(child)
        return child

    def remove(self, children: Sequence[Child]) -> None:
        """Kills them, and forgets their failure. It returns once nothing of theirs holds a chip."""
        for child in children:
            child.kill()
        deadline = time.monotonic() + _RELEASE_SECONDS
        for child in children:
            try:
                child.process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                raise SetupError(
                    f"{child.spec.name} (process {child.process.pid}) has not ended "
                    f"{_RELEASE_SECONDS} s after it was killed, so it may be stuck in the driver; "
                    "restart the machine"
                ) from None
            self._children.remove(child)
        self.failure = self.failed_at_start = None

    def await_ready(self, children: Sequence[Child]) -> None:
        """The first failure of any child ends the wait."""
        while not all(child.ready_at for child in children):
            self.poll()
            if self.failure:
                raise SetupError(self.failure)

    def poll(self) -> None:
        """Waits a moment for a message, handles those that have come, and checks the timeouts."""
        before, handlers = time.monotonic(), []
        with contextlib.suppress(queue.Empty):
            handlers.append(self._inbox.get(timeout=_POLL_SECONDS))
        # If this process was suspended too, the children had no chance to be heard.
        waited = min(time.monotonic() - before, 2 * _POLL_SECONDS)
        for handle in (*handlers, *(self._inbox.get() for _ in range(self._inbox.qsize()))):
            handle()
        for child in self._children:
            child.silent_seconds += waited
            if child.channel and child.ready_at:
                if child.silent_seconds > (limit := self.options.heartbeat_timeout):
                    self._lose(child, f"gave no sign of life for {limit:g} s")
            elif not child.channel and self._is_due(child):
                self._restart(child)
            elif child.channel and child.silent_seconds > (limit := child.stage_timeout):
                self._lose(child, f"hung, with no progress for {limit:g} s (see --start-timeout)")
            elif self._restarts and time.monotonic() > child.restart_at + child.restart_timeout:
                self._lose(child, f"did not come back in {child.restart_timeout:.0f} s")

    @property
    def _is_starting(self) -> bool:
        """Until every child has been ready, a failure is the set-up's, and would only repeat."""
        return not all(child.was_ready for child in self._children)

    @property
    def _restarts(self) -> bool:
        return not (self.failure or self.is_stopping)

    def _is_due(self, child: Child) -> bool:
        # Until the old process has quite gone, it may hold the chips.
        has_gone = child.process.poll() is not None
        return has_gone and self._restarts and time.monotonic() >= child.restart_at

    def _restart(self, child: Child) -> None:
        child.restarts += 1
        try:
            self._launch(child)
        except OSError as error:  # The machine may be out of processes or files only for a moment.
            self._lose(child, f"cannot start: {error.strerror}", never_worked=True)

    def _launch(self, child: Child) -> None:
        spec = child.spec
        with self._process_for(spec) as process:
            child.process, connection = process.assign(spec.arguments(child), spec.sockets)
        child.channel, child.ready_at = Channel(connection, control.FromChild), None
        child.stage, child.silent_seconds, child.gave_a_cause = Stage(), 0, False
        start_thread(self._read, child, child.channel)
        if child.first_message:
            child.send(child.first_message)

    def _process_for(self, spec: ChildSpec) -> Standby:
        early = self._standby
        if early and (early.module, early.environment) == (spec.module, spec.environment):
            self._standby = None
            return early
        return Standby(spec.module, spec.environment)

    def _read(self, child: Child, channel: Channel[control.FromChild]) -> None:
        """Passes each message to the thread in `poll`, and then None for the hang-up."""
        for message in itertools.chain(channel, [None]):
            self._inbox.put(functools.partial(self._handle, child, channel, message))

    def _handle(
        self, child: Child, channel: Channel[control.FromChild], message: control.FromChild | None
    ) -> None:
        if child.spec.on_message:
            child.spec.on_message(channel, message)
        if channel is not child.channel:  # The message is from a process that has been given up.
            return
        child.silent_seconds = 0
        match message:
            case control.Starting(stage):
                child.stage = stage
            case control.Ready():
                self._on_ready(child, message)
            case control.Finished():
                self.is_stopping = True
            case control.Failed(cause, never_worked):
                child.gave_a_cause = True
                self._lose(child, f"failed: {cause}", never_worked)
            case None:
                end_all([child.process], _STOP_SECONDS)
                if self.is_stopping and child.process.returncode == 0:
                    child.hang_up()
                else:
                    self._lose(child, ending(child.process.returncode))

    def _on_ready(self, child: Child, ready: control.Ready) -> None:
        child.stage = Stage()
        try:  # Replicas that start together cannot know what the others have loaded.
            child.spec.identity.confirm_weights(ready.weights or {})
        except SetupError as error:
            return self._lose(child, f"failed: {error}")
        child.ready_at = time.monotonic()
        if child.was_ready:
            log.info("%s is serving again", child.spec.name.capitalize())
        else:
            child.was_ready, child.engine = True, ready.engine
            usual = max(child.ready_at - child.added_at, self.options.heartbeat_timeout)
            child.restart_timeout = _SLOW_RESTART * usual

    def _lose(self, child: Child, how: str, never_worked: bool = False) -> None:
        child.kill()
        name, now = child.spec.name, time.monotonic()
        if child.ready_at and now - child.ready_at > _STEADY_SECONDS and not never_worked:
            child.failures_in_a_row = 0
        child.failures_in_a_row = count = child.failures_in_a_row + 1
        what = f"{name} {how}"
        if self._is_starting or child.stage != Stage():
            what = f"while {child.stage.name}, {what}"
        sentence = what[0].upper() + what[1:]
        if self._is_starting:
            if not self.failure:
                self.failure, self.failed_at_start = what, child
        elif self.is_stopping:
            log.error("%s", sentence)
        elif count > self.options.max_restarts:
            streak = f"failure {count} in a row, and --max-restarts is {self.options.max_restarts}"
            self.failure = self.failure or f"{what} ({streak})"
        else:
            pause = min(_FIRST_PAUSE * 2 ** min(count - 1, 16), _LONGEST_PAUSE)
            child.restart_at = now + pause
            log.error("%s. It restarts in %g s", sentence, pause)
