"""What `size` prints."""

import shlex
from collections.abc import Iterator, Mapping

from slipstream_bench.projection.answers import assumption
from slipstream_bench.recipes.schema import as_words
from slipstream_bench.reports.engine_tables import cost_text
from slipstream_bench.reports.tables import number
from slipstream_bench.reports.words import sampling_text, shape_texts
from slipstream_bench.sizing.candidates import sampling_of
from slipstream_bench.sizing.demand import Demand
from slipstream_bench.sizing.offers import Offer
from slipstream_bench.sizing.quality import is_measured, loss_text, unmeasured_text
from slipstream_bench.sizing.search import Sizing
from slipstream_engine.sizes import format_count

_LATENCIES = {"ttft": "first token", "tpot": "per token", "e2el": "whole request"}


def offers_text(sizing: Sizing, prices: Mapping[str, float], assumed: bool) -> str:
    demand, engine = sizing.demand, sizing.offers[0].capacity.candidate.engine
    load, sampling = demand.workload, sampling_of(engine, demand)
    settings = sampling.temperature, sampling.top_p, sampling.top_k, sampling.repetition_penalty
    limits = ", ".join(f"{_LATENCIES[name]} {ms:g} ms" for name, ms in load.goodput.items())
    unlimited = "no queue grows" if demand.is_rate else "all clients run at once"
    heading = {
        "Model": engine.public_name,
        "Load": ", ".join([_load_text(demand.load, demand), *shape_texts(load)])
        + f", with {demand.headroom:.0%} of headroom (see --headroom)",
        "Sampling": sampling_text(*settings),
        "Limits": f"{limits}, for 99% of requests" if limits else f"{unlimited}; see --goodput",
        "Price": "a chip for an hour costs "
        + " and ".join(f"{cost_text(x)} on {name}" for name, x in prices.items())
        + " (assumed, in dollars; see --price)" * assumed,
    }
    speculation = sizing.offers[0].capacity.candidate.limits.speculation
    if speculation and demand.acceptance is not None:
        heading["Drafts"] = f"{assumption(demand.acceptance, speculation)} (see --acceptance)"
    parts = ["All of this is projected, and nothing was measured on a TPU.", _fields(heading, "")]
    parts += [_offer(rank, offer, demand) for rank, offer in enumerate(sizing.offers, 1)]
    return "\n\n".join([*parts, "\n".join(_notes(sizing))])


def _offer(rank: int, offer: Offer, demand: Demand) -> str:
    candidate, trial = offer.capacity.candidate, offer.capacity.nearest(offer.replica_load)
    if demand.is_rate:
        speed = demand.load * demand.output_per_chat
    else:  # The trial included the headroom's clients, so this underestimates a little.
        speed = trial.output_throughput * demand.load / offer.replica_load
    headroom = max(0, offer.max_load / demand.load - 1)
    fields = {
        "Layout": f"{format_count(offer.replicas, 'replica')} of "
        + format_count(candidate.chips, "chip")
        + " on each" * (offer.hosts > 1),
        "Cost": f"{offer.cost:,.2f} an hour, and {cost_text(offer.cost / 3600 * 1e6 / speed)} "
        "for a million output tokens at this load",
        "Headroom": f"at least {headroom:,.0%}: it keeps the limits up to "
        f"{_load_text(offer.max_load, demand)}",
        "p99": "at most "
        + ", ".join(f"{_LATENCIES[x]} {number(ms)} ms" for x, ms in trial.p99_ms.items()),
        "Quality": loss_text(*candidate.precision)
        if is_measured(candidate.engine)
        else unmeasured_text(candidate.engine),
        "Doubts": "; ".join(candidate.costs.unsupported_prices.values()),
    }
    words = ["slipstream", "serve", candidate.engine.model, *as_words(candidate.engine.flags)]
    if offer.host.hosts > 1:
        words += ["--nnodes", str(offer.host.hosts), "--node-rank", "RANK", "--master-addr", "HOST"]
    title = f"{rank}. {offer.hosts:,} x {offer.host.name}"
    return f"{title}\n{_fields(fields, '   ')}\n   {shlex.join(words)}"


def _notes(sizing: Sizing) -> Iterator[str]:
    engine = sizing.offers[0].capacity.candidate.engine
    yield "docs/benchmarking.md says how far off a projection can be."
    if sizing.demand.workload.num_prefixes > 1:
        yield "Each replica is taken to see every prefix. `project` shows what routing can save."
    if not sizing.is_complete:
        yield "The search ran out of time, so there may be cheaper choices. More flags narrow it."
    if context := sizing.chosen_context:
        yield f"A context of {context:,} tokens is enough for this load; see --max-model-len."
    if any(offer.hosts > 1 for offer in sizing.offers):
        yield "Several hosts each run the command, behind a load balancer of yours."
    if any(offer.host.hosts > 1 for offer in sizing.offers):
        yield "Each VM of a slice has its own RANK, as docs/deploy.md describes."
    if engine.checkpoint.format == "config":
        yield f"{engine.public_name} has no weights, so put your checkpoint's name in its place."
    yield from (f"Doubt: {doubt}." for doubt in sizing.demand.doubts.values())


def _load_text(load: float, demand: Demand) -> str:
    if not demand.is_rate:
        return format_count(int(load), "client")
    figure = f"{load:.3g}" if load < 100 else f"{load:,.0f}"
    return f"{figure} {'chats' if demand.workload.turns > 1 else 'requests'} a second"


def _fields(fields: Mapping[str, str], indent: str) -> str:
    return "\n".join(f"{indent}{name:<10}{text}" for name, text in fields.items() if text)
