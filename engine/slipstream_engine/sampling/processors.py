"""Logits processors: sampling for a step in which some row has a logit bias, a penalty or a mask.

Such steps have their own programs, so other steps pay nothing. The order is bias, repetition,
frequency and presence, mask. Processors are applied lazily, as the sampler reads the logits. So the
raw logits, which logprobs need, are never copied whole, and a block of rows without processors is
read as in any other step.

Penalties read `counts`, [slots, runs, RUN] in uint16: twice the times that a token is in the
slot's output, plus one if it is in the prompt. A row that verifies a draft also counts the draft's
tokens before it, and `counts` takes in only those that were accepted.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from slipstream_engine.models.decoder import shard_ids
from slipstream_engine.platform.devices import AXIS
from slipstream_engine.sampling import sampler
from slipstream_engine.sampling.logits import Logits, for_each, run_maxima
from slipstream_engine.sampling.records import DEFAULT_REPORTING, Reporting, RowOptions, Sampled
from slipstream_engine.sampling.row_loop import row_by_row
from slipstream_engine.sampling.sizes import BIASES_AT_ONCE, RUN

MAX_COUNT = 2**15 - 1


class ProcessorInputs(NamedTuple):
    counted_slots: jax.Array  # [rows] past the last slot, for a row without penalties
    presence: jax.Array  # [rows]
    frequency: jax.Array  # [rows]
    repetition: jax.Array  # [rows]
    masked: jax.Array  # [rows]
    bias_counts: jax.Array  # [rows]
    bias_tokens: jax.Array  # [rows, MAX_LOGIT_BIASES]
    biases: jax.Array  # [rows, MAX_LOGIT_BIASES]
    banned: jax.Array  # [rows, vocab / shards / 32] uint32, a bit for each token
    # [rows, most draft tokens] a row's `drafts`, the latest first, and then -1. Without speculation
    # it is None.
    drafts: jax.Array | None = None


def sample(
    raw: jax.Array,  # [rows, vocab / shards]
    options: RowOptions,
    inputs: ProcessorInputs,
    counts: jax.Array,
    live_rows: jax.Array,
    *,
    looped: bool,  # Whether to sample the rows one after another.
    reporting: Reporting = DEFAULT_REPORTING,
) -> tuple[Sampled, jax.Array]:
    """Returns the sampled tokens, and the counts updated with them."""

    def draw(raw: jax.Array, options: RowOptions, inputs: ProcessorInputs) -> Sampled:
        processed = _ProcessedLogits(raw, inputs, counts, live_rows)
        return sampler.sample(raw, options, processed, reporting)

    by_row = (raw, options, inputs)
    sampled = row_by_row(draw, live_rows, reporting.width, *by_row) if looped else draw(*by_row)
    slots = inputs.counted_slots
    if inputs.drafts is not None:
        slots = jnp.where(_follows_accepted(inputs.drafts, sampled.tokens), slots, len(counts))
    return sampled, _count(counts, slots, sampled.tokens)


@dataclass(frozen=True)
class _ProcessedLogits(Logits):
    inputs: ProcessorInputs
    counts: jax.Array
    live_rows: jax.Array  # []

    def maxima(self) -> jax.Array:
        live = jnp.arange(len(self.raw)) < self.live_rows
        zeros = jnp.zeros((len(live), self.runs), jnp.float32)
        return self.reduce_blocks(live, lambda block, _: run_maxima(block), None, zeros)

    def gather(self, runs: jax.Array) -> jax.Array:
        inputs, read = self.inputs, super().gather

        def penalized(logits: jax.Array) -> jax.Array:
            # A row without penalties reads some slot's counts, which its neutral settings ignore.
            counts = self.counts.at[inputs.counted_slots[:, None], runs].get(mode="clip")
            ids = (self._first_run + runs[..., None]) * RUN + jnp.arange(RUN)  # [rows, n, RUN]
            return _penalized(logits, inputs, _with_drafts(counts, ids, inputs.drafts))

        def edited() -> jax.Array:
            banned = _words_of_runs(inputs.banned, runs)
            return _masked(penalized(_biased(read(runs), inputs, self._first_run + runs)), banned)

        edits = (inputs.masked | (inputs.bias_counts > 0)).any()
        found: jax.Array = lax.cond(edits, edited, lambda: penalized(read(runs)))
        return found

    def _reduce_block(
        self, own: Callable[[Any], Any], reduce: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        def penalized(logits: jax.Array) -> jax.Array:
            inputs = own(self.inputs)
            counts = self.counts.at[inputs.counted_slots].get(mode="clip")
            ids = shard_ids(logits.shape[1])[None]  # [1, vocab / shards]
            counts = _with_drafts(counts.reshape(logits.shape), ids, inputs.drafts)
            return _penalized(logits, inputs, counts)

        def edited() -> jax.Array:
            inputs, runs = own(self.inputs), self._first_run + jnp.arange(self.runs)[None]
            return _masked(penalized(_biased(own(self.raw), inputs, runs)), inputs.banned)

        # Each branch includes the reduction, so that it need not write out the whole block.
        branches = (
            lambda: reduce(own(self.raw)),
            lambda: reduce(penalized(own(self.raw))),
            lambda: reduce(_masked(own(self.raw), own(self.inputs.banned))),
            lambda: reduce(edited()),
        )
        asked = own(self.inputs)
        penalizes = (asked.counted_slots < len(self.counts)).any()
        branch = jnp.where(asked.bias_counts.any(), 3, penalizes + 2 * asked.masked.any())
        found: jax.Array = lax.switch(branch, branches)
        return found

    @property
    def _first_run(self) -> jax.Array:
        return lax.axis_index(AXIS) * self.runs


def _words_of_runs(banned: jax.Array, runs: jax.Array) -> jax.Array:
    """From [rows, words] and [rows, n], the masks' words for those runs, as [rows, n, 4].

    They are fetched in whole lines of lanes, since a TPU would pad a last axis of 4 to 128, and so
    make a copy of the masks as large as the logits.
    """
    rows, words, first = len(runs), RUN // 32, runs * (RUN // 32)
    lines = jnp.pad(banned, ((0, 0), (0, -banned.shape[1] % RUN))).reshape(rows, -1, RUN)
    found = lines.at[jnp.arange(rows)[:, None], first // RUN].get(mode="clip")  # [rows, n, RUN]
    offsets = jnp.arange(RUN) - (first % RUN)[..., None]  # [rows, n, RUN]
    return jnp.stack([jnp.where(offsets == x, found, 0).max(-1) for x in range(words)], -1)


def _biased(logits: jax.Array, inputs: ProcessorInputs, runs: jax.Array) -> jax.Array:
    """The logits of these runs, [rows or 1, n], with the biases added.

    They are added by a product of one-hot matrices, since a TPU scatters one element at a time.
    """

    def add(index: jax.Array, logits: jax.Array) -> jax.Array:
        tokens, biases = (
            lax.dynamic_slice_in_dim(x, index * BIASES_AT_ONCE, BIASES_AT_ONCE, 1)[:, :, None]
            for x in (inputs.bias_tokens, inputs.biases)
        )  # [rows, entries, 1]
        in_run = (tokens // RUN == runs[:, None]).astype(jnp.float32)
        in_lane = jnp.where(tokens % RUN == jnp.arange(RUN), biases, 0)
        dense = jnp.einsum("ber,bel->brl", in_run, in_lane, precision=lax.Precision.HIGHEST)
        return logits + dense.reshape(logits.shape)

    iterations = -(-inputs.bias_counts.max() // BIASES_AT_ONCE)
    biased: jax.Array = lax.fori_loop(0, iterations, add, logits)
    return biased


def _penalized(logits: jax.Array, inputs: ProcessorInputs, counts: jax.Array) -> jax.Array:
    """The logits and their counts have the same shape, with a row at each first index."""
    presence, frequency, repetition = (
        jnp.expand_dims(x, range(1, logits.ndim))
        for x in (inputs.presence, inputs.frequency, inputs.repetition)
    )
    output_counts = (counts >> 1).astype(jnp.float32)
    repeated = jnp.where(logits > 0, logits / repetition, logits * repetition)
    return jnp.where(counts > 0, repeated, logits) - (
        frequency * output_counts + presence * (output_counts > 0)
    )


def _with_drafts(counts: jax.Array, ids: jax.Array, drafts: jax.Array | None) -> jax.Array:
    """The counts of these token ids, [rows, ...], as if each row's drafts had been drawn."""
    for tokens in () if drafts is None else drafts.T:
        is_drafted = ids == jnp.expand_dims(tokens, range(1, counts.ndim))
        counts = jnp.where(is_drafted & (counts < 2 * MAX_COUNT), counts + 2, counts)
    return counts


def _follows_accepted(drafts: jax.Array, drawn: jax.Array) -> jax.Array:
    """Whether the rows before each row drew all of its drafts, [rows]."""
    before = jnp.stack([jnp.roll(drawn, 1 + back) for back in range(drafts.shape[1])], axis=1)
    return ((drafts < 0) | (drafts == before)).all(axis=1)


def _masked(logits: jax.Array, banned: jax.Array) -> jax.Array:
    """`banned` has a word for each 32 logits. A NaN stays, since it shows that the model failed."""
    bits = banned[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    return jnp.where((bits.reshape(logits.shape) == 1) & ~jnp.isnan(logits), -jnp.inf, logits)


def _count(counts: jax.Array, slots: jax.Array, tokens: jax.Array) -> jax.Array:
    slot_count, runs, _ = counts.shape
    run = tokens // RUN - lax.axis_index(AXIS) * runs  # [rows]

    def add(row: jax.Array, counts: jax.Array) -> jax.Array:
        at = (slots[row], run[row], 0)
        old = lax.dynamic_slice(counts, at, (1, 1, RUN))
        grows = (jnp.arange(RUN) == tokens[row] % RUN) & (old < 2 * MAX_COUNT)
        return lax.dynamic_update_slice(counts, jnp.where(grows, old + 2, old), at)

    return for_each((slots < slot_count) & (run >= 0) & (run < runs), add, counts)
