"""A service in this process, over replicas of its own."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_server.api.front_end import make_service
from slipstream_server.config.options import ServerOptions
from slipstream_server.launch.adapters import FirstAdapters, first_adapters
from slipstream_server.launch.fallbacks import start_replicas
from slipstream_server.launch.replicas import Assignment
from slipstream_server.processes.spawn import check_open_files
from slipstream_server.processes.supervisor import Supervisor
from slipstream_server.routing.replica_client import ReplicaClient
from slipstream_server.service.generation_defaults import GenerationDefaults
from slipstream_server.service.model_text import ModelText, defaults_of, read_model
from slipstream_server.service.service import Service


@dataclass
class Restarts:
    """What a batch needs to know, to wait for a replica that is being replaced."""

    limit: int
    failure: str | None = None  # Why no more will be started.


class PreparedModel(NamedTuple):
    """All that a service needs of a model, but its replicas."""

    text: ModelText
    defaults: GenerationDefaults
    adapters: FirstAdapters

    @property
    def checkpoint(self) -> Checkpoint:
        return self.text.checkpoint


def prepare_model(
    name: str, source: SourceOptions, engine: EngineOptions, options: ServerOptions
) -> PreparedModel:
    text = read_model(name, source, options.chat_template, options, with_adapter=True)
    adapters = first_adapters(text.checkpoint, engine, options)
    return PreparedModel(text, defaults_of(text.checkpoint, options), adapters)


@contextlib.contextmanager
def open_service(
    model: PreparedModel,
    options: ServerOptions,
    replicas: contextlib.AbstractContextManager[list[ReplicaClient]],
) -> Iterator[Service]:
    """Enters with the replicas ready, and the service not started."""
    with replicas as clients:
        service = make_service(model.checkpoint.name, model.text, model.defaults, options, clients)
        service.adapters.update({each.name: each for each in model.adapters.served})
        yield service


@contextlib.contextmanager
def open_processes(
    model: PreparedModel,
    assignments: Sequence[Assignment],
    options: ServerOptions,
    restarts: Restarts,
) -> Iterator[list[ReplicaClient]]:
    """Replicas in processes of their own, which die with this thread."""
    check_open_files(children=1)
    identity, read_adapter = model.checkpoint.identity, model.adapters.read_files
    with contextlib.ExitStack() as stack:
        supervisor = stack.enter_context(Supervisor(options))
        engines = start_replicas(supervisor, assignments, identity, read_adapter)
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
