"""Closed-form bounds on a replica: the highest load that it can carry, and its least latencies."""

import bisect
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from slipstream_bench.load.workload import Latency
from slipstream_bench.measures.sweep import ATTAINMENT
from slipstream_bench.sizing.demand import Demand
from slipstream_engine.contract import Limits, Sampling
from slipstream_engine.planning.cost_model import CostModel
from slipstream_engine.planning.steady_state import SteadyState

_BUSIEST = 0.9  # At a higher utilisation, random arrivals build very long queues.


class Bounds(NamedTuple):
    load: float  # Chats a second, or clients. It is 0 if a request alone breaks a limit.
    sequences: int  # How many run at once at that load.
    chats_per_second: float  # At that load.
    alone_ms: Mapping[Latency, float]  # The latencies of a slow request on an idle replica.


def bounds_of(costs: CostModel, limits: Limits, demand: Demand, sampling: Sampling) -> Bounds:
    state = SteadyState(costs, limits, demand.requests, sampling, demand.acceptance)
    goodput = demand.workload.goodput
    outputs = np.array([request.output for request in demand.requests])  # [requests]
    first, each = 1000 * np.array(list(map(state.alone, demand.requests))).T  # [requests]

    def slow(figures: np.ndarray) -> float:
        return float(np.quantile(figures, ATTAINMENT, method="lower"))

    alone: dict[Latency, float] = {
        "ttft": slow(first),
        "tpot": slow(each * (outputs > 1)),
        "e2el": slow(first + each * (outputs - 1)),
    }

    def is_too_slow(sequences: int) -> bool:
        step = 1000 * state.at(sequences).step_seconds
        least = {"tpot": step * (slow(outputs) > 1), "e2el": step * slow(outputs)}
        return any(least.get(name, 0) > limit for name, limit in goodput.items())

    most = state.most_sequences
    sequences = max(1, bisect.bisect_left(range(1, most + 1), True, key=is_too_slow))
    rate = state.at(sequences).requests_per_second / demand.requests_per_chat
    if worst_limit(alone, goodput)[0] > 1:
        return Bounds(0, sequences, rate, alone)
    highest = _BUSIEST * state.fastest().requests_per_second / demand.requests_per_chat
    return Bounds(min(rate, highest) if demand.is_rate else sequences, sequences, rate, alone)


def worst_limit(
    latencies_ms: Mapping[Latency, float], limits: Mapping[Latency, float]
) -> tuple[float, Latency]:
    """Returns the highest ratio of a latency to its limit, and that latency's name."""
    ratios = [(latencies_ms.get(name, 0) / limit, name) for name, limit in limits.items()]
    return max(ratios) if ratios else (0, "ttft")
