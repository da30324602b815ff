"""Times one layer's attention alone, which compiles in a fraction of a start's time."""

import statistics
import time
from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import PartitionSpec

from slipstream_bench.measures.steps.shapes import exceeded_limit, plan_of
from slipstream_bench.results.records import StepShape
from slipstream_engine.contract import Limits, Sampling
from slipstream_engine.errors import SetupError
from slipstream_engine.kernels.interface import Pages, Scoring
from slipstream_engine.models.cache_groups import cache_layout
from slipstream_engine.models.rope import rotation_at
from slipstream_engine.platform.devices import AXIS
from slipstream_engine.runtime import batch, compilation, programs
from slipstream_engine.weights import sharding
from slipstream_engine.weights.model import Model

_ROUNDS = 3
_CALLS = 8  # The calls are dispatched together, so that the host's time overlaps the device's.


def attention_seconds(
    model: Model, limits: Limits, shapes: Mapping[str, StepShape]
) -> dict[str, float]:
    """Times each shape in the first layer with attention. All use the program of the largest, so
    only one is compiled."""
    for name, shape in shapes.items():
        if exceeded_limit(shape, limits):  # The kernel would read beyond the cache.
            raise SetupError(f"this model has no room for {name}")
    config, layer = model.config, model.config.softmax_attention[0]
    array, group = cache_layout(config, limits.windows).places[config.attention.index(layer)]
    tokens = max(shape.sequences * shape.tokens for shape in shapes.values())
    scoring = Scoring(window=layer.window, soft_cap=config.score_cap)

    def attend(
        pages: Pages, qkv: jax.Array, packed: jax.Array, whole_table: jax.Array
    ) -> tuple[jax.Array, Pages]:
        inputs = batch.unpack_forward(packed, whole_table, limits, tokens)
        rotation = rotation_at(layer, inputs.spans[0].positions, inputs.is_long)
        return model.kernels.attend(qkv, rotation, pages, inputs.spans[group], scoring)

    width = (config.heads + 2 * sharding.kv_heads_per_shard(layer, 1)) * layer.head_size
    types = (
        model.replicated((tokens, width), model.dtype),
        model.replicated((batch.packed_size(batch.forward_shapes(limits, tokens)),), np.int32),
        programs.whole_table_type(model, limits),
    )
    cache = model.cache_types(limits)[array]
    out_specs = (PartitionSpec(), PartitionSpec(AXIS))
    with compilation.as_program_errors(model, running=False):
        program = programs.lower(model, attend, (cache, *types), out_specs, donate=(0,)).compile()
    qkv = np.random.default_rng(0).standard_normal((tokens, width)).astype(model.dtype)
    seconds = {}
    with compilation.as_program_errors(model, running=True):
        pages = programs.allocator(model, model.cache_types(limits))()[array]
        for name, shape in shapes.items():
            packed, table = batch.pack_forward(plan_of(shape, limits, Sampling()), limits, tokens)
            arrays = qkv, packed, np.zeros(types[2].shape, np.int32) if table is None else table
            inputs, times = jax.device_put(arrays, types[0].sharding), []
            for calls in (1, *[_CALLS] * _ROUNDS):  # The first call loads the program.
                start = time.perf_counter()
                for _ in range(calls):
                    mixed, pages = program(pages, *inputs)
                jax.block_until_ready((mixed, pages))
                times.append((time.perf_counter() - start) / calls)
            seconds[name] = statistics.median(times[1:])
    return seconds
