"""The front ends, the service that they share, and the orchestrator."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["LLM", "LoRARequest", "Result", "ToolCall", "Usage"]

if TYPE_CHECKING:
    from slipstream_server.offline.adapters import LoRARequest
    from slipstream_server.offline.llm import LLM
    from slipstream_server.offline.results import Result, ToolCall, Usage
else:

    def __getattr__(name: str) -> type:
        """On first use, or every command and replica would wait for the whole server to load."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = {"LLM": "llm", "LoRARequest": "adapters"}.get(name, "results")
        return getattr(importlib.import_module(f"{__name__}.offline.{module}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
