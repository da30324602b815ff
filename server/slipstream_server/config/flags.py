"""The command's flags. Each has its default from an options class, and a SLIPSTREAM_ variable."""

import dataclasses
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar, get_args

import click

from slipstream_engine import options as engine
from slipstream_engine.contract import MAX_LOGIT_BIASES
from slipstream_server.config.options import GenerationConfig, ServerOptions
from slipstream_server.telemetry.logs import LogFormat

Decorator = Callable[[Any], Any]
Options = TypeVar("Options", ServerOptions, engine.SourceOptions, engine.HostOptions)

_DEFAULTS = {
    field.name: field.default
    for options in (ServerOptions, engine.SourceOptions, engine.HostOptions, engine.EngineOptions)
    for field in dataclasses.fields(options)
}
_COUNT = click.IntRange(min=1)
_SECONDS = click.FloatRange(0, 86_400, min_open=True)
_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True)
_PORT = click.IntRange(0, 65535)


def take(kind: type[Options], flags: dict[str, Any]) -> Options:
    """Builds an options class from its own flags, and removes them."""
    return kind(**{field.name: flags.pop(field.name) for field in dataclasses.fields(kind)})


def _byte_count(text: str | int) -> int:
    if isinstance(text, int):  # Click converts the default too.
        return text
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG]?)(?:i?B)?", text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a size such as 500M or 4G")
    return int(float(match[1]) * 1024 ** " KMG".index(match[2].upper() or " "))


def _key(text: str) -> str:
    # A key that was read from a file may bring its byte-order mark and line ending.
    if not re.fullmatch(r"[!-~]+", key := text.lstrip("\ufeff").strip()):
        raise ValueError("it must be visible ASCII characters, with no spaces")
    return key


def _names(given: str | tuple[str, ...]) -> tuple[str, ...]:
    if isinstance(given, tuple):  # Click converts the default too.
        return given
    # vLLM takes a JSON list.
    names = json.loads(given) if given.startswith("[") else given.replace(",", " ").split()
    return tuple(str(name).lower() for name in names)


def _hosts(given: str | tuple[str, ...]) -> tuple[str, ...]:
    hosts = tuple(name.removesuffix(".") for name in _names(given))
    for host in hosts:
        if not re.fullmatch(r"\*|[a-z\d_][a-z\d_.-]*", host):
            raise ValueError(f"{host!r} is neither * nor a name such as llm.example, with no port")
    return hosts


def _origins(given: str | tuple[str, ...]) -> tuple[str, ...]:
    # As a browser writes them, since they are compared as text.
    origins = tuple(name.removesuffix("/") for name in _names(given))
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[^/*\s]+", origin):
            raise ValueError(f"{origin!r} is neither * nor an origin such as http://localhost:3000")
    return origins


def _one_of(literal: Any) -> click.Choice[str]:
    return click.Choice(get_args(literal))


def _flag(name: str, kind: Any, meaning: str, **more: Any) -> Decorator:
    field = name.split("/")[0].removeprefix("--").replace("-", "_")
    variable = f"SLIPSTREAM_{field.upper()}"
    return click.option(
        name, type=kind, default=_DEFAULTS[field], envvar=variable, help=meaning, **more
    )


def flag_group(*flags: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return apply


_QUANTIZATION = _flag(
    "--quantization", _one_of(engine.Quantization), "Applied to weights that are not quantized yet."
)
_CHAT_TEMPLATE = _flag(
    "--chat-template", str, "A Jinja file or text, in place of the model's.", metavar="FILE"
)

source_flags = flag_group(
    _flag("--revision", str, "A branch, tag or commit of a model on the hub."),
    _flag(
        "--hf-config-path",
        str,
        "The config, for weights without one: a preset, a config.json, a folder or a hub name.",
        metavar="CONFIG",
    ),
    _flag(
        "--tokenizer",
        str,
        "A tokenizer's file, folder or hub name, in place of the model's.",
        metavar="PATH",
    ),
    _flag(
        "--skip-tokenizer-init/--no-skip-tokenizer-init",
        bool,
        "Use no tokenizer, so that prompts and answers are token ids.",
    ),
    _flag("--rope-order", _one_of(engine.RopeOrder), "How a MaxText checkpoint orders its heads."),
)

convert_flags = flag_group(_QUANTIZATION, _CHAT_TEMPLATE)

text_flags = flag_group(
    _CHAT_TEMPLATE,
    _flag(
        "--generation-config",
        _one_of(GenerationConfig),
        "Whether requests take their defaults from generation_config.json.",
    ),
    _flag(
        "--trust-control-tokens/--no-trust-control-tokens",
        bool,
        "Read one that a user or tool message spells out as the token, as transformers does.",
    ),
)

# What decides the layout, the memory and the programs, so `plan` takes them too.
engine_flags = flag_group(
    _flag("--dtype", _one_of(engine.Dtype), "Of weights and cache. auto is bfloat16."),
    _QUANTIZATION,
    _flag("--kv-cache-dtype", _one_of(engine.KvCacheDtype), "auto is --dtype."),
    _flag("--load-format", _one_of(engine.LoadFormat), "dummy makes up random weights."),
    _flag(
        "--tensor-parallel-size",
        _COUNT,
        "How many devices the model is split over.  "
        "[default: the fastest layout's on a TPU, by projection, else 1]",
    ),
    _flag(
        "--data-parallel-size", _COUNT, "Replicas.  [default: as many as fill a TPU host, else 1]"
    ),
    _flag("--max-model-len", _COUNT, "The longest prompt plus answer.  [default: the model's]"),
    _flag("--max-num-seqs", _COUNT, "Sequences that run at once.  [default: 64 on CPU, else 256]"),
    _flag(
        "--max-num-batched-tokens", _COUNT, "Tokens in a step.  [default: 512 on CPU, else 2048]"
    ),
    _flag(
        "--max-prefill-beside-decodes",
        _COUNT,
        "Prompt tokens in a step that streams are waiting on.  [default: 64 on CPU, else no limit]",
    ),
    _flag(
        "--block-size",
        _COUNT,
        "Tokens in a page of the cache.  [default: 16 on CPU, 32 on GPU, 128 on TPU]",
    ),
    _flag(
        "--kv-cache-memory-bytes",
        _byte_count,
        "The cache on each device, such as 4G.  [default: 2G on CPU, else what is free]",
        metavar="SIZE",
    ),
    _flag(
        "--tpu-kernels",
        _one_of(engine.TpuKernels),
        "A TPU's attention. auto takes pallas if it passes its check on the chip, and else xla.",
    ),
    _flag(
        "--tpu-kv-pages-per-block",
        _COUNT,
        "Pages that the Pallas kernel fetches at once.  [default: 512 KiB, up to 1024 keys]",
    ),
    _flag(
        "--tpu-queries-per-block",
        _COUNT,
        "Tokens that the Pallas kernel attends at once, from 16 to 128.  [default: by head shape]",
    ),
    _flag("--tpu-unroll/--no-tpu-unroll", bool, "Unroll its loops over heads and copies."),
    _flag(
        "--tpu-bounds-checks/--no-tpu-bounds-checks",
        bool,
        "Have the chip check the bounds of its copies, and its semaphores.",
    ),
)

address_flags = flag_group(
    _flag("--host", str, "The address to listen on. Beyond loopback it needs an API key."),
    _flag("--port", _PORT, "The HTTP port. 0 picks a free one."),
    _flag("--grpc-port", _PORT, "The gRPC port. 0 picks a free one."),
    _flag(
        "--api-server-count",
        click.IntRange(1, 64),
        "Front ends, which share the ports.  [default: one for two chips, and 1 on CPU]",
    ),
    _flag("--served-model-name", str, "The name that clients ask for.  [default: MODEL]"),
    _flag("--api-key", _key, "Require it of clients. SLIPSTREAM_API_KEY hides it.", metavar="KEY"),
    _flag("--no-api-key", bool, "Listen beyond loopback with no key, open to all.", is_flag=True),
    _flag("--ssl-certfile", _FILE, "A certificate chain in PEM, for TLS on both ports."),
    _flag("--ssl-keyfile", _FILE, "Its private key.  [default: in the same file]"),
    _flag(
        "--allowed-origins",
        _origins,
        "Sites whose pages may call the server (CORS), with commas between, or *.",
        metavar="ORIGINS",
    ),
    _flag(
        "--allowed-hosts",
        _hosts,
        "Names that clients may call the server by, beside localhost and its addresses, with "
        "commas between, or *.  [default: any with an API key, else none]",
        metavar="NAMES",
    ),
    _flag(
        "--profile-dir",
        click.Path(file_okay=False, writable=True, resolve_path=True),
        "Add /start_profile and /stop_profile, which write JAX profiles to this folder.",
    ),
)

host_flags = flag_group(
    _flag("--nnodes", _COUNT, "Hosts that one replica spans. Each runs this same command."),
    _flag("--node-rank", click.IntRange(min=0), "This host's number. Host 0 takes the requests."),
    _flag("--master-addr", str, "Where the other hosts reach host 0.", metavar="HOST"),
    _flag("--master-port", click.IntRange(1, 65534), "They use this port and the next."),
    click.option(
        "--slice-secret",
        type=_key,
        envvar="SLIPSTREAM_SLICE_SECRET",
        metavar="SECRET",
        help="The hosts prove it to one another. SLIPSTREAM_SLICE_SECRET hides it.  "
        "[default: the API key, or on loopback one that this user's processes share]",
    ),
)

cap_flags = flag_group(
    _flag("--max-request-bytes", _byte_count, "Of a body or a gRPC message.", metavar="SIZE"),
    _flag(
        "--max-pending-bytes",
        _byte_count,
        "Of all the large requests and replies that a front end holds.",
        metavar="SIZE",
    ),
    # These two ceilings are those of the JSON parsers in pydantic and llguidance.
    _flag("--max-json-depth", click.IntRange(8, 200), "Levels of lists and objects in a body."),
    _flag("--max-schema-depth", click.IntRange(1, 118), "The same, in a JSON schema."),
    _flag("--max-json-values", _COUNT, "Values in a body, token ids included."),
    _flag("--max-prompts", _COUNT, "Prompts in a request."),
    _flag("--max-completions", _COUNT, "A request's prompts, times n."),
    _flag(
        "--max-request-tokens",
        _COUNT,
        "Tokens and logprobs in a request's prompts, times n, and in an unstreamed reply.",
    ),
    _flag("--max-stop-strings", _COUNT, "Stop strings in a request."),
    _flag("--max-logit-biases", click.IntRange(0, MAX_LOGIT_BIASES), "Entries in logit_bias."),
    _flag("--max-grammar-size", _COUNT, "Characters in a schema, a regex or a format's grammar."),
    _flag("--grammar-timeout", _SECONDS, "Seconds to compile a format."),
    _flag("--template-timeout", _SECONDS, "Seconds to apply the chat template."),
    _flag("--max-connections", _COUNT, "Open at once, on each port of each front end."),
    _flag("--receive-timeout", _SECONDS, "Seconds for a client to send a request."),
    _flag("--send-timeout", _SECONDS, "Seconds that a client may read nothing of its reply."),
    _flag("--max-unread-tokens", _COUNT, "Tokens that a stream's client may fall behind."),
)

log_flags = flag_group(
    _flag("--log-format", _one_of(LogFormat), "Readable lines, or one JSON object to a line."),
    _flag("--enable-log-requests/--no-enable-log-requests", bool, "A line for each request."),
)

device_flags = flag_group(
    _flag("--device", _one_of(engine.Device), "Where to compute."),
    _flag("--compile-cache/--no-compile-cache", bool, "Keep compiled programs, and share them."),
    _flag("--cpu-kernels", _one_of(engine.CpuKernelVariant), "Force a variant."),
    _flag("--cpu-threads", _COUNT, "Threads of the CPU kernels.  [default: one a physical core]"),
)

running_flags = flag_group(
    device_flags,
    _flag(
        "--enable-prefix-caching/--no-enable-prefix-caching", bool, "Reuse prompts' common starts."
    ),
    _flag("--max-queued-requests", click.IntRange(min=0), "May wait at each replica."),
    _flag(
        "--start-timeout",
        click.FloatRange(min=1),
        "Seconds without progress before a start counts as hung. Opening the chips gets a third.",
    ),
    _flag("--step-timeout", click.FloatRange(min=1), "Seconds before a step counts as hung."),
    _flag(
        "--heartbeat-timeout",
        click.FloatRange(min=2),
        "Seconds before a silent replica or front end counts as frozen.",
    ),
    _flag("--max-restarts", click.IntRange(min=0), "Of one process in a row, before giving up."),
    _flag("--shutdown-timeout", click.FloatRange(min=0), "Seconds to finish requests on SIGTERM."),
    _flag("--stats-interval", click.FloatRange(min=0.1), "Seconds between lines of throughput."),
)
