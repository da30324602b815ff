"""The server's own options. Each is declared on its field, as in `slipstream_engine.options`."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import click

from slipstream_engine.options import Flag
from slipstream_server.config.caps import Caps
from slipstream_server.config.lora_flags import LoraModule, LoraModules, parse_places
from slipstream_server.config.parsing import parse_hosts, parse_key, parse_origins

LogFormat = Literal["text", "json"]
ReasoningParser = Literal["deepseek_r1", "gemma4", "mistral", "openai_gptoss", "qwen3", "none"]
SchedulingPolicy = Literal["fcfs", "priority"]
ToolCallParser = Literal[
    "deepseek_v3",
    "gemma4",
    "granite",
    "hermes",
    "llama3_json",
    "mistral",
    "openai",
    "phi4_mini_json",
    "qwen3_coder",
    "qwen3_xml",
]
_Port = Annotated[int, Flag(min=0, max=65535)]
_File = Annotated[str, Flag(parse=click.Path(exists=True, dir_okay=False, resolve_path=True))]
_Folder = Annotated[str, Flag(parse=click.Path(file_okay=False, writable=True, resolve_path=True))]
_Key = Annotated[str, Flag(parse=parse_key, metavar="KEY")]
_Places = Annotated[tuple[str, ...], Flag(parse=parse_places, metavar="PLACES")]
_Modules = Annotated[tuple[LoraModule, ...], Flag(parse=LoraModules(), metavar="NAME=PATH ...")]
# A name may have spaces and commas, so one value is one name.
_Names = Annotated[tuple[str, ...], Flag(parse=lambda x: (x,) if x else (), metavar="NAME ...")]
_Secret = Annotated[str, Flag(parse=parse_key, metavar="SECRET")]

# This is longer than a proxy keeps an idle connection (600 s at Google's load balancers). If the
# server closed first, the proxy could send a request into a closing connection.
KEEP_ALIVE_SECONDS = 620
EXIT_SECONDS = 10  # A front end that has not exited this long after its drain counts as stuck.


@dataclass(frozen=True, kw_only=True)
class ApiOptions:
    """Where the server listens, and who may call it."""

    host: str = "127.0.0.1"
    """The address to listen on. Beyond loopback, an API key is required."""
    port: _Port = 8000
    """The HTTP port. 0 picks a free one."""
    grpc_port: _Port = 9000
    """The gRPC port. 0 picks a free one."""
    api_server_count: Annotated[int, Flag(min=1, max=64)] | None = None
    """API server processes (front ends). By default, one for every two chips, and 1 on CPU."""
    served_model_name: _Names = ()
    """The names that clients may ask for. Replies and metrics have the first. By default, MODEL."""
    api_key: _Key | None = field(default=None, repr=False)
    """The key that clients must send. SLIPSTREAM_API_KEY keeps it off the command line."""
    no_api_key: bool = False
    """Listen beyond loopback with no key, open to all."""
    ssl_certfile: _File | None = None
    """A PEM certificate chain, for TLS on both ports."""
    ssl_keyfile: _File | None = None
    """The certificate's private key. By default, read from --ssl-certfile."""
    allowed_origins: Annotated[tuple[str, ...], Flag(parse=parse_origins, metavar="ORIGINS")] = ()
    """Comma-separated sites whose pages may call the server (CORS), or *."""
    allowed_hosts: Annotated[tuple[str, ...], Flag(parse=parse_hosts, metavar="NAMES")] = ()
    """Comma-separated names for the server besides localhost and its addresses, or *.
    By default, any with an API key, else none."""
    allowed_lora_paths: _Places = ()
    """Let clients with the API key load and unload adapters, from these comma-separated places:
    folders, gs://BUCKET/PREFIX, or hf://OWNER for an owner on the hub."""
    profile_dir: _Folder | None = None
    """Add /start_profile and /stop_profile, which write JAX profiles to this folder."""
    log_format: LogFormat = "text"
    """Log readable lines, or one JSON object to a line."""
    enable_log_requests: bool = True
    """Log a line for each request."""

    def model_names(self, model: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.served_model_name)) or (model,)


@dataclass(frozen=True, kw_only=True)
class ServiceOptions:
    """How requests are prepared and replicas supervised. The `LLM` class takes these too."""

    chat_template: Annotated[str, Flag(metavar="FILE")] | None = None
    """A Jinja file or text, to replace the model's chat template."""
    reasoning_parser: ReasoningParser | None = None
    """How the model marks its reasoning. By default, read from the chat template."""
    tool_call_parser: ToolCallParser | None = None
    """How the model writes tool calls. By default, read from the chat template."""
    generation_config: Literal["auto", "none"] = "auto"
    """Whether requests take their defaults from generation_config.json."""
    seed: int | None = None
    """Makes requests without a seed repeat from run to run, if they come in the same order."""
    scheduling_policy: SchedulingPolicy = "fcfs"
    """Serve in order of arrival, or by each request's priority, lowest first."""
    enable_prefix_caching: bool = True
    """Reuse the KV cache of prompts' common prefixes."""
    lora_modules: _Modules = ()
    """Adapters to serve, each as NAME=PATH or {"name": NAME, "path": PATH}. A path is a folder, a
    hub name or a gs:// URL."""
    max_cpu_loras: Annotated[int, Flag(min=1)] | None = None
    """Adapters in each replica's host memory. By default, four times --max-loras."""
    start_timeout: Annotated[float, Flag(min=1)] = 900
    """Seconds without progress before a start counts as hung. Opening the chips gets a third."""
    step_timeout: Annotated[float, Flag(min=1)] = 300
    """Seconds before a step counts as hung."""
    heartbeat_timeout: Annotated[float, Flag(min=2)] = 30
    """Seconds before a silent replica or front end counts as frozen."""
    max_restarts: Annotated[int, Flag(min=0)] = 5
    """Consecutive restarts of one process before the server gives up."""

    @property
    def opening_timeout(self) -> float:
        """Opening a chip takes no longer for a larger model, and a fallback may be waiting."""
        return self.start_timeout / 3

    @property
    def host_timeout(self) -> float:
        """How long another host may be silent. No local supervisor sees that machine vanish."""
        return self.heartbeat_timeout / 2


@dataclass(frozen=True, kw_only=True)
class TrafficOptions:
    """How a server queues, drains and reports its traffic."""

    max_queued_requests: Annotated[int, Flag(min=0)] = 1024
    """The most completions that may wait at each replica. Further requests get 429."""
    shutdown_timeout: Annotated[float, Flag(min=0)] = 30
    """Seconds to finish running requests after SIGTERM."""
    stats_interval: Annotated[float, Flag(min=0.1)] = 10
    """Seconds between the log's throughput lines."""
    disable_log_stats: bool = False
    """Leave the throughput lines out of the log."""


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Caps, TrafficOptions, ServiceOptions, ApiOptions):
    """Every option of the server itself, as opposed to the engine's."""


@dataclass(frozen=True, kw_only=True)
class SliceOptions:
    """Kept out of `ServerOptions`, so that no front end is given the secret."""

    slice_secret: _Secret | None = field(default=None, repr=False)
    """The secret that hosts prove to one another. By default, the API key, or on loopback one
    that this user's processes share. SLIPSTREAM_SLICE_SECRET keeps it off the command line."""


def default_front_ends(chips: int) -> int:
    """One front end for two chips stays ahead of even a small model."""
    return max(1, chips // 2)
