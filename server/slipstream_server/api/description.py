"""The server's description of itself, which a benchmark stores beside its figures."""

import dataclasses
import re
import time
from typing import Any

import msgspec

from slipstream_server.config.options import ServerOptions
from slipstream_server.processes.control import ServedAdapter
from slipstream_server.service.service import Service
from slipstream_server.telemetry.environment import this_environment

# A library's error may name any file. A path in quotes may have spaces.
_PATH = re.compile(r"""(?<!\w)(["'`])[~.]*/.*?\1|[^\s(]*/[^\s)]*[^\s).,:;]""")


class Description:
    def __init__(self, service: Service, options: ServerOptions) -> None:
        self._service, self._options = service, options
        self._created = int(time.time())
        self._environment = msgspec.to_builtins(this_environment())

    def of_adapter(self, adapter: ServedAdapter) -> dict[str, Any]:
        """vLLM's `root` is the adapter's path, which a client has no need of."""
        return {
            "id": adapter.name,
            "object": "model",
            "created": adapter.created,
            "owned_by": "slipstream",
            "root": adapter.name,
            "parent": self._service.model_name,
            "max_model_len": self._service.limits.max_model_len,
        }

    def of_model(self, name: str = "") -> dict[str, Any]:
        """An entry of OpenAI's list of models. Not cached, since a restart can change it."""
        service, info = self._service, self._service.info
        return {
            "id": name or service.model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "slipstream",
            "root": service.model_name,
            "max_model_len": service.limits.max_model_len,
            "slipstream": {
                **dataclasses.asdict(info),
                "fallbacks": {kind: _without_paths(x) for kind, x in info.fallbacks.items()},
                "program_faults": list(map(_without_paths, info.program_faults)),
                **dataclasses.asdict(service.limits),
                "replicas": service.replica_count,
                "front_ends": service.front_end_count,
                "prefix_caching": self._options.enable_prefix_caching,
                "environment": self._environment,
            },
        }


def _without_paths(text: str) -> str:
    return _PATH.sub("PATH", text)
