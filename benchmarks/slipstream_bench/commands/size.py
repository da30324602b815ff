"""The `size` command."""

import functools
from collections.abc import Sequence
from typing import Any

import click

from slipstream_bench.commands import flags
from slipstream_bench.load.workload import Workload
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.options import PlanOptions, SourceOptions
from slipstream_engine.planning.hardware import CHIPS, HARDWARE, Hardware, find_hardware
from slipstream_server.config.flags import option_flags

# Dollars per chip-hour. Real prices differ by region and contract.
_ASSUMED_PRICES = {"v5e": 1.20, "v6e": 2.70}
_REFUSED = {
    "num_prompts": "it chooses how many prompts to simulate",
    "all_at_once": "it needs a steady load: --request-rate or --max-concurrency",
    "data_parallel_size": "replicas always fill their host",
}


def _hardware(_: click.Context, __: click.Parameter, given: Sequence[str]) -> list[Hardware]:
    found = []
    for name in map(str.lower, flags.words_of(given) or [""]):
        hosts = [x for x in HARDWARE if x.generation == name and x.hosts == 1]
        found += hosts or [find_hardware(name)]
    return list(dict.fromkeys(found))


@click.command(short_help="Find the cheapest TPU hosts for a load.")
@click.argument("model")
@click.option(
    "--hardware",
    multiple=True,
    default=["v5e"],
    callback=_hardware,
    metavar="NAME,NAME",
    help="Hosts and slices such as v5e-8 or v5e-16, or v5e or v6e for all their hosts.",
)
@click.option(
    "--price",
    multiple=True,
    metavar="[GENERATION:]PRICE",
    help="The price of a chip-hour.  "
    f"[default: {','.join(f'{name}:{x:.2f}' for name, x in _ASSUMED_PRICES.items())}]",
)
@click.option(
    "--headroom",
    type=flags.Finite(0, 1000),
    default=15,
    metavar="PERCENT",
    help="How much more load must keep the limits too, since a projection can be too fast.",
)
@flags.acceptance_flag
@flags.pace_flags
@functools.partial(flags.workload_flags, is_sent=False)
@option_flags(SourceOptions, PlanOptions)
def size(
    model: str,
    hardware: list[Hardware],
    price: Sequence[str],
    headroom: float,
    acceptance: float | None,
    **given: Any,
) -> None:
    """Find the cheapest TPU hosts that would serve a load of MODEL within latency limits.

    It searches hosts, layouts, quantizations and slots, and keeps to any flag of the engine that
    you give. It needs no TPU, and all that it says is projected.

    \b
    Example:
      slipstream-bench size llama-3.1-8b --request-rate 20 --input-len 512 --output-len 256 \\
          --goodput ttft:500,tpot:50
    """
    for name, cause in _REFUSED.items():
        if flags.was_typed(name):
            raise click.UsageError(f"size takes no --{name.replace('_', '-')}, since {cause}")
    generations = list(dict.fromkeys(host.generation for host in hardware))
    stated = _prices(price, generations)
    prices = {name: stated.get(name, _ASSUMED_PRICES[name]) for name in generations}
    of_load = {*Workload.__struct_fields__, "recipe", *_REFUSED} - {"tokenizer"}
    own = {name: value for name, value in given.items() if name not in of_load}
    engine = EngineSpec("Slipstream", model, flags.given_only(own))
    workload = _workload(engine, given)
    # These are imported late, since they import JAX.
    from slipstream_bench.reports.offers import offers_text
    from slipstream_bench.sizing.search import find_offers

    sizing = find_offers(engine, hardware, workload, prices, headroom / 100, acceptance)
    click.echo(offers_text(sizing, prices, assumed=stated.keys() != prices.keys()))


for _flag in size.params:
    if isinstance(_flag, click.Option):
        _flag.hidden |= _flag.name in _REFUSED
        if _flag.name in ("temperature", "top_p"):
            _flag.show_default = "the model's"


def _prices(given: Sequence[str], generations: Sequence[str]) -> dict[str, float]:
    prices: dict[str, float] = {}
    for word in map(str.lower, flags.words_of(given)):
        name, _, figure = word.rpartition(":")
        if not name and len(generations) > 1:
            example = ",".join(f"{each}:{_ASSUMED_PRICES[each]:.2f}" for each in generations)
            raise click.UsageError(f"each generation has its own price, as in --price {example}")
        if (name := name or generations[0]) not in generations:
            searched = f"--hardware has no {name}" if name in CHIPS else f"{name} is no generation"
            raise click.UsageError(f"--price {word} has no use, since {searched}")
        try:
            price = flags.POSITIVE.convert(figure, None, None)
        except click.BadParameter as error:
            raise click.UsageError(f"--price {word} is no number above 0, such as 1.20") from error
        if prices.setdefault(name, price) != price:
            raise click.UsageError(
                f"--price gives {name} two prices; write one, with a point as in 1.20"
            )
    return prices


def _workload(engine: EngineSpec, given: dict[str, Any]) -> Workload:
    """Uses the model's sampling settings, as most clients do, unless a flag or recipe sets them."""
    sampling, defaults = engine.default_sampling, {}
    if not (flags.was_given("temperature") and given["temperature"] == 0):
        defaults = {"temperature": sampling.temperature, "top_p": sampling.top_p or 1.0}
    workload = flags.take_workload(given, defaults)
    if bool(workload.request_rate) == bool(workload.max_concurrency) or workload.per_chip:
        raise click.UsageError(
            "size needs either --request-rate or --max-concurrency, and not both"
        )
    limits = workload.goodput
    for name in ("ttft", "tpot"):
        if limits.get(name, 0) > limits.get("e2el", float("inf")):
            raise click.UsageError(
                f"--goodput contradicts itself: {name}:{limits[name]:g} allows a part of a request "
                f"more time than e2el:{limits['e2el']:g} allows the whole"
            )
    return engine.with_own_tokenizer(workload)
