"""A replica as a thread of the caller's process. It is never restarted."""

import socket
import threading
from collections.abc import Callable

from slipstream_engine.contract import Executor
from slipstream_engine.errors import SetupError
from slipstream_server import worker
from slipstream_server.config.options import ServerOptions
from slipstream_server.orchestrator.pause import Pause
from slipstream_server.processes import control
from slipstream_server.processes.channel import Channel, start_thread
from slipstream_server.processes.listener import Listener
from slipstream_server.replica.adapters import ReadFiles
from slipstream_server.replica.process import Replica, ReplicaArguments

_POLL_SECONDS = 0.1
_STOP_SECONDS = 10  # A running step gets so long to end.


class ReplicaThread:
    """This object takes the supervisor's part, over the same messages."""

    def __init__(
        self,
        executor: Executor,
        options: ServerOptions,
        read_adapter: ReadFiles | None,
        on_failure: Callable[[str], None],
    ) -> None:
        self.listener = Listener()
        self.failure: str | None = None
        self._pause: Pause | None = None
        near, far = socket.socketpair()
        self._channel: Channel[control.FromChild] = Channel(near, control.FromChild)
        arguments = ReplicaArguments(
            open_executor=lambda: executor, options=options, read_adapter=read_adapter
        )
        self._replica = Replica(arguments, far)
        self._thread = threading.Thread(target=self._run, name="slipstream-replica", daemon=True)
        self._thread.start()
        ready = next((x for x in self._channel if isinstance(x, control.Ready)), None)
        if not (ready and ready.engine):
            self.stop()
            raise SetupError("the replica's thread ended as it started")
        self.engine = ready.engine
        start_thread(self._watch, on_failure)

    def pause(self) -> None:
        """Returns once no sequence is left. The loop then starts none until `resume`."""
        self._pause = pause = self._pause or self._replica.orchestrator.pause()
        while not pause.began.wait(_POLL_SECONDS):
            if self.failure:
                raise SetupError(self.failure)

    def resume(self) -> None:
        """The loop goes on with an empty prefix cache."""
        if pause := self._pause:
            self._pause = None
            pause.end()

    def stop(self) -> None:
        self._channel.close()
        self.resume()
        self._thread.join(_STOP_SECONDS)
        # A forked child may hold the socket too, so closing it would not end the accepting thread.
        self.listener.client_end.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def _run(self) -> None:
        try:
            with worker.default_jax_settings():
                self._replica.run(self.listener.server_end)
        finally:
            self._replica.hang_up()

    def _watch(self, on_failure: Callable[[str], None]) -> None:
        causes = (x.cause for x in self._channel if isinstance(x, control.Failed))
        self.failure = f"{next(causes, 'the replica has ended')}; make a new LLM"
        on_failure(self.failure)
