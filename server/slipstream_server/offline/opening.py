"""A service in this process, over replicas of its own."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_server.api.front_end import make_service
from slipstream_server.config.options import ServerOptions
from slipstream_server.launch.adapters import first_adapters
from slipstream_server.launch.fallbacks import start_replicas
from slipstream_server.launch.replicas import Assignment
from slipstream_server.processes.spawn import check_open_files
from slipstream_server.processes.supervisor import Supervisor
from slipstream_server.replica.adapters import ReadFiles
from slipstream_server.routing.replica_client import ReplicaClient
from slipstream_server.service.model_text import defaults_of, read_model
from slipstream_server.service.service import Service


@dataclass
class Restarts:
    """What a batch needs to know, to wait for a replica that is being replaced."""

    limit: int
    failure: str | None = None  # Why no more will be started.


Replicas = Callable[
    [Checkpoint, ReadFiles | None], contextlib.AbstractContextManager[list[ReplicaClient]]
]


@contextlib.contextmanager
def open_service(
    model: str,
    options: ServerOptions,
    open_replicas: Replicas,
    source: SourceOptions,
    engine: EngineOptions = EngineOptions(),  # noqa: B008  (It is frozen.)
) -> Iterator[Service]:
    """Enters with the replicas ready, and the service not started."""
    text = read_model(model, source, options.chat_template, options, with_adapter=True)
    adapters = first_adapters(text.checkpoint, engine, options)
    defaults = defaults_of(text.checkpoint, options)
    with open_replicas(text.checkpoint, adapters.read_files) as replicas:
        service = make_service(model, text, defaults, options, replicas)
        service.adapters.update({each.name: each for each in adapters.served})
        yield service


@contextlib.contextmanager
def open_processes(
    assign: Callable[[Checkpoint], Sequence[Assignment]],
    options: ServerOptions,
    restarts: Restarts,
    model: Checkpoint,
    read_adapter: ReadFiles | None,
) -> Iterator[list[ReplicaClient]]:
    """Replicas in processes of their own, which die with this thread."""
    check_open_files(children=1)
    assignments = assign(model)
    with contextlib.ExitStack() as stack:
        supervisor = stack.enter_context(Supervisor(options))
        engines = start_replicas(supervisor, assignments, model.identity, read_adapter)
        stack.enter_context(_watching(supervisor, restarts, stack.pop_all()))
        listeners = supervisor.listeners
        yield [ReplicaClient(listeners[at].client_end, each) for at, each in enumerate(engines)]


@contextlib.contextmanager
def _watching(
    supervisor: Supervisor, restarts: Restarts, replicas: contextlib.ExitStack
) -> Iterator[None]:
    """Replaces a replica that dies or freezes. Its successor dies with the thread that started it,
    so that thread also stops the replicas."""
    done = threading.Event()

    def watch() -> None:
        with replicas:
            try:
                while not done.is_set():
                    supervisor.poll()
                    restarts.failure = supervisor.failure
            finally:
                restarts.failure = restarts.failure or "the replicas' supervisor has ended"

    thread = threading.Thread(target=watch, name="slipstream-supervisor", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
