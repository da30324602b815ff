"""The server's settings, apart from the engine's."""

from dataclasses import dataclass, field
from typing import Literal

from slipstream_server.config.caps import Caps
from slipstream_server.telemetry.logs import LogFormat

GenerationConfig = Literal["auto", "none"]

# Longer than a proxy keeps an idle connection (600 s at Google's load balancers). If we closed
# first, the proxy could send a request into a closing connection.
KEEP_ALIVE_SECONDS = 620
EXIT_SECONDS = 10  # After its drain, before a front end counts as stuck.


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Caps):
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int = 9000
    api_server_count: int | None = None
    served_model_name: str | None = None
    chat_template: str | None = None
    generation_config: GenerationConfig = "auto"
    api_key: str | None = field(default=None, repr=False)
    no_api_key: bool = False
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    max_queued_requests: int = 1024
    enable_prefix_caching: bool = True
    start_timeout: float = 900
    step_timeout: float = 300
    heartbeat_timeout: float = 30
    max_restarts: int = 5
    shutdown_timeout: float = 30
    stats_interval: float = 10
    log_format: LogFormat = "text"
    enable_log_requests: bool = True
    profile_dir: str | None = None

    @property
    def opening_timeout(self) -> float:
        """Opening a chip takes no longer for a larger model, and a fallback may be waiting."""
        return self.start_timeout / 3

    @property
    def host_timeout(self) -> float:
        """For another host's silence. No supervisor of ours sees that machine vanish."""
        return self.heartbeat_timeout / 2


def default_front_ends(chips: int) -> int:
    """One for two chips, so that the front ends stay ahead of even a small model."""
    return max(1, chips // 2)
