"""Probes of a server's start-up, its longest gap, its memory, and the cost of a long context."""

import asyncio
import contextlib
import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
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
from slipstream_bench.results.records import LoadResult
from slipstream_bench.targets import servers
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.contract import Limits
from slipstream_engine.errors import SetupError

_USUAL_GAPS, LONG_PROMPT = 32, 2000
LONG_CONTEXT, SHORT_CONTEXT = 65_536, 2048
# The model is so small that any cost which grows with the context stands out.
_SMALL_MODEL = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2 * LONG_CONTEXT,
}


def _start_seconds(engine: EngineSpec, environment: Mapping[str, str] = {}) -> float:
    start = time.monotonic()
    with servers.started(engine.launch(environment), engine.label):
        return time.monotonic() - start


def cold_start(engine: EngineSpec) -> float:
    with tempfile.TemporaryDirectory() as empty:  # HF_HOME stays, so nothing is downloaded again.
        caches = {"XDG_CACHE_HOME": empty, "JAX_COMPILATION_CACHE_DIR": f"{empty}/jax"}
        return _start_seconds(engine, caches | {"HF_HOME": HF_HOME})


def warm_start(engine: EngineSpec) -> float:
    _start_seconds(engine)
    return _start_seconds(engine)


def longest_gap(engine: EngineSpec) -> float:
    async def run(url: str) -> float:
        async with grpc_client.connect(url, Workload(), None) as client:
            await client.describe(None)
            prompt = random.Random(0).choices(range(engine.config.vocab_size), k=LONG_PROMPT)
            stream = Stream()
            running = asyncio.create_task(
                client.send([LoadMessage("user", prompt[-128:])], LONG_PROMPT // 2, stream)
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


def spare_memory(engine: EngineSpec) -> float:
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


def long_prompt_growth(engine: EngineSpec) -> float:
    def spare(length: int) -> float:
        with _small_model(engine, length + 1):
            pass  # Fill the compile cache, since a process that compiles uses more memory.
        with _small_model(engine, length + 1) as target:
            return _spare_mb(_run(target, num_prompts=1, input_len=length, output_len=1))

    return spare(LONG_CONTEXT) - spare(SHORT_CONTEXT)


def long_context_slowdown(engine: EngineSpec) -> float:
    def seconds(target: Target) -> float:
        return _run(target, num_prompts=4, max_concurrency=1).duration

    with _small_model(engine, SHORT_CONTEXT) as short, _small_model(engine, LONG_CONTEXT) as long:
        return statistics.median(seconds(long) / seconds(short) for _ in range(5))
