"""The device programs: `forward` for each token bucket, and `sample` for each row bucket.

Only those two sizes are shapes. Context lengths and request options are data. The programs are
lowered from types alone, and compiled ahead of time, so a step cannot cause a compile.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.stages import Compiled, Lowered

from slipstream_engine import batch, host, sampling
from slipstream_engine.contract import LAST_SAMPLED, Limits
from slipstream_engine.devices import AXIS
from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.kernels.interface import Matrix, Pages
from slipstream_engine.model import ArrayType, Model
from slipstream_engine.models import decoder
from slipstream_engine.progress import with_progress

Cache = tuple[Pages, ...]

_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec(AXIS)
_MAX_COMPILES_AT_ONCE = 8  # Each takes host memory.
_TPU_OPTIONS: dict[str, Any] = {
    # Or each step would first copy the embedding into vector memory, to read a few rows of it.
    "xla_max_cross_program_prefetches": 0,
    # Layers share their code. The compiler would do that only when memory is short, and
    # otherwise makes twenty times as much, in several times as long.
    "xla_tpu_enable_deduplicated_calls": "ENABLED",
}


class Program(NamedTuple):
    kind: Literal["forward", "sample"]
    size: int  # The bucket: tokens or rows.


def start_up_programs(model: Model, limits: Limits) -> list[Program]:
    """Each kind's buckets are powers of two, and then its limit."""

    def buckets(largest: int) -> list[int]:
        powers = (1 << power for power in range((largest - 1).bit_length()))
        return [size for size in powers if size >= model.kernels.min_rows] + [largest]

    return [Program("forward", size) for size in buckets(limits.max_step_tokens)] + [
        Program("sample", size) for size in buckets(limits.max_step_rows)
    ]


def compile_programs(
    model: Model, limits: Limits, wanted: list[Program]
) -> dict[Program, Compiled]:
    def compile_one(program: Program) -> Compiled:
        lower = lower_forward if program.kind == "forward" else lower_sample
        return lower(model, limits, program.size).compile()

    # The compiler lets go of the GIL, and leaves cores idle for much of each program.
    pool = ThreadPoolExecutor(min(host.usable_cores(), _MAX_COMPILES_AT_ONCE))
    try:
        futures = [pool.submit(compile_one, program) for program in wanted]
        done = [future.result() for future in with_progress(futures, "Compiling programs")]
    except jax.errors.JaxRuntimeError as error:
        raise SetupError(f"the compiler refused a program: {first_line(error)}") from error
    finally:
        pool.shutdown(cancel_futures=True)
    return dict(zip(wanted, done, strict=True))


def last_tokens_type(model: Model, limits: Limits) -> ArrayType:
    """Each slot's last sampled token, which stays on the device for the next step."""
    return model.whole((limits.max_sequences,), np.int32)


def new_cache(model: Model, limits: Limits) -> Cache:
    layers = model.cache_types(limits.page_size, limits.page_count)

    def part(array: ArrayType) -> jax.Array:
        return model.kernels.allocate(array.sharding.shard_shape(array.shape), array.dtype)

    allocate = _lower(model, lambda: jax.tree.map(part, layers[0]), (), _SPLIT).compile()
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
            model.config, model.kernels, weights, cache, ids, inputs.spans, limits.max_model_len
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
    on_tpu = model.first_device.platform == "tpu"
    jitted = jax.jit(
        sharded, donate_argnums=donate, compiler_options=_TPU_OPTIONS if on_tpu else {}
    )
    # Pallas reads the chip's generation from the mesh in use.
    with jax.sharding.use_abstract_mesh(model.mesh.abstract_mesh):
        return jitted.lower(*arguments)
