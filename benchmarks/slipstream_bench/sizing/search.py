"""Simulates the candidates that may still be cheapest, until the cheapest are confirmed.

The closed form gives each candidate the most that it could carry, so most are never simulated.
"""

import logging
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple, NoReturn

from slipstream_bench.load.workload import Latency, Workload
from slipstream_bench.projection.answers import check_acceptance
from slipstream_bench.projection.dispatch import CallShape
from slipstream_bench.projection.host_costs import host_costs
from slipstream_bench.recipes.schema import as_words
from slipstream_bench.results.records import HostCosts
from slipstream_bench.sizing.bounds import worst_limit
from slipstream_bench.sizing.candidates import (
    Candidate,
    candidates,
    precisions,
    with_shorter_prefills,
)
from slipstream_bench.sizing.capacity import Capacity
from slipstream_bench.sizing.demand import Demand
from slipstream_bench.sizing.offers import Offer, offers_of, shortlist, without_needless
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.errors import SetupError
from slipstream_engine.planning.hardware import Hardware
from slipstream_engine.planning.plan import keep_off_devices

log = logging.getLogger(__name__)

# The search for cheaper offers stops at the first, and the search for headroom at the second.
_SEARCH_SECONDS, _ALL_SECONDS = 80, 95
_LEAST_CONTEXT = 2048
_possible, _proven = attrgetter("possible"), attrgetter("proven")


class Sizing(NamedTuple):
    demand: Demand
    offers: list[Offer]
    chosen_context: int | None  # Set if the search chose a shorter context than the model's.
    is_complete: bool  # The search had time to rule out every cheaper offer.


def find_offers(
    engine: EngineSpec,
    hardware: Sequence[Hardware],
    workload: Workload,
    prices: Mapping[str, float],
    headroom: float,
    acceptance: float | None = None,
) -> Sizing:
    """`prices` holds the price of a chip-hour for each generation."""
    start = time.monotonic()
    check_acceptance(bool(engine.options.speculative_config), acceptance)
    keep_off_devices()
    config, caching = engine.config, engine.flags.get("enable_prefix_caching", True)
    room = engine.options.max_model_len or config.max_positions
    demand = Demand.of(workload, config.vocab_size, room, caching, headroom, acceptance)
    context = _context(engine, demand)
    engine = engine.with_flags(max_model_len=context)
    log.info("Pricing layouts")
    found = list(candidates(engine, hardware, demand)) or _refuse_to_fit(engine, hardware)
    capacities = [Capacity(candidate, demand) for candidate in found]

    def best(each: Callable[[Capacity], float]) -> list[Offer]:
        return shortlist(x for y in capacities for x in offers_of(y, each(y), demand, prices))

    def run_one(jobs: Sequence[tuple[Capacity, float | None]]) -> bool:
        """Runs the least-tried candidate first, so that each has an answer if time runs out."""
        for capacity, load in sorted(jobs, key=lambda job: len(job[0].trials)):
            if load:
                had_stalled = capacity.broke("tpot")
                capacity.run(load, _host_costs(capacity.candidate, found))
                _log_trial(capacity, load, demand)
                if capacity.broke("tpot") and not had_stalled:
                    others = with_shorter_prefills(capacity.candidate, demand)
                    capacities.extend(Capacity(other, demand) for other in others)
                return True
        return False

    is_complete = True
    while run_one([(x.capacity, x.capacity.next_towards(x.replica_load)) for x in best(_possible)]):
        if time.monotonic() > start + _SEARCH_SECONDS and best(_proven):
            is_complete = False
            break
    if not best(_proven):
        raise SetupError(_nearest_miss(capacities, demand))
    while time.monotonic() < start + _ALL_SECONDS:
        if not run_one([(x.capacity, x.capacity.next_for_headroom()) for x in best(_proven)]):
            break
    offers = without_needless(best(_proven))
    return Sizing(demand, offers, context if context < room else None, is_complete)


def _context(engine: EngineSpec, demand: Demand) -> int:
    """Without --max-model-len, the context just fits the workload, which lets more layouts fit."""
    given, trained = engine.options.max_model_len, engine.config.max_positions
    if demand.longest > (given or trained):
        limit = f"--max-model-len {given}" if given else f"the model's {trained} positions"
        raise SetupError(f"a request of {demand.longest} tokens with its answer exceeds {limit}")
    return given or min(trained, max(_LEAST_CONTEXT, 1 << (demand.longest - 1).bit_length()))


def _host_costs(candidate: Candidate, found: Sequence[Candidate]) -> HostCosts:
    """Measuring takes seconds, so all replicas of one size use the costs of the heaviest."""
    alike = [x for x in found if x.chips == candidate.chips]
    calls = [CallShape.of(x.costs.work, x.hosts[0]) for x in alike]
    drafts = [CallShape.of(x.costs.draft.work, x.hosts[0]) for x in alike if x.costs.draft]
    return host_costs(found[0].limits, max(calls), max(drafts, default=None))


def _log_trial(capacity: Capacity, load: float, demand: Demand) -> None:
    unit = "requests a second" if demand.is_rate else "clients"
    verdict = "kept the limits" if capacity.trials[load].passed else "fell short"
    log.info("Simulated %s at %.3g %s: it %s", _name(capacity.candidate), load, unit, verdict)


def _name(candidate: Candidate) -> str:
    searched = ("tensor_parallel_size", "quantization", "kv_cache_dtype", "max_num_seqs")
    flags = candidate.engine.flags
    shown = {x: flags[x] for x in (*searched, "max_prefill_beside_decodes") if x in flags}
    return f"a {candidate.costs.generation} replica with {shlex.join(as_words(shown))}"


def _refuse_to_fit(engine: EngineSpec, hardware: Sequence[Hardware]) -> NoReturn:
    """Raises the planner's own error, which names the cause and what would fit."""
    largest = max(hardware, key=lambda host: host.chips * host.memory_bytes)
    names = ", ".join(host.name for host in hardware)
    try:
        engine.with_flags(**precisions(engine)[-1]).layout_on(largest)
    except SetupError as error:
        raise SetupError(
            f"no layout of {engine.public_name} fits {names}, even at its smallest: {error}"
        ) from error
    raise SetupError(f"no layout of {engine.public_name} with these flags uses all of {names}")


def _nearest_miss(capacities: Sequence[Capacity], demand: Demand) -> str:
    limits = demand.workload.goodput

    def least(capacity: Capacity) -> Mapping[Latency, float]:
        trials = capacity.trials
        return trials[min(trials)].p99_ms if trials else capacity.candidate.bounds.alone_ms

    nearest = min(capacities, key=lambda x: worst_limit(least(x), limits))
    ratio, name = worst_limit(least(nearest), limits)
    where = f"nearest is {_name(nearest.candidate)}, on {nearest.candidate.hosts[0].name}"
    if ratio <= 1:
        return f"nothing keeps up with even the least share of this load; {where}"
    return (
        f"nothing keeps the limit {name}:{limits[name]:g}, with any number of hosts; {where}, "
        f"which is projected at {least(nearest)[name]:,.1f} ms at the 99th percentile when idle"
    )
