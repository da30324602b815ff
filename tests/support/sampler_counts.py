"""Runs the real sampler, and counts the bytes that it moves and the all-reduces that it makes.

The count is read from the sampler's jaxpr, and each branch and loop adds its part as often as it
really runs. Elementwise work is taken to fuse into whatever uses it, as XLA does. Every reduction
reads its inputs for itself, and whatever a gather, a branch or a loop gives is written out. So the
count relies on no fusion of two reductions, and on nothing staying in vector memory.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal
from jax.sharding import Mesh, PartitionSpec

from slipstream_engine.contract import Row, StepPlan
from slipstream_engine.planning.sampler_work import SamplerWork
from slipstream_engine.platform.devices import AXIS
from slipstream_engine.runtime import batch
from slipstream_engine.sampling import processors, sampler
from slipstream_engine.sampling.sizes import RUN
from tests.support.fake_executor import limits

# Comparing all pairs reads little and computes much. A v5e's vector unit should do eight such
# comparisons in the time that a pass takes for one logit.
BYTES_FOR_A_COMPARISON = 4 / 8

ALL_REDUCES = {"psum", "pmax", "pmin"}
VIEWS = {"reshape", "transpose", "squeeze"}
# What a TPU does slowly, or this count would miss.
UNPRICED = ("sort", "top_k", "approx_top_k", "scan", "cum", "all_", "reduce_window")


class Value(NamedTuple):
    array: jax.Array
    reads: dict  # The bytes of each stored array that computing it would read.
    stored: bool


def size(array):
    return array.size * array.dtype.itemsize


def stored(array):
    return Value(array, {object(): size(array)}, True)


def reads(values):
    return {source: count for value in values for source, count in value.reads.items()}


class Counter:
    def __init__(self):
        self.fixed = np.zeros(2, np.float32)  # Bytes and all-reduces.
        self.nested = []  # The same, for each branch or loop.

    def move(self, count):
        self.fixed[0] += count

    def store(self, value):
        if not value.stored:
            self.move(sum(value.reads.values()) + size(value.array))
        return value.array

    def evaluate(self, closed, inputs):
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.constvars, map(stored, closed.consts), strict=True))
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var):
            return Value(var.val, {}, True) if isinstance(var, Literal) else values[var]

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self.apply(eqn, [*map(read, eqn.invars)]), strict=True))
        return [*map(read, jaxpr.outvars)]

    def apply(self, eqn, inputs):
        name, params = eqn.primitive.name, eqn.params
        assert not name.startswith(UNPRICED), name
        if name == "jit":
            return self.evaluate(params["jaxpr"], inputs)
        if name in ("cond", "while"):
            control = branch if name == "cond" else loop
            outputs, total = control([*map(self.store, inputs)], **params)
            self.nested.append(total)
            return map(stored, outputs)

        result = eqn.primitive.bind(*(x.array for x in inputs), **params)
        outputs = result if eqn.primitive.multiple_results else [result]
        read, written = sum(reads(inputs).values()), sum(map(size, outputs))
        if name.startswith(("reduce", "argm")):
            self.move(max(read, inputs[0].array.size * BYTES_FOR_A_COMPARISON) + written)
        elif name == "dot_general":
            self.move(read + written)
        elif name == "gather":
            self.store(inputs[0])
            self.move(2 * written)
        elif name in ("dynamic_update_slice", "scatter"):
            update = inputs[1 if name == "dynamic_update_slice" else 2]
            self.store(inputs[0])
            self.move(sum(update.reads.values()) + size(update.array))
        elif name in ALL_REDUCES or name == "optimization_barrier":
            self.store(inputs[0])
            self.fixed[1] += name in ALL_REDUCES
        elif name in ("slice", "dynamic_slice"):
            return [Value(result, {object(): min(read, written)}, False)]
        else:
            return [Value(x, reads(inputs), name in VIEWS and inputs[0].stored) for x in outputs]
        return map(stored, outputs)


def counted(closed, *arrays):
    """The jaxpr's results, and its count."""
    counter = Counter()
    outputs = [*map(counter.store, counter.evaluate(closed, [*map(stored, arrays)]))]
    return outputs, sum(counter.nested, jnp.array(counter.fixed))


def branch(arrays, branches, **_):
    return lax.switch(arrays[0], [functools.partial(counted, x) for x in branches], *arrays[1:])


def loop(arrays, cond_jaxpr, cond_nconsts, body_jaxpr, body_nconsts):
    for_cond, rest = arrays[:cond_nconsts], arrays[cond_nconsts:]

    def turn(state):
        outputs, total = counted(body_jaxpr, *rest[:body_nconsts], *state[0])
        return outputs, state[1] + total

    start = (rest[body_nconsts:], jnp.zeros(2))
    return lax.while_loop(lambda x: counted(cond_jaxpr, *for_cond, *x[0])[0][0], turn, start)


def sample(logits, packed):
    return sampler.sample(logits, batch.unpack_sample(packed, len(logits)).options)


def sample_with_processors(logits, packed, counts, packed_processors, biases, banned):
    live_rows, _, options = batch.unpack_sample(packed, len(logits))
    settings = batch.unpack_processors(packed_processors, biases, banned, limits())
    return processors.sample(logits, options, settings, counts, live_rows, looped=False)[0]


@functools.cache
def program(function, shards):
    """What a TPU's `sample` or `sample_with_processors` does after the head, with its count."""

    def run(*arrays):
        (tokens, *_), total = counted(jax.make_jaxpr(function)(*arrays), *arrays)
        return tokens, lax.pmax(total, AXIS)

    split, whole = PartitionSpec(None, AXIS), PartitionSpec()
    assert len(jax.devices()) >= shards
    mesh = Mesh(np.array(jax.devices()[:shards]), (AXIS,))
    specs = (split, whole) if function is sample else (split, whole, split, whole, whole, split)
    sharded = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
    # It runs only a few times, so optimizing it would take longer than it saves.
    return jax.jit(sharded, compiler_options={"xla_backend_optimization_level": 0})


def count(logits, samplings, counts=None, masks=None, shards=1, position=0):
    """The tokens and the work of a step. `logits` and `counts` are [bucket, vocab]."""
    (bucket, vocab), masks = logits.shape, masks or {}
    bounds = limits(vocab_size=vocab, max_sequences=bucket)
    plan = StepPlan((), tuple(Row(0, slot, position, x) for slot, x in enumerate(samplings)))
    function, inputs = sample, [logits, batch.pack_sample(plan, bounds, bucket)]
    if masks or batch.needs_processors(plan):
        function, biases = sample_with_processors, batch.pack_biases(plan, bucket)
        no_biases = np.zeros(batch.packed_size(batch.bias_shapes(bucket)), np.int32)
        counts = np.zeros(logits.shape, np.uint16) if counts is None else counts
        inputs += [
            counts.reshape(bucket, -1, RUN),
            batch.pack_processors(plan, masks, bounds, bucket),
            no_biases if biases is None else biases,
            batch.pack_banned(masks, (bucket, vocab // 32)),
        ]
    tokens, (moved, all_reduces) = program(function, shards)(*inputs)
    work = SamplerWork(float(moved) * shards / logits.nbytes, float(all_reduces))
    return np.asarray(tokens)[: len(samplings)], work
