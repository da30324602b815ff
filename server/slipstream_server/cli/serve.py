"""The `slipstream serve` command."""

import logging
import os
import signal
import sys
from typing import Any

import click

from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions, HostOptions, SourceOptions
from slipstream_server.cli.vllm.command import (
    TakesVllmFlags,
    check_model,
    file_flags,
    log_notices,
    use_download_dir,
)
from slipstream_server.config.flags import build_options, option_flags
from slipstream_server.config.options import ServerOptions, SliceOptions
from slipstream_server.config.parsing import parse_key
from slipstream_server.launch.standby import replica_on_standby
from slipstream_server.telemetry.logs import start_logging
from slipstream_server.telemetry.stderr_relay import relay_stderr

log = logging.getLogger(__name__)


@click.command(cls=TakesVllmFlags)
@click.argument("model", envvar="SLIPSTREAM_MODEL")
@file_flags
@option_flags(SourceOptions, EngineOptions, ServerOptions, HostOptions, SliceOptions)
@click.pass_obj
def serve(
    ignored: dict[str, str],
    /,
    model: str,
    slice_secret: str | None,
    download_dir: str | None,
    **flags: Any,
) -> None:
    """Serve MODEL over OpenAI HTTP and JetStream gRPC.

    MODEL is a Hugging Face name or folder, or the folder or gs:// path of a MaxText checkpoint, a
    Gemma release or what `convert` wrote. With --load-format dummy, it may also be a config.json
    or a preset such as llama-3-8b.

    Each flag can also come from a variable: --grpc-port is SLIPSTREAM_GRPC_PORT.

    \b
    Example:
      slipstream serve HuggingFaceTB/SmolLM2-135M-Instruct --quantization int8
    """
    _refuse_empty("SLIPSTREAM_API_KEY", flags["api_key"], "To serve without a key, unset it")
    _refuse_empty("SLIPSTREAM_SLICE_SECRET", slice_secret, "Give it a value, or unset it")
    if flags["api_key"] is None and not flags["no_api_key"]:
        flags["api_key"] = _key_for_vllm()
    use_download_dir(download_dir)
    relay_stderr()
    for number in (signal.SIGINT, signal.SIGTERM):  # The server replaces these once it is ready.
        signal.signal(number, _abandon_start_up)
    hosts = build_options(HostOptions, flags)
    if hosts.node_rank >= hosts.nnodes:
        raise click.UsageError(
            f"--node-rank counts from 0, so it must be below --nnodes {hosts.nnodes}"
        )
    engine = build_options(EngineOptions, flags)
    standby = click.get_current_context().with_resource(replica_on_standby(engine, hosts))
    # These are imported late, so that --help is quick and the replica need not wait for them.
    from slipstream_engine.checkpoints.locate import Checkpoint, find_model
    from slipstream_server.launch.follower import follow
    from slipstream_server.launch.multihost import member_of_slice
    from slipstream_server.launch.placement import assign_replicas
    from slipstream_server.launch.replicas import Assignment
    from slipstream_server.launch.server import serve as launch
    from slipstream_server.service.model_text import check_tokenizer

    server, source = build_options(ServerOptions, flags), build_options(SourceOptions, flags)
    start_logging(server.log_format)
    log_notices()
    for variable, value in ignored.items():
        log.warning("Ignoring %s=%s, which is not a port", variable, value)
    secret = slice_secret or server.api_key

    def assign(found: Checkpoint) -> list[Assignment]:
        if hosts.nnodes == 1:
            return assign_replicas(found, engine)
        check_tokenizer(found, engine)
        return [Assignment(open_executor=member_of_slice(found, engine, hosts, secret))]

    try:
        check_model(model, source)
        if hosts.node_rank:
            found = find_model(model, source, with_adapter=True)
            return follow(member_of_slice(found, engine, hosts, secret), server)
        launch(model, server, assign, source, standby, engine)
    except SetupError as error:
        if server.log_format != "json":
            raise
        log.error("%s", error)
        sys.exit(1)


def _refuse_empty(variable: str, value: str | None, advice: str) -> None:
    """Click reads an empty variable as unset, so a secret that went missing would go unnoticed."""
    if value is None and variable in os.environ:
        raise click.UsageError(f"{variable} is empty. {advice}")


def _key_for_vllm() -> str | None:
    """A server that vLLM kept behind this variable must not come up open."""
    try:
        return parse_key(key) if (key := os.environ.get("VLLM_API_KEY")) else None
    except ValueError as error:
        raise click.UsageError(f"VLLM_API_KEY: {error}") from None


def _abandon_start_up(number: int, frame: object) -> None:
    """Exits at once. JAX's import and its gc callback would swallow a KeyboardInterrupt."""
    if sys.stderr.isatty():
        os.write(sys.stderr.fileno(), b"\x1b[?25h\n")  # A progress bar may have hidden the cursor.
    relay_stderr().flush()
    os._exit(128 + number)
