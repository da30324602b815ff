"""The `run` and `sweep` commands."""

import functools
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import click

from slipstream_bench.commands import flags
from slipstream_bench.commands.saving import result_saver
from slipstream_bench.measures.load import measure, warm_up, warned_of
from slipstream_bench.measures.sweep import Sweep
from slipstream_bench.reports.load_tables import describe
from slipstream_bench.reports.plots import plot_sweep
from slipstream_bench.reports.sweeps import sweep_report
from slipstream_bench.results.files import collect
from slipstream_bench.results.records import LoadResult
from slipstream_engine.errors import SetupError

_CONCURRENCIES = (1, 2, 4, 8, 16, 32, 64)


@click.command()
@flags.target_flags
@flags.pace_flags
@flags.workload_flags
@flags.price_flag
@flags.out_flag
def run(price: float | None, out: Path | None, **given: Any) -> None:
    """Put load on an OpenAI-compatible or JetStream server.

    The exit status is 1 if any request failed.

    \b
    Example:
      slipstream-bench run --input-len 128 --output-len 128 --num-prompts 32 --max-concurrency 16
    """
    target, workload = flags.take_target(given), flags.take_workload(given)
    save = result_saver([workload.dataset, workload.tokenizer], describe, out)

    def once() -> Generator[LoadResult, None, None]:
        yield warned_of(measure(target, workload, price))

    refuse_failures(collect(once(), save))


@click.command(short_help="Run rising loads, and find the highest within limits.")
@flags.target_flags
@click.option(
    "--concurrency",
    type=flags.list_of(flags.COUNT),
    metavar="N,N",
    help=f"The numbers of clients to try.  [default: {','.join(map(str, _CONCURRENCIES))}]",
)
@click.option(
    "--rate", type=flags.list_of(flags.POSITIVE), metavar="N,N", help="Or Poisson rates to try."
)
@flags.workload_flags
@click.option(
    "--attainment",
    type=flags.Finite(0, 1, min_open=True),
    default=Sweep.attainment,
    help="The share of requests that must keep within --goodput.",
)
@flags.price_flag
@flags.out_flag
@flags.file_flag("--plot", "Draw throughput against latency, as SVG, PNG or PDF.")
@flags.file_flag("--csv", "Save a row for each point.")
def sweep(
    concurrency: tuple[int, ...] | None,
    rate: tuple[float, ...] | None,
    attainment: float,
    price: float | None,
    out: Path | None,
    plot: Path | None,
    csv: Path | None,
    **given: Any,
) -> None:
    """Run rising loads, and find the highest that keeps within --goodput.

    Each point has fresh prompts, and unless --num-prompts is given, more of them at higher loads.

    \b
    Example:
      slipstream-bench sweep --concurrency 1,4,16,64 --goodput ttft:2000,tpot:100 --plot sweep.png
    """
    if concurrency and rate:
        raise click.UsageError("give --concurrency or --rate, not both")
    target, workload = flags.take_target(given), flags.take_workload(given)
    loads = rate or concurrency or _CONCURRENCIES
    if not rate and flags.was_given("num_prompts") and workload.num_prompts < max(loads):
        raise click.UsageError(
            f"{workload.num_prompts} prompts cannot keep {max(loads)} clients busy"
        )
    plan = Sweep(
        over="rate" if rate else "concurrency",
        loads=loads,
        num_prompts=workload.num_prompts if flags.was_given("num_prompts") else None,
        attainment=attainment,
    )
    text, draw = functools.partial(sweep_report, plan), functools.partial(plot_sweep, plan.load_of)
    save = result_saver([workload.dataset, workload.tokenizer], text, out, csv, plot, draw)
    warm_up(target, workload.reseeded("warm-up"), price)
    points = plan.run(workload, lambda load: measure(target, load, price))
    refuse_failures(collect(points, lambda results: save(sorted(results, key=plan.load_of))))


def refuse_failures(results: Sequence[LoadResult]) -> None:
    if failed := sum(result.failed for result in results):
        raise SetupError(f"{failed} requests failed")
