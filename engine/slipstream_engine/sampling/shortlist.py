"""Samples the rows with a small top-k, from an explicit list of their top k tokens.

The top k tokens lie in the k runs with the largest maxima, so only those runs are read again. The
list is exact, and so are top-p and min-p on it.
"""

import jax
import jax.numpy as jnp
from jax import lax

from slipstream_engine.platform.devices import AXIS
from slipstream_engine.sampling.logits import Logits, best_token
from slipstream_engine.sampling.records import NO_ID, Ranked, RowOptions
from slipstream_engine.sampling.sizes import RUN, RUNS_AT_ONCE, SHORTLIST


def draw(
    logits: Logits,
    maxima: jax.Array,  # [rows, runs]
    options: RowOptions,
    keys: jax.Array,  # [rows]
    wanted: jax.Array,  # [rows]
) -> jax.Array:
    """A token for each row that is `wanted`, [rows]."""
    listed, scaled, kept = kept_tokens(logits, maxima, options, wanted)
    noise = jax.vmap(lambda key: jax.random.gumbel(key, (SHORTLIST,)))(keys)
    return best_token(listed, jnp.where(kept, scaled + noise, -jnp.inf)).id


def kept_tokens(
    logits: Logits, maxima: jax.Array, options: RowOptions, wanted: jax.Array
) -> tuple[Ranked, jax.Array, jax.Array]:
    """The list, its logits after temperature, and which the cuts keep. All [rows, SHORTLIST]."""
    k = jnp.where(wanted, options.top_k, 0)
    listed = first_tokens(logits, maxima, k)
    place = jnp.arange(SHORTLIST)
    scaled = jnp.where(
        place < k[:, None], options.scale(listed.logit, listed.logit[:, 0]), -jnp.inf
    )
    weights = jnp.exp(scaled)
    mass_above = jnp.where(place[:, None] < place, weights[:, :, None], 0).sum(axis=1)
    kept = mass_above < options.top_p_limit(weights.sum(axis=1))[:, None]
    kept &= scaled >= options.log_min_p[:, None]
    return listed, scaled, kept


def first_tokens(logits: Logits, maxima: jax.Array, k: jax.Array) -> Ranked:
    """Each row's first k tokens in order, at the start of [rows, SHORTLIST], on every shard."""

    def add(runs: jax.Array, listed: Ranked) -> Ranked:
        real = runs < logits.runs  # [rows, n]
        found = logits.gather(jnp.where(real, runs, 0))
        starts = jnp.where(real, (lax.axis_index(AXIS) * logits.runs + runs) * RUN, NO_ID)
        return _with_first(listed, found, starts, k, across_shards=True)

    empty = Ranked.full((len(k), SHORTLIST), -jnp.inf)
    if logits.runs <= RUNS_AT_ONCE:
        return add(jnp.broadcast_to(jnp.arange(logits.runs), maxima.shape), empty)

    # Each shard finds its own first k runs, in the same way and with no exchange.
    padded = jnp.pad(maxima, ((0, 0), (0, -logits.runs % RUN)), constant_values=-jnp.inf)
    starts = jnp.arange(0, padded.shape[1], RUN)[None]
    runs = _with_first(empty, padded.reshape(len(k), -1, RUN), starts, k, across_shards=False).id

    def add_part(part: jax.Array, listed: Ranked) -> Ranked:
        return add(lax.dynamic_slice_in_dim(runs, part * RUNS_AT_ONCE, RUNS_AT_ONCE, 1), listed)

    listed: Ranked = lax.fori_loop(0, -(-k.max() // RUNS_AT_ONCE), add_part, empty)
    return listed


def _with_first(
    listed: Ranked,  # [rows, SHORTLIST]
    scores: jax.Array,  # [rows, n, RUN]
    starts: jax.Array,  # [rows or 1, n] the id in each first lane, or NO_ID to leave those out
    k: jax.Array,  # [rows]
    *,
    across_shards: bool,
) -> Ranked:
    """Merges into the list every candidate that belongs in its first k places.

    Each round merges the best remaining candidate of each lane. So the number of rounds is the
    largest number of top-k tokens in one lane. That is small, because likely tokens cluster in
    consecutive ids, which lie in different lanes. Candidates at -inf are never listed.
    """
    State = tuple[jax.Array, Ranked, Ranked]

    def one_round(state: State) -> State:
        _, taken, listed = state
        # Compute the ids inside the loop, because otherwise XLA would store and reread them.
        candidates = Ranked(scores, starts[:, :, None] | jnp.arange(RUN))
        left = taken.expand(1).beats(candidates) & (candidates.id != NO_ID) & (scores > -jnp.inf)
        best = jnp.where(left, scores, -jnp.inf).max(axis=1)  # [rows, RUN]
        best = lax.pmax(best, AXIS) if across_shards else best
        ids = jnp.where(left & (scores == best[:, None]), candidates.id, NO_ID).min(axis=1)
        taken = Ranked(best, lax.pmin(ids, AXIS) if across_shards else ids)
        # If no lane's best beats the k-th on the list, then nothing that is left does.
        kth = best_token(listed, jnp.arange(1, SHORTLIST + 1) == k[:, None])
        enters = (taken.beats(kth.expand(1)) & (k[:, None] > 0)).any()
        return enters, taken, lax.cond(enters, lambda: _merged(taken, listed), lambda: listed)

    start = (jnp.bool(True), Ranked.full((len(k), RUN), jnp.inf), listed)
    state: State = lax.while_loop(lambda state: state[0], one_round, start)
    return state[2]


def _merged(taken: Ranked, listed: Ranked) -> Ranked:
    """Merges both into [rows, SHORTLIST], placing each token by counting those that beat it."""
    both = Ranked(*(jnp.concatenate(pair, axis=1) for pair in zip(taken, listed, strict=True)))
    column = both.expand(2)  # [rows, RUN + SHORTLIST, 1]
    # A CPU writes out all the pairs before it sums them, so we count in the narrowest type.
    places = column.beats(both.expand(1)).sum(axis=1, dtype=jnp.uint8)
    ids = jnp.where(places[:, :, None] == jnp.arange(SHORTLIST), column.id, NO_ID).min(axis=1)
    return Ranked(jnp.where(column.id == ids[:, None], column.logit, -jnp.inf).max(axis=1), ids)
