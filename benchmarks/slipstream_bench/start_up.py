"""How long `slipstream serve` takes to be ready, and the most memory that it holds until then."""

import json
import re
import statistics
import time
from pathlib import Path
from typing import NamedTuple, get_args

import click

from slipstream_bench.load.watch import family
from slipstream_bench.servers import fetch, slipstream, started
from slipstream_engine.options import Quantization
from slipstream_engine.sizes import format_bytes
from slipstream_server.command import SETTINGS, run_command


class Start(NamedTuple):
    seconds: float
    weight_bytes: int
    peak_bytes: int  # The sum of each process's own peak, so no less than their peak together.


def measure(model: str, quantization: Quantization) -> Start:
    launch = slipstream(model, ["--quantization", quantization, "--device", "cpu"])
    start = time.monotonic()
    with started(launch, "the server") as server:
        seconds = time.monotonic() - start
        info = json.loads(fetch(f"{server.url}/v1/models"))["data"][0]["slipstream"]
        peak = sum(_peak_bytes(process.pid) for process in family(server.pid))
        return Start(seconds, info["weight_bytes"], peak)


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
    rounds = [[measure(model, quantization) for model in models] for _ in range(1 + runs)]
    click.echo("| Model | Seconds to ready (range) | Weights | Peak | Peak of the first start |")
    click.echo("|---|---|---|---|---|")
    for model, first, *timed in zip(models, *rounds, strict=True):
        seconds = [start.seconds for start in timed]
        sizes = first.weight_bytes, max(start.peak_bytes for start in timed), first.peak_bytes
        click.echo(
            f"| {model} | {statistics.median(seconds):.1f} ({min(seconds):.1f}-{max(seconds):.1f}) "
            f"| {' | '.join(map(format_bytes, sizes))} |"
        )


if __name__ == "__main__":
    run_command(_start_up)
