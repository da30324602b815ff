"""The device programs: `forward` for each token bucket, and `sample` for each row bucket.

`sample_with_processors` replaces `sample` when a row has a logit bias, a penalty or a token mask.
`recount` sets a slot's token counts for penalties. `copy` copies a page, so that each of a
request's `n` choices can extend the prompt's last page. `load_adapter` writes one layer of a LoRA
adapter into its slot. An embedding model's `forward` pools each span, and no sampler follows it.

Only the buckets' sizes are shapes. Context lengths and request options are data. The programs are
lowered from types alone, and compiled ahead of time, so a step cannot cause a compile.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Compiled, Lowered

from slipstream_engine.contract import LAST_SAMPLED, Limits
from slipstream_engine.kernels.interface import Matrix
from slipstream_engine.models import decoder
from slipstream_engine.models.cache_groups import cache_layout
from slipstream_engine.models.decoder import Cache
from slipstream_engine.models.parameters import Weights
from slipstream_engine.models.pooling import pool_spans
from slipstream_engine.platform.devices import AXIS
from slipstream_engine.platform.jax_settings import default_settings
from slipstream_engine.runtime import batch, buckets, page_table
from slipstream_engine.sampling import processors, sampler
from slipstream_engine.sampling.records import Reporting, Sampled
from slipstream_engine.sampling.row_loop import row_by_row
from slipstream_engine.weights import adapters, sharding
from slipstream_engine.weights.model import ArrayType, Model

_REPLICATED, _SHARDED = PartitionSpec(), PartitionSpec(AXIS)
# The sampler is hundreds of small fusions. With these it compiles in two thirds of the time, and
# runs as fast. A lower level of optimization would slow top-k down.
_CPU_SAMPLER_OPTIONS = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


# The kind of `sample_with_processors`. It is a value in format 1 of `plan --json`, so it is fixed.
WITH_PROCESSORS: Final = "steer"


class Program(NamedTuple):
    kind: Literal["forward", "sample", "steer", "recount", "copy", "load_adapter"]
    size: int = 1  # The bucket: tokens or rows. For `load_adapter`, the stack of slots.


# Chooses among the start-up programs. A measurement that knows its step sizes compiles fewer.
ProgramFilter = Callable[[list[Program]], list[Program]]


def start_up_programs(model: Model, limits: Limits) -> list[Program]:
    tokens, rows, smallest = limits.max_step_tokens, limits.max_step_rows, model.kernels.min_rows
    on_tpu = model.platform == "tpu"
    forward = buckets.token_buckets(tokens, smallest, on_tpu)
    sample = buckets.row_buckets(rows, smallest, on_tpu)
    processed = buckets.processor_buckets(rows, smallest, on_tpu)
    if model.platform == "cpu":
        sample, processed = buckets.row_buckets(rows, buckets.LOOPED_ROWS, on_tpu), (rows,)
        if model.kernels.name != "reference":
            forward = buckets.sparse_token_buckets(tokens)
    return [
        *(Program("forward", size) for size in forward),
        *(Program("sample", size) for size in sample),
        *(Program(WITH_PROCESSORS, size) for size in processed),
        Program("recount"),
        Program("copy"),
        *(Program("load_adapter", x) for x in range(len(adapters.slot_types(model, limits.lora)))),
    ]


def smallest_and_largest(every: Iterable[Program]) -> list[Program]:
    """The first and the last bucket of each kind, of programs in start-up's order."""
    kinds = [list(alike) for _, alike in itertools.groupby(every, lambda each: each.kind)]
    return list(dict.fromkeys(kind[end] for kind in kinds for end in (0, -1)))


def lower_program(model: Model, limits: Limits, program: Program) -> Lowered:
    if program.kind in ("recount", "copy"):
        return (lower_copy if program.kind == "copy" else lower_recount)(model, limits)
    by_kind = {
        "forward": lower_forward,
        "sample": lower_sample,
        WITH_PROCESSORS: lower_sample_with_processors,
        "load_adapter": lower_load_adapter,
    }
    return by_kind[program.kind](model, limits, program.size)


def last_tokens_type(model: Model, limits: Limits) -> ArrayType:
    """Each slot's last sampled token, which stays on the device for the next step."""
    return model.replicated((limits.max_sequences,), np.int32)


def whole_table_type(model: Model, limits: Limits) -> ArrayType:
    return model.replicated(page_table.whole_shape(limits), np.int32)


def counts_type(model: Model, limits: Limits) -> ArrayType:
    """Each slot's token counts for penalties, as sampling/processors.py lays them out."""
    runs = sharding.vocab_per_shard(model.config, model.mesh.size) // sharding.VOCAB_UNIT
    return model.sharded((limits.max_sequences, runs, sharding.VOCAB_UNIT), np.uint16)


def biases_type(model: Model, rows: int) -> ArrayType:
    return _packed_type(model, batch.bias_shapes(rows))


def banned_type(model: Model, rows: int) -> ArrayType:
    words = model.mesh.size * sharding.vocab_per_shard(model.config, model.mesh.size) // 32
    by_vocab = NamedSharding(model.mesh, PartitionSpec(None, AXIS))
    return jax.ShapeDtypeStruct((rows, words), np.uint32, sharding=by_vocab)


def allocator(model: Model, each_types: Sequence[Any]) -> Callable[[], tuple[Any, ...]]:
    """A function that gives uninitialized arrays for each tree of types, and compiles nothing."""

    def part(array: ArrayType) -> jax.Array:
        return model.kernels.allocate(array.sharding.shard_shape(array.shape), array.dtype)

    @functools.cache
    def program(types: Any) -> Compiled:
        return lower(model, lambda: jax.tree.map(part, types), (), _SHARDED).compile()

    compiled = list(map(program, each_types))
    return lambda: tuple(each() for each in compiled)


def lower_forward(model: Model, limits: Limits, tokens: int) -> Lowered:
    def forward(
        weights: Weights[Matrix, jax.Array],
        cache: Cache,
        last_tokens: jax.Array,
        packed: jax.Array,
        whole_table: jax.Array,
        *adapter_slots: adapters.LayerSlots,
    ) -> tuple[jax.Array, Cache]:
        inputs = batch.unpack_forward(packed, whole_table, limits, tokens)
        if inputs.adapter_slots is not None:
            at = adapters.places(model, limits.lora)
            weights = adapters.with_adapters(weights, adapter_slots, at, inputs.adapter_slots)
        ids = jnp.where(inputs.tokens == LAST_SAMPLED, last_tokens[inputs.slots], inputs.tokens)
        step = decoder.Step(ids, inputs.spans, inputs.states, inputs.is_long)
        places = cache_layout(model.config, limits.windows).places
        hidden, cache = decoder.hidden_states(
            model.config, model.kernels, weights, cache, places, step
        )
        if model.config.pooling:
            return pool_spans(model.config, weights.final_norm, hidden, inputs.spans[0]), cache
        # One output shape for all buckets, so that any `sample` can follow any `forward`.
        return hidden[inputs.row_tokens].astype(jnp.float32), cache  # [max rows, width]

    arguments = (
        model.weight_types(),
        model.cache_types(limits),
        last_tokens_type(model, limits),
        _packed_type(model, batch.forward_shapes(limits, tokens)),
        whole_table_type(model, limits),
        *adapters.slot_types(model, limits.lora),
    )
    return lower(model, forward, arguments, (_REPLICATED, _SHARDED), donate=(1,))


def lower_sample(model: Model, limits: Limits, rows: int) -> Lowered:
    reporting = Reporting.of(limits)
    draw = functools.partial(sampler.sample, reporting=reporting)

    def sample(
        head: decoder.Head, hidden: jax.Array, last_tokens: jax.Array, packed: jax.Array
    ) -> tuple[Sampled, jax.Array]:
        live_rows, slots, options = batch.unpack_sample(packed, rows)
        if model.platform == "cpu" and rows <= buckets.LOOPED_ROWS:
            logits = _live_logits(model, head, hidden[:rows], live_rows)
            sampled = row_by_row(draw, live_rows, reporting.width, logits, options)
        else:
            logits = decoder.logits(model.config, model.kernels, head, hidden[:rows], live_rows)
            sampled = draw(logits, options)
        return sampled, last_tokens.at[slots].set(sampled.tokens, mode="drop")

    arguments = (
        *_head_and_hidden_types(model, limits),
        last_tokens_type(model, limits),
        _packed_type(model, batch.sample_shapes(rows)),
    )
    return lower(_for_sampling(model), sample, arguments, _REPLICATED)


def lower_sample_with_processors(model: Model, limits: Limits, rows: int) -> Lowered:
    looped = model.platform == "cpu"

    def sample_with_processors(
        head: decoder.Head,
        hidden: jax.Array,
        last_tokens: jax.Array,
        packed: jax.Array,
        counts: jax.Array,
        packed_processors: jax.Array,
        packed_biases: jax.Array,
        banned: jax.Array,
    ) -> tuple[Sampled, jax.Array, jax.Array]:
        live_rows, slots, options = batch.unpack_sample(packed, rows)
        if looped:
            logits = _live_logits(model, head, hidden[:rows], live_rows)
        else:
            logits = decoder.logits(model.config, model.kernels, head, hidden[:rows], live_rows)
        settings = batch.unpack_processors(packed_processors, packed_biases, banned, limits)
        sampled, counts = processors.sample(
            logits,
            options,
            settings,
            counts,
            live_rows,
            looped=looped,
            reporting=Reporting.of(limits),
        )
        return sampled, last_tokens.at[slots].set(sampled.tokens, mode="drop"), counts

    arguments = (
        *_head_and_hidden_types(model, limits),
        last_tokens_type(model, limits),
        _packed_type(model, batch.sample_shapes(rows)),
        counts_type(model, limits),
        _packed_type(model, batch.processor_shapes(limits, rows)),
        biases_type(model, rows),
        banned_type(model, rows),
    )
    out_specs = (_REPLICATED, _REPLICATED, _SHARDED)
    return lower(_for_sampling(model), sample_with_processors, arguments, out_specs, donate=(4,))


def _live_logits(
    model: Model, head: decoder.Head, hidden: jax.Array, live_rows: jax.Array
) -> jax.Array:
    """`decoder.logits`, at the cost of the smallest bucket that holds the live rows. The rows
    beyond it are never written."""

    def of_first(rows: int) -> jax.Array:
        logits = decoder.logits(model.config, model.kernels, head, hidden[:rows], live_rows)
        if rows == len(hidden):
            return logits
        whole = model.kernels.allocate((len(hidden), logits.shape[1]), logits.dtype)
        return lax.dynamic_update_slice_in_dim(whole, logits, 0, 0)

    sizes = buckets.row_buckets(len(hidden), 1, on_tpu=False)
    branches = [functools.partial(of_first, size) for size in sizes]
    found: jax.Array = lax.switch((live_rows > np.array(sizes)).sum(), branches)
    return found


def _for_sampling(model: Model) -> Model:
    if model.platform != "cpu":
        return model
    return dataclasses.replace(model, compiler_options=_cpu_sampler_options())


@functools.cache
def _cpu_sampler_options() -> dict[str, Any]:
    """The options only save time, so an XLA that has dropped one compiles without them."""
    try:
        jax.jit(abs, compiler_options=_CPU_SAMPLER_OPTIONS).lower(0).compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return _CPU_SAMPLER_OPTIONS


def lower_recount(model: Model, limits: Limits) -> Lowered:
    def recount(counts: jax.Array, slot: jax.Array, own: jax.Array) -> Any:
        return lax.dynamic_update_index_in_dim(counts, own.reshape(counts.shape[1:]), slot, 0)

    own = model.sharded((sharding.vocab_per_shard(model.config, model.mesh.size),), np.uint16)
    arguments = (counts_type(model, limits), model.replicated((), np.int32), own)
    return lower(model, recount, arguments, _SHARDED, donate=(0,))


def lower_copy(model: Model, limits: Limits) -> Lowered:
    def copy_page(pair: jax.Array, pages: jax.Array) -> Any:
        page = lax.optimization_barrier(lax.dynamic_index_in_dim(pages, pair[0]))
        return lax.dynamic_update_index_in_dim(pages, page, pair[1], 0)

    def copy(cache: Cache, pair: jax.Array) -> Cache:
        # In the pool that the ids do not name, page 0 is copied onto itself.
        pairs = {"pages": jnp.maximum(pair, 0), "window_pages": jnp.maximum(~pair, 0)}
        pools = (pool for pool, _ in cache_layout(model.config, limits.windows).arrays)
        return tuple(
            jax.tree.map(functools.partial(copy_page, pairs[pool]), x) if pool in pairs else x
            for pool, x in zip(pools, cache, strict=True)
        )

    arguments = (model.cache_types(limits), model.replicated((2,), np.int32))
    return lower(model, copy, arguments, _SHARDED, donate=(0,))


def lower_load_adapter(model: Model, limits: Limits, stack: int) -> Lowered:
    def load_adapter(slots: adapters.LayerSlots, slot: jax.Array, new: adapters.LayerSlots) -> Any:
        return jax.tree.map(lambda x, y: lax.dynamic_update_slice_in_dim(x, y, slot, 0), slots, new)

    arguments = (
        adapters.slot_types(model, limits.lora)[stack],
        model.replicated((), np.int32),
        adapters.slot_types(model, limits.lora, only_one=True)[stack],
    )
    return lower(model, load_adapter, arguments, _SHARDED, donate=(0,))


def lower_logits(model: Model, limits: Limits) -> Lowered:
    """The whole logits of every row. Serving never needs them; measuring quality does."""

    def logits(head: decoder.Head, hidden: jax.Array) -> jax.Array:
        return decoder.logits(model.config, model.kernels, head, hidden, jnp.int32(len(hidden)))

    return lower(model, logits, _head_and_hidden_types(model, limits), PartitionSpec(None, AXIS))


def _head_and_hidden_types(model: Model, limits: Limits) -> tuple[decoder.Head, ArrayType]:
    hidden = model.replicated((limits.max_step_rows, model.config.width), np.float32)
    return decoder.head_of(model.weight_types()), hidden


def _packed_type(model: Model, shapes: batch.Shapes) -> ArrayType:
    return model.replicated((batch.packed_size(shapes),), np.int32)


def lower(
    model: Model,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    out_specs: Any,
    donate: tuple[int, ...] = (),
) -> Lowered:
    """Lowers a per-shard function for arguments of these types on the model's mesh."""
    in_specs = jax.tree.map(lambda array: array.sharding.spec, arguments)
    # Custom calls carry no record of which shards they vary over, so JAX cannot check it.
    sharded = jax.shard_map(
        function, mesh=model.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    jitted = jax.jit(sharded, donate_argnums=donate, compiler_options=dict(model.compiler_options))
    # Pallas reads the chip's generation from the mesh in use.
    with default_settings(), jax.sharding.use_abstract_mesh(model.mesh.abstract_mesh):
        return jitted.lower(*arguments)
