"""The `slipstream` command."""

import os

import click

from slipstream_engine.platform.progress import log_to_stderr
from slipstream_server.cli.chat.command import chat
from slipstream_server.cli.command import SETTINGS, run_command
from slipstream_server.cli.convert import convert
from slipstream_server.cli.doctor import doctor
from slipstream_server.cli.plan import plan
from slipstream_server.cli.preflight import preflight
from slipstream_server.cli.run_batch import run_batch
from slipstream_server.cli.serve import serve
from slipstream_server.telemetry.stderr_relay import fill_closed_streams


@click.group(
    "slipstream",
    commands=[serve, run_batch, plan, convert, doctor, chat, preflight],
    context_settings=SETTINGS,
)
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


def main() -> None:
    fill_closed_streams()
    log_to_stderr()
    run_command(_slipstream)
