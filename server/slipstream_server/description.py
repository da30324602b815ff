"""The server's account of itself, which a benchmark stores beside its figures."""

import dataclasses
import time
from typing import Any

import msgspec

from slipstream_server.environment import this_environment
from slipstream_server.options import ServerOptions
from slipstream_server.service import Service


def describe_model(service: Service, options: ServerOptions) -> dict[str, Any]:
    """In the form of an entry of OpenAI's list of models."""
    return {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "slipstream",
        "root": service.model_name,
        "max_model_len": service.limits.max_model_len,
        "slipstream": {
            **dataclasses.asdict(service.info),
            **dataclasses.asdict(service.limits),
            "replicas": service.replica_count,
            "front_ends": service.front_end_count,
            "prefix_caching": options.enable_prefix_caching,
            "environment": msgspec.to_builtins(this_environment()),
        },
    }
