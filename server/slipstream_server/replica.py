"""An orchestrator on a thread of this process, as the event loop sees it."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Sequence

from slipstream_engine.contract import Executor
from slipstream_engine.errors import first_line
from slipstream_server.orchestrator.loop import Orchestrator, OrchestratorOptions
from slipstream_server.orchestrator.messages import Report, Request, Stats, Update

log = logging.getLogger(__name__)

_STOP_SECONDS = 10


class Replica:
    def __init__(
        self, executor: Executor, options: OrchestratorOptions, *, step_timeout: float
    ) -> None:
        self.limits = executor.limits
        self.info = executor.info
        self.stats = Stats()
        self.failure: str | None = None  # Why it no longer serves.
        self._orchestrator = Orchestrator(executor, options)
        self._step_timeout = step_timeout

    def start(
        self, on_updates: Callable[[list[Update]], None], on_failure: Callable[[str], None]
    ) -> None:
        """Both callbacks run on the event loop that calls this."""
        self._on_updates, self._on_failure = on_updates, on_failure
        self._loop = asyncio.get_running_loop()
        self._watchdog: asyncio.TimerHandle | None = None
        self._thread = threading.Thread(target=self._run, name="orchestrator", daemon=True)
        self._thread.start()

    async def submit(self, requests: Sequence[Request]) -> None:
        """Returns once the requests are queued, or raises why they were refused."""
        self._orchestrator.submit(requests)
        self._watch()

    def abort(self, request_id: int) -> None:
        self._orchestrator.abort(request_id)

    async def stop(self) -> None:
        self._orchestrator.stop()
        if not self.failure:  # A thread that is stuck in a step would never be joined.
            await asyncio.to_thread(self._thread.join, _STOP_SECONDS)

    def _run(self) -> None:
        try:
            self._orchestrator.run(lambda report: self._post(lambda: self._receive(report)))
        except Exception as error:
            log.exception("A step failed")
            cause = f"a step failed: {first_line(error)}"
            self._post(lambda: self._fail(cause))

    def _post(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback)

    def _receive(self, report: Report) -> None:
        if self.failure:
            return
        self.stats = report.stats
        self._on_updates(report.updates)
        # Health means progress while work waits, so every report restarts the clock.
        if self._watchdog:
            self._watchdog.cancel()
            self._watchdog = None
        if report.stats.running or report.stats.waiting:
            self._watch()

    def _watch(self) -> None:
        if self._watchdog is None:
            cause = f"a step has not finished in {self._step_timeout:g} seconds"
            self._watchdog = self._loop.call_later(self._step_timeout, self._fail, cause)

    def _fail(self, cause: str) -> None:
        if not self.failure:
            log.error("The engine has stopped serving, and needs a restart: %s", cause)
            self.failure, self.stats = cause, self.stats._replace(running=0, waiting=0)
            self._on_failure(cause)
