"""Turns a replica's capacity into a number of hosts, and chooses which such offers to show."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from slipstream_bench.sizing.capacity import Capacity
from slipstream_bench.sizing.demand import Demand
from slipstream_bench.sizing.quality import perplexity_rise
from slipstream_engine.planning.hardware import Hardware

_CHEAPEST = 3
_SMALL_LOSS = 1  # A rise of perplexity, in percent.


class Offer(NamedTuple):
    capacity: Capacity
    host: Hardware
    hosts: int
    cost: float  # For an hour.
    replica_load: float  # The load of its busiest replica, with the headroom.
    max_load: float  # The load that all its replicas carry together.

    @property
    def replicas(self) -> int:
        """The number of replicas on each host."""
        return self.host.chips // self.capacity.candidate.chips

    @property
    def loss(self) -> float:
        return perplexity_rise(*self.capacity.candidate.precision)

    @property
    def kind(self) -> tuple[object, ...]:
        """Offers of one kind are too alike to show more than one."""
        candidate = self.capacity.candidate
        return self.host.generation, candidate.chips, candidate.precision


def offers_of(
    capacity: Capacity, each: float, demand: Demand, prices: Mapping[str, float]
) -> list[Offer]:
    """Returns an offer for each kind of host, given that a replica carries the load `each`."""
    found = []
    for host in capacity.candidate.hosts if each else ():
        replicas = host.chips // capacity.candidate.chips
        # The rounding keeps a load that has just been tried from asking for one host more.
        hosts = max(1, math.ceil(round(demand.peak / (each * replicas), 9)))
        share = demand.peak / (hosts * replicas)
        cost = round(hosts * host.chips * prices[host.generation], 9)
        share = share if demand.is_rate else math.ceil(share)
        found.append(Offer(capacity, host, hosts, cost, share, each * hosts * replicas))
    return found


def without_needless(offers: Sequence[Offer]) -> list[Offer]:
    """Drops an offer if an earlier one is no worse in quality, number of hosts and load."""

    def beats(other: Offer, offer: Offer) -> bool:
        return (
            other.loss <= offer.loss
            and other.hosts <= offer.hosts
            and other.max_load >= offer.max_load
        )

    return [x for at, x in enumerate(offers) if not any(beats(y, x) for y in offers[:at])]


def shortlist(offers: Iterable[Offer]) -> list[Offer]:
    """Keeps the cheapest few, and the cheapest with a small loss, with none, and on one host.
    A large loss of quality is offered only where it saves money."""
    ranked = sorted(offers, key=lambda x: (x.cost, x.loss, x.hosts, -x.max_load))
    fair = min((x.cost for x in ranked if x.loss < _SMALL_LOSS), default=math.inf)
    ranked = [x for x in ranked if x.loss < _SMALL_LOSS or x.cost < fair]
    first_of_kind: dict[object, Offer] = {}
    for offer in ranked:
        first_of_kind.setdefault(offer.kind, offer)
    chosen = list(first_of_kind.values())[:_CHEAPEST]
    criteria: tuple[Callable[[Offer], bool], ...] = (
        lambda x: x.loss < _SMALL_LOSS,
        lambda x: x.loss == 0,
        lambda x: x.hosts == 1,
    )
    chosen += [found for test in criteria if (found := next(filter(test, ranked), None))]
    return [offer for offer in ranked if offer in chosen]
