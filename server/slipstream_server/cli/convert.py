"""The `slipstream convert` command."""

import json
import signal
from pathlib import Path
from typing import Any

import click

from slipstream_engine.errors import SetupError
from slipstream_engine.models import folder
from slipstream_engine.options import EngineOptions, Quantization, SourceOptions
from slipstream_engine.sizes import format_bytes
from slipstream_server import worker
from slipstream_server.config.flags import option_flags
from slipstream_server.config.options import ServiceOptions


@click.command(short_help="Write a model as one checkpoint, quantized or not.")
@click.argument("model", envvar="SLIPSTREAM_MODEL")
@click.option("--out", required=True, metavar="DIR", help="A new folder, or a gs:// path.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier conversion at --out.")
@option_flags(EngineOptions, ServiceOptions, only=["quantization", "chat_template"])
@option_flags(SourceOptions)
def convert(
    model: str,
    out: str,
    overwrite: bool,
    quantization: Quantization,
    chat_template: str | None,
    **flags: Any,
) -> None:
    """Write MODEL with its config and tokenizer as one checkpoint, for any device and layout.

    MODEL is anything that `serve` takes. Weights that were quantized here load faster.

    \b
    Example:
      slipstream convert HuggingFaceTB/SmolLM2-135M-Instruct --quantization int8 --out smol-135m
    """
    # This is imported late, so that --help is quick.
    from slipstream_server.service.model_text import check_tokenizer, read_model

    if not out.strip():
        raise click.UsageError("--out is empty")
    # These signals remove a half-written checkpoint as Ctrl-C does, unless nohup ignores them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    found = read_model(model, SourceOptions(**flags), chat_template)
    options = found.checkpoint.resolve(EngineOptions(quantization=quantization))
    check_tokenizer(found.checkpoint, options)
    config, tokenizer = found.checkpoint.config, found.checkpoint.tokenizer
    paths: dict[str, Path] = {
        "config.json": folder.config_file(config),
        folder.GENERATION: found.checkpoint.generation / folder.GENERATION,
    }
    if not found.checkpoint.skip_tokenizer_init and (file := folder.tokenizer_file(tokenizer)):
        paths |= {name: file.with_name(name) for name in folder.BESIDE_TOKENIZER}
        paths["tokenizer.json" if file.suffix == ".json" else "tokenizer.model"] = file
    try:
        files = {name: path.read_bytes() for name, path in paths.items() if path.is_file()}
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {error.strerror}") from error
    source, tool_source = found.template.source, found.template.tool_source
    if tool_source != source:
        named = [
            {"name": "default", "template": source},
            {"name": "tool_use", "template": tool_source},
        ]
        files["chat_template.json"] = json.dumps({"chat_template": named}).encode()
        files.pop("chat_template.jinja", None)  # It would override both templates.
    elif source:
        files["chat_template.jinja"] = source.encode()
    size = worker.convert(found.checkpoint, options, files, out, overwrite=overwrite)
    recipe = options.quantization.replace("none", "unquantized")
    if "mxfp4" in found.checkpoint.model_config().stored_recipes.values():
        recipe = f"MXFP4 and {recipe}"
    click.echo(
        f"Wrote {format_bytes(size)} of {recipe} weights. To use them: slipstream serve {out}"
    )
