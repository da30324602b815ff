"""The `slipstream` command."""

import dataclasses
import logging
import os
import re
import signal
import sys
from collections.abc import Callable
from typing import Any, get_args

import click

from slipstream_engine import options as engine
from slipstream_server.command import SETTINGS, run_command
from slipstream_server.options import ServerOptions

log = logging.getLogger(__name__)

_DEFAULTS = dataclasses.asdict(ServerOptions()) | dataclasses.asdict(engine.EngineOptions())
_COUNT = click.IntRange(min=1)
_PORT = click.IntRange(0, 65535)


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG]?)(?:i?B)?", text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a size such as 500M or 4G")
    return int(float(match[1]) * 1024 ** " KMG".index(match[2].upper() or " "))


def _flag(name: str, kind: Any, meaning: str, **more: Any) -> Callable[[Any], Any]:
    """An option with its default from the options classes, and a SLIPSTREAM_ variable."""
    field = name.split("/")[0].removeprefix("--").replace("-", "_")
    variable = f"SLIPSTREAM_{field.upper()}"
    return click.option(
        name, type=kind, default=_DEFAULTS[field], envvar=variable, help=meaning, **more
    )


@click.group("slipstream", context_settings=SETTINGS)
@click.version_option(package_name="slipstream")
def _slipstream() -> None:
    """An LLM server for TPU v5e and CPU."""


@_slipstream.command()
@click.argument("model", envvar="SLIPSTREAM_MODEL")
@_flag("--host", str, "The address to listen on.")
@_flag("--port", _PORT, "The HTTP port. 0 picks a free one.")
@_flag("--grpc-port", _PORT, "The gRPC port. 0 picks a free one.")
@_flag("--served-model-name", str, "The name that clients ask for.  [default: MODEL]")
@_flag("--device", click.Choice(get_args(engine.Device)), "Where to compute.")
@_flag("--dtype", click.Choice(get_args(engine.Dtype)), "Of weights and cache. auto is bfloat16.")
@_flag("--quantization", click.Choice(get_args(engine.Quantization)), "Applied while loading.")
@_flag("--tensor-parallel-size", _COUNT, "How many devices the model is split over.")
@_flag("--max-model-len", _COUNT, "The longest prompt plus answer.  [default: the model's]")
@_flag("--max-num-seqs", _COUNT, "Sequences that run at once.  [default: 64 on CPU, else 256]")
@_flag("--max-num-batched-tokens", _COUNT, "Tokens in a step.  [default: 512 on CPU, else 2048]")
@_flag(
    "--max-prefill-beside-decodes",
    _COUNT,
    "Prompt tokens in a step that streams are waiting on.  [default: 64 on CPU, else no limit]",
)
@_flag("--block-size", _COUNT, "Tokens in a page of the cache.  [default: 16 on CPU, else 32]")
@_flag(
    "--kv-cache-memory-bytes",
    _byte_count,
    "The cache on each device, such as 4G.  [default: 2G on CPU, else what is free]",
    metavar="SIZE",
)
@_flag("--enable-prefix-caching/--no-enable-prefix-caching", bool, "Reuse prompts' common starts.")
@_flag("--max-queued-requests", click.IntRange(min=0), "Requests that may wait for a slot.")
@_flag("--cpu-kernels", click.Choice(get_args(engine.CpuKernels)), "Force a variant.")
@_flag("--cpu-threads", _COUNT, "Threads of the CPU kernels.  [default: one a physical core]")
@_flag("--step-timeout", click.FloatRange(min=1), "Seconds before a step counts as hung.")
@_flag("--shutdown-timeout", click.FloatRange(min=0), "Seconds to finish requests on SIGTERM.")
def serve(model: str, **flags: Any) -> None:
    """Serve MODEL, a Hugging Face name or a folder, over OpenAI HTTP and JetStream gRPC.

    Each flag can also come from a variable: --grpc-port is SLIPSTREAM_GRPC_PORT.

    \b
    Example:
      slipstream serve HuggingFaceTB/SmolLM2-135M-Instruct --quantization int8
    """
    for number in (signal.SIGINT, signal.SIGTERM):  # Until the server is ready, and takes over.
        signal.signal(number, _abandon_start_up)
    from slipstream_server import launch  # Late, so that --help is quick.

    server = {field.name: flags.pop(field.name) for field in dataclasses.fields(ServerOptions)}
    launch.serve(model, ServerOptions(**server), engine.EngineOptions(**flags))


def _abandon_start_up(number: int, frame: object) -> None:
    """Exits at once. JAX's import and its gc callback would swallow a KeyboardInterrupt."""
    if sys.stderr.isatty():
        os.write(sys.stderr.fileno(), b"\x1b[?25h\n")  # A progress bar may have hidden the cursor.
    os._exit(128 + number)


def main() -> None:
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    for package in ("slipstream_engine", "slipstream_server"):
        logging.getLogger(package).setLevel(logging.INFO)
    # Kubernetes sets such variables for a Service named slipstream or slipstream-grpc.
    for variable in ("SLIPSTREAM_PORT", "SLIPSTREAM_GRPC_PORT"):
        if "://" in os.environ.get(variable, ""):
            log.warning("Ignoring %s=%s, which is no port", variable, os.environ.pop(variable))
    run_command(_slipstream)
