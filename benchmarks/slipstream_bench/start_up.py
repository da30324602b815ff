"""Measures how long `slipstream serve` takes to be ready, and its peak memory until then."""

import re
import statistics
import time
from pathlib import Path
from typing import NamedTuple, get_args

import click

from slipstream_bench.load.watch import process_tree
from slipstream_bench.reports.tables import Table
from slipstream_bench.targets.servers import fetch_facts, slipstream, started
from slipstream_engine.options import Quantization
from slipstream_engine.sizes import format_bytes
from slipstream_server.cli.command import SETTINGS, run_command


class StartCost(NamedTuple):
    seconds: float
    weight_bytes: int
    peak_bytes: int  # The sum of each process's own peak, which is an upper bound on their total.


def measure(model: str, quantization: Quantization) -> StartCost:
    launch = slipstream(model, ["--quantization", quantization, "--device", "cpu"])
    start = time.monotonic()
    with started(launch, "the server") as server:
        seconds = time.monotonic() - start
        peak = sum(_peak_bytes(process.pid) for process in process_tree(server.pid))
        return StartCost(seconds, fetch_facts(server.url)["weight_bytes"], peak)


def _peak_bytes(pid: int) -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024


@click.command("start_up", context_settings=SETTINGS)
@click.argument("models", nargs=-1, required=True)
@click.option("--quantization", type=click.Choice(get_args(Quantization)), default="int8")
@click.option("--runs", type=click.IntRange(min=1), default=3, help="Timed starts of each model.")
def _start_up(models: tuple[str, ...], quantization: Quantization, runs: int) -> None:
    """Start each of MODELS on the CPU in turns, after one untimed start that fills the caches.

    \b
    Example:
      python -m slipstream_bench.start_up HuggingFaceTB/SmolLM2-135M-Instruct
    """
    starts: list[list[StartCost]] = [[] for _ in models]
    try:
        for _ in range(1 + runs):
            for model, own in zip(models, starts, strict=True):
                own.append(measure(model, quantization))
    finally:  # The starts that were timed are shown, even if a later one fails.
        if rows := [_row(x, y, runs) for x, y in zip(models, starts, strict=True) if y[1:]]:
            click.echo(Table(rows).markdown())


def _row(model: str, starts: list[StartCost], runs: int) -> dict[str, object]:
    first, *timed = starts
    seconds = [start.seconds for start in timed]
    return {
        "Model": model,
        "Seconds to ready (range)": f"{statistics.median(seconds):.1f} "
        f"({min(seconds):.1f}-{max(seconds):.1f})",
        "Weights": format_bytes(first.weight_bytes),
        "Peak": format_bytes(max(start.peak_bytes for start in timed)),
        "Peak of the first start": format_bytes(first.peak_bytes),
        "Doubts": f"partial: {len(timed)} of {runs} starts" * (len(timed) < runs),
    }


if __name__ == "__main__":
    run_command(_start_up)
