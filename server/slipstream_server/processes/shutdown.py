"""Takes a server down: a first signal starts the drain, and another cuts it short."""

import math
import signal
import time
from collections.abc import Callable, Sequence

from slipstream_server.config.options import EXIT_SECONDS
from slipstream_server.processes import control
from slipstream_server.processes.supervisor import Child, Supervisor


class Shutdown:
    def __init__(self, supervisor: Supervisor, draining: Sequence[Child]) -> None:
        """Takes over SIGINT and SIGTERM. The children in `draining` get time to finish."""
        self.deadline = math.inf
        self._supervisor, self._draining = supervisor, draining
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self.begin())

    def supervise(self, after_poll: Callable[[], None] = lambda: None) -> None:
        """Restarts failed children, until the server is stopping or one keeps failing."""
        while not (self._supervisor.is_stopping or self._supervisor.failure):
            self._supervisor.poll()
            after_poll()

    def begin(self) -> None:
        seconds = 0 if self._supervisor.is_stopping else self._supervisor.options.shutdown_timeout
        self.deadline = min(self.deadline, time.monotonic() + seconds + EXIT_SECONDS)
        self._supervisor.is_stopping = True
        for child in self._draining:
            child.send(control.Drain())

    def wait(self) -> list[Child]:
        """Waits for the drain, and returns the children that had to be killed at its deadline."""
        for child in self._draining:
            if not child.ready_at:  # It is being replaced, and has no work to finish.
                child.kill()
        while any(x.channel for x in self._draining) and time.monotonic() < self.deadline:
            self._supervisor.poll()
        stuck = [child for child in self._draining if child.channel]
        for child in stuck:
            child.kill()
        return stuck
