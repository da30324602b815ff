"""The `slipstream` command."""

import json
import logging
import os
import signal
import sys
from typing import Any

import click

from slipstream_engine.errors import SetupError
from slipstream_engine.models.folder import presets
from slipstream_engine.options import EngineOptions, HostOptions, SourceOptions
from slipstream_engine.planning.hardware import HARDWARE, find_hardware
from slipstream_engine.platform.progress import log_to_stderr
from slipstream_server import worker
from slipstream_server.cli.chat.command import chat
from slipstream_server.cli.command import SETTINGS, run_command
from slipstream_server.cli.convert import convert
from slipstream_server.cli.doctor import doctor
from slipstream_server.cli.plan_report import PlanReport
from slipstream_server.cli.preflight import preflight_command
from slipstream_server.config.flags import (
    address_flags,
    cap_flags,
    engine_flags,
    host_flags,
    log_flags,
    running_flags,
    source_flags,
    take,
    text_flags,
)
from slipstream_server.config.options import ServerOptions
from slipstream_server.telemetry.logs import start_logging

log = logging.getLogger(__name__)


@click.group("slipstream", context_settings=SETTINGS)
@click.version_option(package_name="slipstream")
@click.pass_context
def _slipstream(context: click.Context) -> None:
    """An LLM server for TPU v5e and CPU.

    \b
    Example:
      slipstream serve HuggingFaceTB/SmolLM2-135M-Instruct --quantization int8
    """
    # Kubernetes sets such variables for a Service named slipstream or slipstream-grpc.
    names = ("SLIPSTREAM_PORT", "SLIPSTREAM_GRPC_PORT")
    context.obj = {x: os.environ.pop(x) for x in names if "://" in os.environ.get(x, "")}


@_slipstream.command()
@click.argument("model", envvar="SLIPSTREAM_MODEL")
@address_flags
@source_flags
@text_flags
@engine_flags
@host_flags
@running_flags
@cap_flags
@log_flags
@click.pass_obj
def serve(ignored: dict[str, str], /, model: str, slice_secret: str | None, **flags: Any) -> None:
    """Serve MODEL over OpenAI HTTP and JetStream gRPC.

    MODEL is a Hugging Face name or folder, or the folder or gs:// path of a MaxText checkpoint, a
    Gemma release or what `convert` wrote. With --load-format dummy, it may also be a config.json
    or a preset such as llama-3-8b.

    Each flag can also come from a variable: --grpc-port is SLIPSTREAM_GRPC_PORT.

    \b
    Example:
      slipstream serve HuggingFaceTB/SmolLM2-135M-Instruct --quantization int8
    """
    if flags["api_key"] is None and "SLIPSTREAM_API_KEY" in os.environ:
        raise click.UsageError("SLIPSTREAM_API_KEY is empty. To serve without a key, unset it")
    if slice_secret is None and "SLIPSTREAM_SLICE_SECRET" in os.environ:
        raise click.UsageError("SLIPSTREAM_SLICE_SECRET is empty. Give it a value, or unset it")
    for number in (signal.SIGINT, signal.SIGTERM):  # Until the server is ready, and takes over.
        signal.signal(number, _abandon_start_up)
    hosts = take(HostOptions, flags)
    if hosts.node_rank >= hosts.nnodes:
        raise click.UsageError(
            f"--node-rank counts from 0, so it must be below --nnodes {hosts.nnodes}"
        )
    # Late, so that --help is quick.
    from slipstream_engine.checkpoints.locate import Checkpoint, find_model
    from slipstream_server.launch.follower import follow
    from slipstream_server.launch.multihost import member_of_slice
    from slipstream_server.launch.placement import assign_replicas
    from slipstream_server.launch.replicas import Assignment
    from slipstream_server.launch.server import serve as launch
    from slipstream_server.service.model_text import check_tokenizer

    server, source = take(ServerOptions, flags), take(SourceOptions, flags)
    start_logging(server.log_format)
    for variable, value in ignored.items():
        log.warning("Ignoring %s=%s, which is no port", variable, value)
    secret = slice_secret or server.api_key

    def assign(found: Checkpoint) -> list[Assignment]:
        if hosts.nnodes == 1:
            return assign_replicas(found, engine)
        check_tokenizer(found, engine)
        return [Assignment(open_executor=member_of_slice(found, engine, hosts, secret))]

    try:
        engine = EngineOptions(**flags)
        if hosts.node_rank:
            return follow(member_of_slice(find_model(model, source), engine, hosts, secret), server)
        launch(model, server, assign, source)
    except SetupError as error:
        if server.log_format != "json":
            raise
        log.error("%s", error)
        sys.exit(1)


@_slipstream.command(
    short_help="Show what fits a TPU host or slice.", epilog=f"Presets: {', '.join(presets())}"
)
@click.argument("model", envvar="SLIPSTREAM_MODEL")
@click.option(
    "--hardware",
    default="v5e-8",
    envvar="SLIPSTREAM_HARDWARE",
    help=f"One of {', '.join(each.name for each in HARDWARE)}.",
)
@click.option("--compile", "compiled", is_flag=True, help="Prove it with the TPU compiler.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@source_flags
@engine_flags
def plan(model: str, hardware: str, compiled: bool, as_json: bool, **flags: Any) -> None:
    """Show how MODEL would be laid out on a TPU host or slice, and what fits. It needs no TPU.

    Each layout that fits is shown with its projected speed. To find what to rent for a given
    load, see `slipstream-bench size`.

    MODEL is anything that `serve` takes, a config.json, or one of the presets below.

    \b
    Example:
      slipstream plan llama-3.1-70b --hardware v5e-8 --quantization int8
    """
    host = find_hardware(hardware)
    source = take(SourceOptions, flags)
    layout, proof, speeds = worker.plan(
        model, source, EngineOptions(**flags), host, compiled=compiled
    )
    report = PlanReport(model, host, layout, proof, speeds)
    click.echo(json.dumps(report.as_json(), indent=2) if as_json else report.as_text())
    if proof and proof.faults:
        raise SetupError(f"the compiled programs do not bear out the plan: {proof.faults[0]}")


_slipstream.add_command(chat)
_slipstream.add_command(convert)
_slipstream.add_command(doctor)
_slipstream.add_command(preflight_command(serve))


def _abandon_start_up(number: int, frame: object) -> None:
    """Exits at once. JAX's import and its gc callback would swallow a KeyboardInterrupt."""
    if sys.stderr.isatty():
        os.write(sys.stderr.fileno(), b"\x1b[?25h\n")  # A progress bar may have hidden the cursor.
    os._exit(128 + number)


def main() -> None:
    log_to_stderr()
    run_command(_slipstream)
