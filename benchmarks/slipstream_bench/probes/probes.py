"""Probes: single figures, such as the host's cost or start-up time, that each have a target."""

import asyncio
import contextlib
import json
import logging
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import uvloop
from huggingface_hub.constants import HF_HOME

from slipstream_bench.load import grpc_client
from slipstream_bench.load.client import LoadMessage, Stream
from slipstream_bench.load.generator import Target
from slipstream_bench.load.workload import Workload
from slipstream_bench.measures.load import measure_in_full
from slipstream_bench.probes import rollouts
from slipstream_bench.probes.growth import overload_loss, tenfold_cost
from slipstream_bench.probes.lora_soak import lora_soak
from slipstream_bench.probes.priority import urgent_wait
from slipstream_bench.probes.refusals import slowest_refusal
from slipstream_bench.probes.run_batch import run_batch_loss
from slipstream_bench.probes.soak import soak
from slipstream_bench.probes.unread import unread_memory
from slipstream_bench.projection.host_costs import event_seconds, loop_seconds
from slipstream_bench.recipes.schema import ProbeName
from slipstream_bench.results.records import LoadResult, ProbeResult
from slipstream_bench.targets import servers
from slipstream_bench.targets.engines import EngineSpec
from slipstream_bench.targets.mock_executor import limits_with
from slipstream_engine.contract import Limits
from slipstream_engine.errors import SetupError

log = logging.getLogger(__name__)

_SEQUENCES = 256
_USUAL_GAPS, _LONG_PROMPT = 32, 2000
_LONG_CONTEXT, _SHORT_CONTEXT = 65_536, 2048
# The model is so small that any cost which grows with the context stands out.
_SMALL_MODEL = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2 * _LONG_CONTEXT,
}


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


def _start_seconds(engine: EngineSpec, environment: Mapping[str, str] = {}) -> float:
    start = time.monotonic()
    with servers.started(engine.launch(environment), engine.label):
        return time.monotonic() - start


def _cold_start(engine: EngineSpec) -> float:
    with tempfile.TemporaryDirectory() as empty:  # HF_HOME stays, so nothing is downloaded again.
        caches = {"XDG_CACHE_HOME": empty, "JAX_COMPILATION_CACHE_DIR": f"{empty}/jax"}
        return _start_seconds(engine, caches | {"HF_HOME": HF_HOME})


def _warm_start(engine: EngineSpec) -> float:
    _start_seconds(engine)
    return _start_seconds(engine)


def _longest_gap(engine: EngineSpec) -> float:
    async def run(url: str) -> float:
        async with grpc_client.connect(url, Workload(), None) as client:
            await client.describe(None)
            prompt = random.Random(0).choices(range(engine.config.vocab_size), k=_LONG_PROMPT)
            stream = Stream()
            running = asyncio.create_task(
                client.send([LoadMessage("user", prompt[-128:])], _LONG_PROMPT // 2, stream)
            )
            while len(stream.arrivals) <= _USUAL_GAPS and not running.done():
                await asyncio.sleep(0.01)
            await client.send([LoadMessage("user", prompt)], 1, Stream())
            if running.done():
                running.result()
                raise SetupError("the stream ended before the long prompt did")
            running.cancel()
        gaps = np.diff(stream.arrivals)
        return float(gaps[_USUAL_GAPS:].max() / np.median(gaps[:_USUAL_GAPS]))

    # Over HTTP our server sends no chunk for a token without text, which would join two gaps.
    launch, address = engine.launch().with_grpc()
    with servers.started(launch, engine.label):
        return uvloop.run(run(address))


def _run(target: Target, **workload: Any) -> LoadResult:
    return measure_in_full(target, Workload(**workload).reseeded(time.time_ns()))


def _spare_mb(result: LoadResult) -> float:
    """Returns the peak memory, less the weights and the KV cache that this run's tokens fill."""
    facts, tokens = result.server, (result.total_input_tokens or 0) + result.total_output_tokens
    cache = facts["cache_bytes"] * min(1, tokens / msgspec.convert(facts, Limits).cache_tokens)
    return float((result.peak_memory_bytes - facts["weight_bytes"] - cache) / 1e6)


def _spare_memory(engine: EngineSpec) -> float:
    with servers.started(engine.launch(), engine.label) as target:
        # These prompts fill the largest step, and then decode as a batch.
        return _spare_mb(_run(target, num_prompts=16, input_len=192, output_len=32))


@contextlib.contextmanager
def _small_model(engine: EngineSpec, context: int) -> Iterator[Target]:
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "config.json")).write_text(json.dumps(_SMALL_MODEL))
        small = EngineSpec("the small model", str(config), engine.flags)
        launch = small.launch(load_format="dummy", max_model_len=context)
        with servers.started(launch, small.label) as target:
            yield target


def _long_prompt_growth(engine: EngineSpec) -> float:
    def spare(length: int) -> float:
        with _small_model(engine, length + 1):
            pass  # Fill the compile cache, since a process that compiles uses more memory.
        with _small_model(engine, length + 1) as target:
            return _spare_mb(_run(target, num_prompts=1, input_len=length, output_len=1))

    return spare(_LONG_CONTEXT) - spare(_SHORT_CONTEXT)


def _long_context_slowdown(engine: EngineSpec) -> float:
    def seconds(target: Target) -> float:
        return _run(target, num_prompts=4, max_concurrency=1).duration

    with _small_model(engine, _SHORT_CONTEXT) as short, _small_model(engine, _LONG_CONTEXT) as long:
        return statistics.median(seconds(long) / seconds(short) for _ in range(5))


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
    "cold_start_s": ("Time to ready with empty compile caches, s", _cold_start),
    "warm_start_s": ("Time to ready with warm ones, s", _warm_start),
    "longest_gap": (
        f"A stream's longest gap beside a prompt of {_LONG_PROMPT:,} tokens, in usual gaps",
        _longest_gap,
    ),
    "spare_memory_mb": ("Resident memory beyond weights and cache, MB", _spare_memory),
    "long_prompt_growth_mb": (
        f"Its growth from a context and prompt of {_SHORT_CONTEXT:,} to {_LONG_CONTEXT:,}, MB",
        _long_prompt_growth,
    ),
    "long_context_slowdown": (
        f"A short request's time at a context of {_LONG_CONTEXT:,} over {_SHORT_CONTEXT:,}",
        _long_context_slowdown,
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
