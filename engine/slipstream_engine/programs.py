"""The device programs: `forward` for each token bucket, and `sample` for each row bucket.

Only those two sizes are shapes. Context lengths and request options are data. The programs are
lowered from types alone, and compiled ahead of time, so a step cannot cause a compile.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.stages import Compiled, Lowered

from slipstream_engine import batch, host, sampling
from slipstream_engine.contract import LAST_SAMPLED, Limits
from slipstream_engine.devices import AXIS
from slipstream_engine.kernels.interface import Matrix
from slipstream_engine.model import ArrayType, Model
from slipstream_engine.models import decoder
from slipstream_engine.progress import with_progress

Cache = tuple[jax.Array, ...]

_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec(AXIS)
_MAX_COMPILES_AT_ONCE = 8  # Each takes host memory.


def buckets(largest: int) -> list[int]:
    """The padded sizes for counts up to `largest`: powers of two, then itself."""
    return [1 << power for power in range((largest - 1).bit_length())] + [largest]


def compile_all(model: Model, limits: Limits) -> tuple[dict[int, Compiled], dict[int, Compiled]]:
    """The forward and the sample programs, each by bucket, smallest first."""
    tokens, rows = buckets(limits.max_step_tokens), buckets(limits.max_step_rows)
    jobs = [partial(lower_forward, model, limits, size) for size in tokens]
    jobs += [partial(lower_sample, model, limits, size) for size in rows]
    # The compiler lets go of the GIL, and leaves cores idle for much of each program.
    pool = ThreadPoolExecutor(min(host.usable_cores(), _MAX_COMPILES_AT_ONCE))
    try:
        futures = [pool.submit(lambda lower: lower().compile(), job) for job in jobs]
        done = [future.result() for future in with_progress(futures, "Compiling programs")]
    finally:
        pool.shutdown(cancel_futures=True)
    return dict(zip(tokens, done, strict=False)), dict(zip(rows, done[len(tokens) :], strict=True))


def last_tokens_type(model: Model, limits: Limits) -> ArrayType:
    """Each slot's last sampled token, which stays on the device for the next step."""
    return model.whole((limits.max_sequences,), np.int32)


def new_cache(model: Model, limits: Limits) -> Cache:
    layers = model.cache_types(limits.page_size, limits.page_count)
    shape, dtype = layers[0].sharding.shard_shape(layers[0].shape), layers[0].dtype
    allocate = _lower(model, lambda: model.kernels.allocate(shape, dtype), (), _SPLIT).compile()
    return tuple(allocate() for _ in layers)


def lower_forward(model: Model, limits: Limits, tokens: int) -> Lowered:
    def forward(
        weights: decoder.Weights[Matrix, jax.Array],
        cache: Cache,
        last_tokens: jax.Array,
        packed: jax.Array,
    ) -> tuple[jax.Array, Cache]:
        inputs = batch.unpack_forward(packed, limits, tokens)
        ids = jnp.where(inputs.tokens == LAST_SAMPLED, last_tokens[inputs.slots], inputs.tokens)
        hidden, cache = decoder.hidden_states(
            model.config, model.kernels, weights, cache, ids, inputs.spans
        )
        # One shape whatever the bucket, so that the two kinds of program add and do not multiply.
        return hidden[inputs.row_tokens].astype(jnp.float32), cache  # [max rows, width]

    arguments = (
        model.weight_types(),
        model.cache_types(limits.page_size, limits.page_count),
        last_tokens_type(model, limits),
        _packed_type(model, batch.forward_shapes(limits, tokens)),
    )
    return _lower(model, forward, arguments, (_WHOLE, _SPLIT), donate=(1,))


def lower_sample(model: Model, limits: Limits, rows: int) -> Lowered:
    def sample(
        head: decoder.Head, hidden: jax.Array, last_tokens: jax.Array, packed: jax.Array
    ) -> tuple[sampling.Sampled, jax.Array]:
        inputs = batch.unpack_sample(packed, rows)
        logits = decoder.logits(model.config, model.kernels, head, hidden[:rows], inputs.live_rows)
        sampled = sampling.sample(logits, inputs.options)
        return sampled, last_tokens.at[inputs.slots].set(sampled.tokens, mode="drop")

    arguments = (
        *_head_and_hidden_types(model, limits),
        last_tokens_type(model, limits),
        _packed_type(model, batch.sample_shapes(rows)),
    )
    return _lower(model, sample, arguments, _WHOLE)


def lower_logits(model: Model, limits: Limits) -> Lowered:
    """The whole logits of every row. Serving never needs them; measuring quality does."""

    def logits(head: decoder.Head, hidden: jax.Array) -> jax.Array:
        return decoder.logits(model.config, model.kernels, head, hidden, jnp.int32(len(hidden)))

    return _lower(model, logits, _head_and_hidden_types(model, limits), PartitionSpec(None, AXIS))


def _head_and_hidden_types(model: Model, limits: Limits) -> tuple[decoder.Head, ArrayType]:
    hidden = model.whole((limits.max_step_rows, model.config.width), np.float32)
    return decoder.head_of(model.weight_types()), hidden


def _packed_type(model: Model, shapes: batch.Shapes) -> ArrayType:
    return model.whole((batch.packed_size(shapes),), np.int32)


def _lower(
    model: Model,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    out_specs: Any,
    donate: tuple[int, ...] = (),
) -> Lowered:
    in_specs = jax.tree.map(lambda array: array.sharding.spec, arguments)
    # Custom calls carry no record of which shards they vary over, so JAX cannot check it.
    sharded = jax.shard_map(
        function, mesh=model.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    return jax.jit(sharded, donate_argnums=donate).lower(*arguments)
