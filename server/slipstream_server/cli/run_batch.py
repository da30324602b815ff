"""The `slipstream run-batch` command."""

import dataclasses
import logging
import signal
from typing import Any

import click

from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_engine.sizes import format_count
from slipstream_server.cli.vllm.command import (
    TakesVllmFlags,
    check_model,
    file_flags,
    log_notices,
    use_download_dir,
)
from slipstream_server.config.caps import Caps
from slipstream_server.config.flags import build_options, flags_by_name, option_flags
from slipstream_server.config.options import ServerOptions, ServiceOptions
from slipstream_server.telemetry.logs import REQUEST_LOGGER, start_logging

log = logging.getLogger(__name__)

# A batch has no connections, and the limits on what a server holds at once are lifted for it.
_ONLY_FOR_SERVERS = {
    *("max_connections", "receive_timeout", "send_timeout", "max_unread_tokens"),
    *("max_pending_bytes", "max_grammar_bytes"),
}
_SERVER_FLAGS = {
    *(field.name for kind in (ServiceOptions, Caps) for field in dataclasses.fields(kind)),
    *("served_model_name", "log_format", "enable_log_requests", "stats_interval"),
} - _ONLY_FOR_SERVERS


@click.command(
    "run-batch",
    cls=TakesVllmFlags,
    only_for_serve=[
        x for x in flags_by_name(ServerOptions).values() if x.name not in _SERVER_FLAGS
    ],
    short_help="Answer a file of requests in OpenAI's batch format.",
    context_settings={"default_map": {"enable_log_requests": False}},
)
@click.argument("model", envvar="SLIPSTREAM_MODEL")
@click.option("-i", "--input-file", required=True, metavar="IN", help="The requests; - is stdin.")
@click.option("-o", "--output-file", required=True, metavar="OUT", help="The replies; - is stdout.")
@click.option("--overwrite", is_flag=True, help="Start afresh, whatever OUT holds.")
@file_flags
@option_flags(SourceOptions, EngineOptions)
@option_flags(ServerOptions, only=_SERVER_FLAGS)
def run_batch(
    model: str,
    input_file: str,
    output_file: str,
    overwrite: bool,
    download_dir: str | None,
    **flags: Any,
) -> None:
    """Answer each line of IN as `serve` would, and write the replies to OUT in the same order.

    A line is {"custom_id": ID, "method": "POST", "url": ROUTE, "body": REQUEST}. One that is
    refused gets a reply with an error. If a run is cut short, the same command goes on from there.

    \b
    Example:
      slipstream run-batch -i in.jsonl -o out.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct
    """
    use_download_dir(download_dir)
    input_file = "/dev/stdin" if input_file == "-" else input_file
    output_file = "/dev/stdout" if output_file == "-" else output_file
    # This is imported late, so that --help is quick.
    from slipstream_server.offline.run_batch import job

    source, engine = build_options(SourceOptions, flags), build_options(EngineOptions, flags)
    server = build_options(ServerOptions, flags)
    start_logging(server.log_format, requests=server.enable_log_requests)
    logging.getLogger(REQUEST_LOGGER).addFilter(_is_not_retried)
    log_notices()
    check_model(model, source)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        lines, failures, seconds = job.run_batch(
            model, input_file, output_file, source, engine, server, overwrite=overwrite
        )
    except KeyboardInterrupt:
        log.warning("Interrupted. To resume, run it again%s", " without --overwrite" * overwrite)
        raise
    if failures == lines:
        raise SetupError(
            f"no line was answered; {output_file} has the error of each. "
            "To try them again, pass --overwrite"
        )
    level = logging.WARNING if failures else logging.INFO
    text = "Done in %.1f s: %s has %s, %d with an error"
    log.log(level, text, seconds, output_file, format_count(lines, "line"), failures)


def _is_not_retried(record: logging.LogRecord) -> bool:
    """A line that got a 503 has not failed, since this run or the next tries it again."""
    return bool(getattr(record, "fields", {}).get("status") != 503)
