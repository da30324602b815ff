"""A front end's arguments. They have their own file so that the supervisor need not import FastAPI
and gRPC, which takes half of its start-up time."""

from dataclasses import dataclass

from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_server.config.options import ServerOptions
from slipstream_server.service.generation_defaults import GenerationDefaults


@dataclass(frozen=True, kw_only=True)
class FrontEndArguments:
    """What the supervisor passes to every front end."""

    model: str
    checkpoint: Checkpoint
    defaults: GenerationDefaults
    options: ServerOptions  # It has the ports that were reserved.
    started: float
