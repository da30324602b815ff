"""The `step` and `project` commands."""

import functools
from collections.abc import Generator
from pathlib import Path
from typing import Any

import click
import msgspec

from slipstream_bench.commands import flags
from slipstream_bench.commands.saving import result_saver
from slipstream_bench.measures.steps.timing import price_steps, time_steps
from slipstream_bench.projection.answers import check_acceptance
from slipstream_bench.projection.project import Projector
from slipstream_bench.recipes.schema import StepGrid
from slipstream_bench.reports.listing import listing
from slipstream_bench.reports.plots import plot_steps
from slipstream_bench.results.files import collect, read_results
from slipstream_bench.results.records import Peaks, StepsResult, of_type
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions, PlanOptions, SourceOptions
from slipstream_engine.planning.hardware import find_hardware
from slipstream_server.config.flags import Decorator, option_flags

_GRID = msgspec.structs.asdict(StepGrid())


def _sizes(name: str, meaning: str, least: int = 1) -> Decorator:
    default = ",".join(map(str, _GRID[name.removeprefix("--").replace("-", "_")]))
    kind = flags.list_of(click.IntRange(min=least))
    return click.option(name, type=kind, default=default, metavar="N,N", help=meaning)


@click.command()
@click.argument("model")
@_sizes("--batch-sizes", "Sequences in a decode step.")
@_sizes("--context-lens", "Cached tokens of each sequence in a decode step.")
@_sizes("--prefill-lens", "Tokens in a prefill step.")
@_sizes("--prefill-context-lens", "Cached tokens before a prefill step.", least=0)
@click.option("--repeats", type=flags.COUNT, default=_GRID["repeats"], help="Timings of each step.")
@flags.sampling_flags
@click.option("--hardware", help="Price the steps for a host such as v5e-1, and time nothing.")
@click.option(
    "--peaks",
    type=(flags.POSITIVE,) * 3,
    metavar="BYTES FLOAT INT8",
    help="What a chip can do in a second.  [default: a TPU's published ones, a CPU's by a probe]",
)
@option_flags(SourceOptions, EngineOptions)
@flags.out_flag
@flags.file_flag("--plot", "Plot the steps, as SVG, PNG or PDF.")
def step(
    model: str,
    hardware: str | None,
    peaks: tuple[float, float, float] | None,
    out: Path | None,
    plot: Path | None,
    **given: Any,
) -> None:
    """Time single steps of the engine alone, beside their roofline.

    \b
    Example:
      slipstream-bench step HuggingFaceTB/SmolLM2-135M-Instruct --quantization int8
    """
    grid = flags.checked(StepGrid, {name: given.pop(name) for name in _GRID})
    engine = _engine(model, given)
    save = result_saver([model, given["tokenizer"]], listing, out, plot=plot, draw=plot_steps)

    def steps() -> Generator[StepsResult, None, None]:
        if hardware:
            yield price_steps(engine, grid, find_hardware(hardware))
        else:
            yield from time_steps(engine, grid, peaks and Peaks("given", *peaks))

    collect(steps(), save)


@click.command(short_help="Predict a workload's speed from its steps' prices.")
@click.argument("model", required=False)
@click.option("--hardware", default="v5e-8", help="The TPU host.")
@click.option(
    "--steps",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="In place of MODEL: take the prices from what `step --out` timed.",
)
@flags.price_flag
@flags.acceptance_flag
@flags.pace_flags
@functools.partial(flags.workload_flags, is_sent=False)
@option_flags(SourceOptions, PlanOptions)
@flags.out_flag
def project(
    model: str | None,
    hardware: str,
    steps: Path | None,
    price: float | None,
    acceptance: float | None,
    out: Path | None,
    **given: Any,
) -> None:
    """Run the real scheduler over a workload, with each step priced and none computed.

    It needs no TPU and no compiler. The result is a projection, and not a measurement.

    \b
    Example:
      slipstream-bench project gemma-2b --hardware v5e-8 --num-prompts 2000 --all-at-once
    """
    if bool(model) == bool(steps):
        raise click.UsageError("give either MODEL or --steps")
    workload = flags.take_workload(given)
    engine = _engine(model or "", given)
    if model:
        workload = engine.with_own_tokenizer(workload)
    save = result_saver([model, steps, workload.dataset, workload.tokenizer], listing, out)
    if steps:
        check_acceptance(False, acceptance)
        if unused := [name for name in (*given, "hardware") if flags.was_given(name)]:
            flag = unused[0].replace("_", "-")
            raise click.UsageError(f"--{flag} was settled when the steps were timed")
        if not (timed := of_type(StepsResult, read_results(steps))):
            raise SetupError(f"{steps} holds no steps; `slipstream-bench step --out` writes them")
        projectors = list(map(Projector.from_steps, timed))
    else:
        projectors = [Projector.on_tpu(engine, find_hardware(hardware), acceptance)]
    collect((projector.project(workload, price) for projector in projectors), save)


def _engine(model: str, given: dict[str, Any]) -> EngineSpec:
    own = flags.given_only(given)
    return EngineSpec(own.get("quantization", "Slipstream"), model, own)
