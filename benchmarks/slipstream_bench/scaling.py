"""Whether the front end, the router and the replicas' processes let N replicas do N times the work.

It tests the host's path, and says nothing of a TPU. Run it as `python -m slipstream_bench.scaling`.
"""

import random

import click
import psutil
import uvloop

from slipstream_bench.load import run_load
from slipstream_bench.results import Result, summarize
from slipstream_bench.servers import started
from slipstream_bench.waiting import SLOTS
from slipstream_bench.workload import Workload
from slipstream_engine.errors import SetupError
from slipstream_server.command import SETTINGS, allow_open_files, run_command

_MEDIAN_PROMPT, _LONGEST_PROMPT = 75, 1024
_MEDIAN_ANSWER, _LONGEST_ANSWER = 30, 256
_START_SECONDS = 120
_COUNT = click.IntRange(min=1)


def mixed_lengths(each: int, replicas: int, seed: int) -> list[tuple[int, int]]:
    """Lognormal, with sigma 1. More replicas get more copies of the same draws, shuffled."""
    rng = random.Random(seed)

    def draw(median: int, longest: int) -> int:
        return min(longest, 1 + int(median * rng.lognormvariate(0, 1)))

    lengths = replicas * [
        (draw(_MEDIAN_PROMPT, _LONGEST_PROMPT), draw(_MEDIAN_ANSWER, _LONGEST_ANSWER))
        for _ in range(each)
    ]
    rng.shuffle(lengths)
    return lengths


def measure(replicas: int, step_seconds: float, clients: int, prompts: int, seed: int) -> Result:
    """`clients` and `prompts` are for each replica."""
    workload = Workload(
        input_len=_LONGEST_PROMPT,
        output_len=_LONGEST_ANSWER,
        num_prompts=prompts * replicas,
        max_concurrency=clients * replicas,
        temperature=0,
        seed=seed,
    )
    lengths = mixed_lengths(prompts, replicas, seed)
    arguments = str(replicas), str(step_seconds)
    with started("slipstream_bench.waiting", *arguments, timeout=_START_SECONDS) as server:
        psutil.cpu_percent()  # The next call gives the mean since this one.
        run = uvloop.run(run_load(server.url, None, workload, timeout=600, lengths=lengths))
    if run.failures:
        raise SetupError(f"{len(run.failures)} requests failed: {run.failures[0]}")
    return summarize(run, workload, label=None, chips=None)


@click.command("scaling", context_settings=SETTINGS)
@click.option("--replicas", type=_COUNT, multiple=True, default=(1, 2, 4, 8), help="Repeatable.")
@click.option("--step-ms", type=click.FloatRange(min=0), default=25, help="A step's fixed cost.")
@click.option("--clients", type=_COUNT, default=SLOTS, help="For each replica.")
@click.option("--prompts", type=_COUNT, default=640, help="For each replica.")
@click.option("--seed", type=int, default=0)
def _scaling(
    replicas: tuple[int, ...], step_ms: float, clients: int, prompts: int, seed: int
) -> None:
    """Serve with replicas that only wait, under closed-loop load in proportion to their number."""
    allow_open_files()
    click.echo("A test of the host's path, over executors that only wait. It is no TPU figure.\n")
    click.echo("| Replicas | Requests | Output tokens/s | Against the first row | Host's CPU |")
    click.echo("|---|---|---|---|---|")
    first = None
    for count in replicas:
        result = measure(count, step_ms / 1000, clients, prompts, seed)
        first = first or result.output_throughput
        click.echo(
            f"| {count} | {result.completed:,} | {result.output_throughput:,.0f} "
            f"| {result.output_throughput / first:.2f} | {psutil.cpu_percent():.0f}% |"
        )


if __name__ == "__main__":
    run_command(_scaling)
