"""Probes: single figures, such as the host's cost or start-up time, that each have a target."""

import logging
from collections.abc import Callable, Iterator, Mapping

from slipstream_bench.probes import rollouts, server
from slipstream_bench.probes.growth import overload_loss, tenfold_cost
from slipstream_bench.probes.lora_soak import lora_soak
from slipstream_bench.probes.priority import urgent_wait
from slipstream_bench.probes.refusals import slowest_refusal
from slipstream_bench.probes.run_batch import run_batch_loss
from slipstream_bench.probes.server import LONG_CONTEXT, LONG_PROMPT, SHORT_CONTEXT
from slipstream_bench.probes.soak import soak
from slipstream_bench.probes.unread import unread_memory
from slipstream_bench.projection.host_costs import event_seconds, loop_seconds
from slipstream_bench.recipes.schema import ProbeName
from slipstream_bench.results.records import ProbeResult
from slipstream_bench.targets.engines import EngineSpec
from slipstream_bench.targets.mock_executor import limits_with

log = logging.getLogger(__name__)

_SEQUENCES = 256


def run_probes(
    engine: EngineSpec, targets: Mapping[ProbeName, float], rounds: int
) -> Iterator[ProbeResult]:
    for name, at_most in targets.items():
        meaning, probe = _PROBES[name]
        values, details = [], dict[str, float]()
        try:
            for _ in range(rounds):
                found = probe(engine)
                value, details = found if isinstance(found, tuple) else (found, {})
                values.append(value)
                log.info("%s: %.4g", meaning, values[-1])
        finally:  # After an interrupt or an error, the rounds that finished are kept.
            if values:
                yield ProbeResult(
                    label=engine.label,
                    model_id=engine.public_name,
                    name=name,
                    meaning=meaning,
                    values=tuple(values),
                    at_most=at_most,
                    details=details,
                )


_PROBES: dict[
    ProbeName, tuple[str, Callable[[EngineSpec], float | tuple[float, dict[str, float]]]]
] = {
    "loop_ms": (
        f"Scheduling and input preparation for a step of {_SEQUENCES} sequences, ms",
        lambda _: 1e3 * loop_seconds(limits_with(_SEQUENCES), _SEQUENCES),
    ),
    "http_token_us": (
        "The front end's CPU time for a token over HTTP, µs",
        lambda _: 1e6 * event_seconds(),
    ),
    "grpc_token_us": (
        "The front end's CPU time for a token over gRPC, µs",
        lambda _: 1e6 * event_seconds(over_grpc=True),
    ),
    "cold_start_s": ("Time to ready with empty compile caches, s", server.cold_start),
    "warm_start_s": ("Time to ready with warm ones, s", server.warm_start),
    "longest_gap": (
        f"A stream's longest gap beside a prompt of {LONG_PROMPT:,} tokens, in usual gaps",
        server.longest_gap,
    ),
    "spare_memory_mb": ("Resident memory beyond weights and cache, MB", server.spare_memory),
    "long_prompt_growth_mb": (
        f"Its growth from a context and prompt of {SHORT_CONTEXT:,} to {LONG_CONTEXT:,}, MB",
        server.long_prompt_growth,
    ),
    "long_context_slowdown": (
        f"A short request's time at a context of {LONG_CONTEXT:,} over {SHORT_CONTEXT:,}",
        server.long_context_slowdown,
    ),
    "refusal_s": ("The slowest refusal of input past a limit, s", slowest_refusal),
    "tenfold_cost": ("The host's CPU time for ten times the input, over the usual", tenfold_cost),
    "overload_loss": ("Throughput lost at twice the capacity, %", overload_loss),
    "unread_memory_mb": ("Memory held by 100 clients that never read, MB", unread_memory),
    "soak_faults": ("Faults in a soak", soak),
    "lora_soak_faults": ("Faults in a soak of 100 adapters over 4 slots", lora_soak),
    "update_time": (
        "An update's time, over that of a new LLM with warm caches",
        rollouts.alone(rollouts.update_time),
    ),
    "update_peak": (
        "An update's peak memory beyond the model, in its largest tensors",
        rollouts.alone(rollouts.update_peak),
    ),
    "update_growth_mb": (
        f"Memory's growth over {rollouts.UPDATES} updates, each with a sleep, MB",
        rollouts.alone(rollouts.update_growth),
    ),
    "scoring_ratio": (
        f"Time to score {rollouts.CHOICES} choices after {rollouts.CONTEXT:,} tokens, over one's",
        rollouts.alone(rollouts.scoring_ratio),
    ),
    "in_process_loss": (
        "The batch workload's throughput lost in the caller's process, %",
        rollouts.alone(rollouts.in_process_loss),
    ),
    "urgent_wait": (
        "An urgent request's time to first token under load, over that without priority",
        urgent_wait,
    ),
    "run_batch_loss": ("The LLM class's throughput lost by run-batch, %", run_batch_loss),
}
