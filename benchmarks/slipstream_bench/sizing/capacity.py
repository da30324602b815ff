"""Searches for the highest load that one replica carries, by running the real scheduler.

Each replica is taken to get an equal, random share of the load. The router does better than that
within a host, so the figures are conservative.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, get_args

import msgspec

from slipstream_bench.load.workload import Latency
from slipstream_bench.measures.sweep import ATTAINMENT
from slipstream_bench.projection.adapters import fetch_for
from slipstream_bench.projection.project import latencies_of
from slipstream_bench.projection.simulation import Deployment, Timing, simulate
from slipstream_bench.results.records import HostCosts
from slipstream_bench.sizing.candidates import Candidate
from slipstream_bench.sizing.demand import Demand
from slipstream_server.config.options import default_front_ends

_NEAR_ENOUGH = 1.05  # The search ends when a failed load is within this factor of a passed one.
_IDLE_SEQUENCES = 0.02  # With this few running on average, a lower rate changes nothing.
_GROWING_QUEUE = 0.02  # A queue counts as growing if each second adds this much wait.
# A trial has this many chats for each one in flight, unless that would take too long.
_CHATS_EACH, _LEAST_CHATS_EACH = 16, 4
_CHATS, _LEAST_CHATS, _OUTPUT_TOKENS = 800, 100, 400_000


class Trial(NamedTuple):
    passed: bool
    p99_ms: dict[Latency, float]
    output_throughput: float


class Capacity:
    """A load is that of one replica, in chats a second or in clients."""

    def __init__(self, candidate: Candidate, demand: Demand) -> None:
        self.candidate, self._demand = candidate, demand
        self.trials: dict[float, Trial] = {}
        bounds = candidate.bounds
        self._seconds_per_chat = bounds.sequences / bounds.chats_per_second
        self._lowest = _IDLE_SEQUENCES / self._seconds_per_chat if demand.is_rate else 1

    @property
    def proven(self) -> float:
        """The highest load that passed below every one that failed, or 0."""
        return max((x for x, y in self.trials.items() if y.passed and x < self._failed), default=0)

    @property
    def possible(self) -> float:
        """The highest load that may yet pass, or 0."""
        if self._failed <= self._lowest:
            return 0
        if self._failed <= _NEAR_ENOUGH * self.proven:
            return self.proven
        below = self._failed * 0.99 if self._demand.is_rate else self._failed - 1
        return min(self.candidate.bounds.load, below)

    def broke(self, name: Latency) -> bool:
        limit = self._demand.workload.goodput.get(name, math.inf)
        return any(trial.p99_ms.get(name, 0) > limit for trial in self.trials.values())

    def next_towards(self, needed: float) -> float | None:
        """Returns the next load to try, until `needed` has passed or is no longer possible."""
        needed = max(needed, self._lowest)
        if needed in self.trials:
            return None
        if not self.proven:
            return self._whole(min(needed, self.possible * 0.85 ** len(self.trials)))
        return needed if needed <= self.proven else min(needed, self._between())

    def next_for_headroom(self) -> float | None:
        if self.possible <= _NEAR_ENOUGH * self.proven:
            return None
        return self.possible if self._failed == math.inf else self._between()

    def nearest(self, load: float) -> Trial:
        """Returns the trial at the lowest load that is at least this one."""
        return self.trials[min(x for x in self.trials if x >= load)]

    def run(self, load: float, host: HostCosts) -> None:
        demand, candidate = self._demand, self.candidate
        under_way = load * self._seconds_per_chat if demand.is_rate else load
        affordable = _OUTPUT_TOKENS / demand.output_per_chat
        wanted = min(max(_CHATS, _CHATS_EACH * under_way), affordable)
        count = math.ceil(max(wanted, _LEAST_CHATS_EACH * under_way, _LEAST_CHATS))
        deployment = Deployment(
            replicas=1,
            limits=candidate.limits,
            host=host,
            price=candidate.costs.step,
            prefix_caching=demand.prefix_caching,
            default_sampling=candidate.engine.default_sampling,
            acceptance=demand.acceptance,
            fetch_adapter=fetch_for(demand.workload, candidate.costs),
        )
        clients = None if demand.is_rate else int(load)
        workload = msgspec.structs.replace(demand.workload, max_concurrency=clients)
        chats = demand.arrivals(count, load, self._seconds_per_chat)
        run = simulate(deployment, workload, [*demand.warm_up, *chats])
        timings = [timing for timing in run.timings if timing.sent >= chats[0].due]
        good = sum(timing.keeps(workload.goodput) for timing in timings)
        if demand.is_rate:
            speed = load * demand.output_per_chat
        else:  # By Little's law, which leaves out the run's start and end.
            tokens = run.output_tokens - len(demand.warm_up)
            speed = load * tokens / sum(timing.e2el for timing in timings)
        requests = speed / demand.output_per_chat * demand.requests_per_chat
        largest = candidate.hosts[-1].chips
        front_ends = default_front_ends(largest) * candidate.chips / largest
        keeps_up = host.front_end(requests, speed) <= front_ends and not (
            demand.is_rate and _queue_grows(timings)
        )
        figures = latencies_of(timings)
        keys = {name: f"p99_{name}_ms" for name in get_args(Latency)}
        p99_ms = {name: figures[key] for name, key in keys.items() if key in figures}
        self.trials[load] = Trial(keeps_up and good >= ATTAINMENT * len(timings), p99_ms, speed)

    @property
    def _failed(self) -> float:
        return min((x for x, trial in self.trials.items() if not trial.passed), default=math.inf)

    def _between(self) -> float:
        return self._whole(math.sqrt(self.proven * self.possible))

    def _whole(self, load: float) -> float:
        return max(self._lowest, load if self._demand.is_rate else math.ceil(load))


def _queue_grows(timings: Sequence[Timing]) -> bool:
    """Compares the waits of the second quarter of the requests with those of the last."""
    ordered, quarter = sorted(timings, key=lambda timing: timing.sent), len(timings) // 4
    early, late = ordered[quarter : 2 * quarter], ordered[-quarter:]

    def rise(name: str) -> float:
        before, after = (statistics.median(getattr(x, name) for x in y) for y in (early, late))
        return float(after - before)

    return rise("ttft") > _GROWING_QUEUE * rise("sent")
