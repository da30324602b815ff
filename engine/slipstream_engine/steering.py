"""Sampling for a step in which some row has a bias, a penalty or a mask, inside `shard_map`.

These have programs of their own, so other steps pay nothing for them. The order is bias,
repetition, frequency and presence, mask. Rows go through in blocks, so the work follows the live
rows, and the raw logits, which logprobs need, are never copied whole.

Penalties read `counts`, [slots, runs, RUN] in uint16: twice the times that a token is in the
slot's output, plus one if it is in the prompt.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from slipstream_engine import sampling
from slipstream_engine.devices import AXIS
from slipstream_engine.models.decoder import shard_ids
from slipstream_engine.sharding import VOCAB_UNIT as RUN

BLOCK_ROWS = 8
MAX_COUNT = 2**15 - 1

_BIASES_AT_ONCE = 20  # Divides MAX_LOGIT_BIASES.


class Steering(NamedTuple):
    counted_slots: jax.Array  # [rows] past the last slot, for a row without penalties
    presence: jax.Array  # [rows]
    frequency: jax.Array  # [rows]
    repetition: jax.Array  # [rows]
    bias_counts: jax.Array  # [rows]
    bias_tokens: jax.Array  # [rows, MAX_LOGIT_BIASES]
    biases: jax.Array  # [rows, MAX_LOGIT_BIASES]
    banned: jax.Array  # [rows, vocab / shards / 32] uint32, a bit for each token


def sample(
    logits: jax.Array,  # [rows, vocab / shards]
    options: sampling.RowOptions,
    steering: Steering,
    counts: jax.Array,
    live_rows: jax.Array,
) -> tuple[sampling.Sampled, jax.Array]:
    """The tokens, and the counts with them added."""
    height = min(BLOCK_ROWS, len(logits))

    def one_block(index: jax.Array, out: sampling.Sampled) -> sampling.Sampled:
        # A last block that would overhang is moved back, and repeats some rows.
        raw, own_options, own_steering = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, index * height, height),
            (logits, options, steering),
        )
        found = sampling.sample(raw, own_options, _steered(raw, own_steering, counts))
        joined: sampling.Sampled = jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, index * height, 0),
            out,
            found,
        )
        return joined

    empty = sampling.without_logprobs(jnp.zeros(len(logits), jnp.int32))
    sampled: sampling.Sampled = lax.fori_loop(0, -(-live_rows // height), one_block, empty)
    return sampled, _count(counts, steering.counted_slots, sampled.tokens, live_rows)


def _steered(logits: jax.Array, steering: Steering, counts: jax.Array) -> jax.Array:
    logits = _biased(logits, steering)
    # A row without penalties reads some slot's counts, and its neutral settings ignore them.
    own = counts.at[steering.counted_slots].get(mode="clip").reshape(logits.shape)
    said = (own >> 1).astype(jnp.float32)
    repetition = steering.repetition[:, None]
    repeated = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(own > 0, repeated, logits)
    logits -= steering.frequency[:, None] * said + steering.presence[:, None] * (said > 0)
    bits = steering.banned[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    steered = jnp.where(bits.reshape(logits.shape) == 1, -jnp.inf, logits)
    # Or XLA would do all of this again in each pass of the sampler.
    kept: jax.Array = lax.optimization_barrier(steered)
    return kept


def _biased(logits: jax.Array, steering: Steering) -> jax.Array:
    """By a product of one-hot matrices, since a TPU scatters one element at a time."""
    runs = shard_ids(logits.shape[1] // RUN)

    def add(index: jax.Array, logits: jax.Array) -> jax.Array:
        tokens, biases = (
            lax.dynamic_slice_in_dim(x, index * _BIASES_AT_ONCE, _BIASES_AT_ONCE, 1)[:, :, None]
            for x in (steering.bias_tokens, steering.biases)
        )  # [rows, entries, 1]
        in_run = (tokens // RUN == runs).astype(jnp.float32)
        in_lane = jnp.where(tokens % RUN == jnp.arange(RUN), biases, 0)
        dense = jnp.einsum("ber,bel->brl", in_run, in_lane, precision=lax.Precision.HIGHEST)
        return logits + dense.reshape(logits.shape)

    turns = -(-steering.bias_counts.max() // _BIASES_AT_ONCE)
    biased: jax.Array = lax.fori_loop(0, turns, add, logits)
    return biased


def _count(
    counts: jax.Array, slots: jax.Array, tokens: jax.Array, live_rows: jax.Array
) -> jax.Array:
    slot_count, runs, _ = counts.shape

    def add(row: jax.Array, counts: jax.Array) -> jax.Array:
        slot, token = slots[row], tokens[row]
        run = token // RUN - lax.axis_index(AXIS) * runs
        mine = (slot < slot_count) & (run >= 0) & (run < runs)
        old = lax.dynamic_slice(counts, (slot, run, 0), (1, 1, RUN))
        grows = mine & (jnp.arange(RUN) == token % RUN) & (old < 2 * MAX_COUNT)
        return lax.dynamic_update_slice(counts, jnp.where(grows, old + 2, old), (slot, run, 0))

    counted: jax.Array = lax.fori_loop(0, live_rows, add, counts)
    return counted
