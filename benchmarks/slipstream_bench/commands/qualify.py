"""The `qualify` command."""

import logging
import os
import signal
from pathlib import Path
from typing import get_args

import click

from slipstream_bench.commands import flags
from slipstream_bench.common import outputs
from slipstream_bench.common.outputs import OutputFile
from slipstream_bench.load.generator import on_stop_signals, stop_signals
from slipstream_bench.qualify.plan import KINDS, Host, stages_for
from slipstream_bench.qualify.runner import StageRunner
from slipstream_bench.qualify.sizes import sizes_for
from slipstream_bench.reports.qualification import qualification_listing
from slipstream_bench.results.files import RESULTS, encoded
from slipstream_bench.results.records import Result, StageResult, of_type
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.errors import SetupError
from slipstream_engine.options import Device, Quantization
from slipstream_engine.platform import host
from slipstream_server.launch.pinning import visible_chips

log = logging.getLogger(__name__)

_MINUTES, _QUICK_MINUTES = 15, 5


@click.command(short_help="Check and time this machine's TPU or GPU, and write one file.")
@click.option(
    "--output",
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    default="qualify.json",
    help="The file to write, which must be new or empty, or - for standard output.",
)
@click.option("--quick", is_flag=True, help=f"A smaller model, in {_QUICK_MINUTES} minutes.")
@click.option(
    "--minutes",
    type=flags.POSITIVE,
    help=f"The budget. Over {_MINUTES}, each stage's limit grows too.  [default: {_MINUTES}]",
)
@click.option(
    "--stage", "kinds", type=click.Choice(KINDS), multiple=True, help="Run only this. Repeatable."
)
@click.option("--device", type=click.Choice(get_args(Device)), default="auto", help="As in serve.")
@click.option(
    "--model",
    help="The preset, hub name or folder to time, with dummy weights.  [default: by device]",
)
@click.option(
    "--quantization",
    type=click.Choice(get_args(Quantization)),
    help="The quantization of that model.  [default: by device]",
)
def qualify(
    output: Path,
    quick: bool,
    minutes: float | None,
    kinds: tuple[str, ...],
    device: Device,
    model: str | None,
    quantization: Quantization | None,
) -> None:
    """Check that this machine serves correctly, time it, and write one file that is safe to share.

    It needs no token, and downloads one model of 270 MB. First stop any server that holds the
    chips. It goes on after a failure, and the exit status is then 1.

    \b
    Example:
      slipstream-bench qualify --output qualify.json
    """
    file = OutputFile(output := Path("/dev/stdout") if output == Path("-") else output, RESULTS)
    if not (outputs.is_stream(output) or outputs.is_vacant(output)):
        raise SetupError(f"{output} exists already; move it, or give another --output")
    outputs.check([file])
    machine = _this_host(device)
    sizes = sizes_for(machine.platform, quick=quick)
    if model:
        # The file must hide paths, and a short relative path would be mistaken for a hub's name.
        sizes = sizes._replace(model=os.path.abspath(model) if os.path.exists(model) else model)
        _ = EngineSpec("", sizes.model, {}).config  # Refuse a wrong name before any stage starts.
    sizes = sizes._replace(quantization=quantization or sizes.quantization)
    minutes = minutes or (_QUICK_MINUTES if quick else _MINUTES)
    stages = [
        stage._replace(limit=stage.limit * max(1, minutes / _MINUTES))
        for stage in stages_for(machine, sizes)
        if not kinds or stage.kind in kinds
    ]
    if missing := set(kinds) - {stage.kind for stage in stages}:
        raise click.UsageError(f"--stage {min(missing)} is not for a {machine.platform.upper()}")
    log.info("Qualifying the %s, for at most %g minutes", machine.platform.upper(), minutes)
    with on_stop_signals(_interrupt_once):
        ended = of_type(StageResult, _run_and_keep(StageRunner(stages, 60 * minutes), file))
    if cut := [x.label for x in ended if x.verdict == "cut"]:
        log.warning("there was no time for all of these; see --minutes: %s", "; ".join(cut))
    if failed := [x.label for x in ended if x.verdict in ("failed", "degraded")]:
        raise SetupError(f"these stages did not pass: {'; '.join(failed)}")
    needed = {x.label for x in stages if x.essential}
    if len(cut) == len(ended) or needed.intersection(cut):
        raise SetupError("the time ran out before the machine had been checked; raise --minutes")


def _run_and_keep(run: StageRunner, file: OutputFile) -> list[Result]:
    is_stream = outputs.is_stream(file.path)

    def save() -> list[Path]:
        return outputs.save({file: lambda: encoded(run.results)})

    def save_so_far() -> None:
        """Saves after each stage, since a notebook or a spot VM can end without warning."""
        try:
            if not is_stream:
                save()
        except SetupError as error:
            log.warning("%s", error)

    try:
        save_so_far()
        run.run(save_so_far)
    finally:
        try:  # A closed pipe must not lose the file, nor a full disk the figures.
            click.echo(qualification_listing(run.results), err=is_stream)
        finally:
            log.info("Saved in %s", *save())
    return run.results


def _interrupt_once() -> None:
    """Ignores later signals: `timeout` and Jupyter send two, and we must still free the chips."""
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _this_host(device: Device) -> Host:
    """Reads the PCI bus and the device nodes, since this process must never open a chip."""
    platform = host.choose_platform(device)
    if platform == "cpu":
        if device == "auto" and host.gpu_count():
            raise SetupError(
                "this machine has a GPU, but JAX's CUDA plugin is missing: "
                "install the `cuda` extra, or pass --device cpu"
            )
        return Host(platform, 1)
    if platform == "tpu":
        return Host(platform, len(visible_chips()), host.tpu_generations()[0])
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return Host(platform, len(named.split(",")) if named else max(1, host.gpu_count()))
