"""The server's settings, apart from the engine's."""

from dataclasses import dataclass, field
from typing import Literal

GenerationConfig = Literal["auto", "none"]


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int = 9000
    api_server_count: int | None = None
    served_model_name: str | None = None
    chat_template: str | None = None
    generation_config: GenerationConfig = "auto"
    api_key: str | None = field(default=None, repr=False)
    allowed_origins: tuple[str, ...] = ()
    max_queued_requests: int = 1024
    enable_prefix_caching: bool = True
    step_timeout: float = 300
    shutdown_timeout: float = 30
    stats_interval: float = 10
    profile_dir: str | None = None


def default_front_ends(chips: int) -> int:
    """One for two chips, so that the front ends stay ahead of even a small model."""
    return max(1, chips // 2)
