"""The `slipstream plan` command."""

import json
from typing import Any

import click

from slipstream_engine.errors import SetupError
from slipstream_engine.models.folder import presets
from slipstream_engine.options import EngineOptions, PlanOptions, SourceOptions
from slipstream_engine.planning.hardware import HARDWARE, find_hardware
from slipstream_server import worker
from slipstream_server.cli.plan_report import PlanReport
from slipstream_server.config.flags import build_options, option_flags


@click.command(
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
@option_flags(SourceOptions, PlanOptions)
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
    source, options = build_options(SourceOptions, flags), build_options(EngineOptions, flags)
    if options.speculative_config:
        _check_draft(model, source, options)
    layout, proof, speeds = worker.plan(model, source, options, host, compiled=compiled)
    report = PlanReport(model, host, layout, proof, speeds)
    click.echo(json.dumps(report.as_json(), indent=2) if as_json else report.as_text())
    if proof and proof.faults:
        raise SetupError(f"the compiled programs do not bear out the plan: {proof.faults[0]}")


def _check_draft(model: str, source: SourceOptions, options: EngineOptions) -> None:
    from slipstream_engine.checkpoints.locate import find_model
    from slipstream_server.service.draft_vocabulary import check_draft_model

    check_draft_model(find_model(model, source, with_adapter=True), options, fetch=False)
