"""Rejection sampling, for rows that may keep many tokens. It never builds the set of kept tokens.

It draws from all tokens, and tests whether top-k, top-p and min-p keep the result. If not, they
keep no lower token either, so the next draw is from the tokens above it. One pass serves both the
test and the next draw, and reads only the blocks of rows that are still unresolved.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from slipstream_engine.models.decoder import shard_ids
from slipstream_engine.platform.devices import AXIS
from slipstream_engine.sampling.logits import Logits, best_run, best_token, per_run
from slipstream_engine.sampling.records import NO_ID, Ranked, RowOptions
from slipstream_engine.sampling.sizes import RUN


class _State(NamedTuple):
    attempt: jax.Array  # []
    unresolved: jax.Array  # [rows]
    drawn: Ranked  # [rows] initially the floor above which to draw
    limit: jax.Array  # [rows] the top-p limit, which the first iteration computes


def draw(
    logits: Logits,
    maxima: jax.Array,  # [rows, runs]
    peak: jax.Array,  # [rows]
    options: RowOptions,
    keys: jax.Array,  # [rows]
    wanted: jax.Array,  # [rows]
) -> jax.Array:
    """A token for each row that is `wanted`, [rows]."""
    # Top-p is a share of what top-k leaves, so a row with both must first find its k-th logit.
    both = wanted & (options.top_k > 0) & (options.top_p < 1)
    floor, reach = _kth_logit(logits, options.top_k, both)
    # If more than k tokens reach it, the rest are tied with the k-th.
    ties = jnp.where(both, reach - options.top_k, 0)
    tests_rank = (options.top_k > 0) & (~both | (ties > 0))

    def scale(logit: jax.Array) -> jax.Array:
        return options.scale(logit[:, None], peak)[:, 0]

    def iteration(state: _State) -> _State:
        attempt, unresolved, drawn, limit = state
        masses = logits.reduce_blocks(
            unresolved, _masses_above, (drawn, options, peak), jnp.zeros_like(maxima)
        )  # [rows, runs]
        mass_above = lax.psum(masses.sum(axis=1), AXIS)
        first_limit = options.top_p_limit(mass_above - ties * jnp.exp(scale(floor)))
        limit = jnp.where(attempt == 0, first_limit, limit)
        counts = unresolved & tests_rank & (attempt > 0)
        rank = lax.cond(counts.any(), lambda: _rank(logits, drawn, counts), lambda: 0 * ties)
        cut = (mass_above >= limit) | (scale(drawn.logit) < options.log_min_p)
        cut = unresolved & ((attempt == 0) | cut | (counts & (rank >= options.top_k)))

        # The Gumbel-max trick twice: for a run by its mass, and then within it.
        run_noise, token_noise = _gumbel_noise(keys, attempt, logits.runs)
        found = logits.read_run(best_run(jnp.log(masses) + run_noise).id)  # [rows, RUN]
        # Penalties may round differently in a block and in a run. So a run's best token is always
        # allowed, and the loop continues only after a strictly better draw, which guarantees
        # progress.
        first = jnp.arange(RUN) == found.logit.argmax(axis=1, keepdims=True)
        allowed = found.beats(drawn.expand(1)) | first
        scores = options.scale(found.logit, peak) + token_noise
        again = best_token(found, jnp.where(allowed, scores, -jnp.inf))

        # The tokens above this one lie in the runs whose maxima reach it, so those runs' mass is an
        # upper bound on theirs. That bound accepts most draws without another pass.
        reaching = jnp.where(maxima >= again.logit[:, None], masses, 0).sum(axis=1)
        at_most = lax.psum(reaching, AXIS) - jnp.exp(scale(again.logit))
        kept = (at_most < limit) & (scale(again.logit) >= options.log_min_p) & ~tests_rank
        return _State(attempt + 1, cut & ~kept & again.beats(drawn), again.where(cut, drawn), limit)

    start = _State(jnp.int32(0), wanted, Ranked(floor, jnp.full_like(ties, NO_ID)), 0 * peak)
    return lax.while_loop(lambda state: state.unresolved.any(), iteration, start).drawn.id


def _masses_above(block: jax.Array, by_row: tuple[Ranked, RowOptions, jax.Array]) -> jax.Array:
    """The weight of each run's tokens that beat the row's own, [rows, runs]."""
    drawn, options, peak = by_row
    return per_run(jnp.sum, jnp.where(_above(block, drawn), options.weigh(block, peak), 0))


def _rank(logits: Logits, token: Ranked, needed: jax.Array) -> jax.Array:
    """How many tokens beat this one, [rows], where that is `needed`."""

    def count(block: jax.Array, token: Ranked) -> jax.Array:
        return _above(block, token).sum(axis=1, dtype=jnp.int32)

    own = logits.reduce_blocks(needed, count, token, jnp.zeros_like(token.id))
    total: jax.Array = lax.psum(own, AXIS)
    return total


def _above(block: jax.Array, token: Ranked) -> jax.Array:
    ids = shard_ids(block.shape[1])
    # A token must not beat itself where a penalty rounded its logit in two ways.
    return Ranked(block, ids).beats(token.expand(1)) & (ids != token.id[:, None])


def _gumbel_noise(keys: jax.Array, attempt: jax.Array, runs: int) -> tuple[jax.Array, jax.Array]:
    """[rows, runs] and [rows, RUN]. Each run has its own key, so sharding changes no draw."""

    def row(key: jax.Array) -> jax.Array:
        key = jax.random.fold_in(key, attempt)
        return jax.vmap(lambda label: jax.random.gumbel(jax.random.fold_in(key, label)))(labels)

    labels = jnp.concatenate([jnp.arange(RUN), RUN + shard_ids(runs)])
    noise = jax.vmap(row)(keys)
    return noise[:, RUN:], noise[:, :RUN]


def _kth_logit(logits: Logits, k: jax.Array, needed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A floor that only the first k tokens and their ties reach, and how many do. Both are [rows].

    It is built a bit at a time from the top, with a pass for each. It is -inf where not `needed`.
    """
    State = tuple[jax.Array, jax.Array, jax.Array]

    def try_bit(state: State) -> State:
        bit, floor, count = state
        unsettled = needed & (count != k)
        reach = _rank(logits, Ranked(_float_of(floor | bit), jnp.full_like(k, NO_ID)), unsettled)
        raised = unsettled & (reach >= k)
        return bit >> 1, jnp.where(raised, floor | bit, floor), jnp.where(raised, reach, count)

    def goes_on(state: State) -> jax.Array:
        bit, _, count = state
        return (bit > 0) & (needed & (count != k)).any()

    start = (jnp.uint32(1 << 31), jnp.zeros_like(k, jnp.uint32), jnp.full_like(k, NO_ID))
    _, floor, count = lax.while_loop(goes_on, try_bit, start)
    return _float_of(floor), count


def _float_of(rank: jax.Array) -> jax.Array:
    """Maps unsigned integers onto the floats, in order. Below -inf, all are -inf."""
    found = jnp.where(rank >> 31 == 1, rank ^ jnp.uint32(1 << 31), ~rank).view(jnp.float32)
    return jnp.where(jnp.isnan(found) & (rank >> 31 == 0), -jnp.inf, found)
