"""Picks tokens from logits whose vocabulary is split over the shards, inside `shard_map`.

Tokens rank by logit, and the lower id wins a tie. Top-k keeps the first k. Top-p then keeps each
token whose betters hold less than p of the probability that top-k left, after temperature.

Nothing is sorted. Every row's options are data, and the work for an option is skipped at run time
when no row asks for it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from slipstream_engine.contract import MAX_TOP_LOGPROBS, NO_TOKEN
from slipstream_engine.devices import AXIS
from slipstream_engine.models.decoder import shard_ids
from slipstream_engine.sharding import VOCAB_UNIT

_NO_ID = 2**31 - 1


class RowOptions(NamedTuple):
    """Each is [rows], apart from the seed."""

    temperature: jax.Array  # Zero is greedy.
    top_k: jax.Array  # Zero keeps all.
    top_p: jax.Array
    seed: jax.Array  # [rows, 2] uint32
    choice: jax.Array
    position: jax.Array
    target: jax.Array  # The token to score, or negative to draw one.
    logprobs: jax.Array  # How many alternatives to report, or negative for no logprobs.


class Sampled(NamedTuple):
    tokens: jax.Array  # [rows]
    logprobs: jax.Array  # [rows]
    top_tokens: jax.Array  # [rows, MAX_TOP_LOGPROBS]
    top_logprobs: jax.Array  # [rows, MAX_TOP_LOGPROBS]


def sample(logits: jax.Array, options: RowOptions) -> Sampled:
    """From this shard's logits, [rows, vocab / shards] in float32."""
    peak, greedy = _best(logits)
    # A maximum across shards may drop a NaN, so they are counted.
    usable = jnp.isfinite(peak) & (_total(jnp.isnan(logits), jnp.int32) == 0)
    draws = usable & (options.temperature > 0)
    tokens = lax.cond(
        draws.any(),
        lambda: jnp.where(draws, _draw(logits, peak, options, draws), greedy),
        lambda: greedy,
    )
    tokens = jnp.where(options.target >= 0, options.target, tokens)
    tokens = jnp.where(usable, tokens, NO_TOKEN)
    sampled: Sampled = lax.cond(
        (options.logprobs >= 0).any(),
        lambda: _with_logprobs(logits, peak, tokens, options.logprobs.max()),
        lambda: _without_logprobs(tokens),
    )
    return sampled


def _draw(logits: jax.Array, peak: jax.Array, options: RowOptions, draws: jax.Array) -> jax.Array:
    """The Gumbel-max trick, over the tokens that the cuts keep.

    The kept set is never built. We take the winner among all tokens and test whether it is kept.
    If not, neither is any token below it, so the search goes on among those above. With the noise
    held fixed this ends at the kept set's own winner, mostly in the first round.
    """
    scaled = (logits - peak[:, None]) / jnp.where(draws, options.temperature, 1)[:, None]
    noisy = scaled + _gumbel_noise(options, logits.shape[1])  # [rows, vocab]
    winner = _best(noisy)[1]
    cuts_k, cuts_p = draws & (options.top_k > 0), draws & (options.top_p < 1)

    def within_cuts() -> jax.Array:
        weights = jnp.exp(scaled)
        max_rank = jnp.where(cuts_k, options.top_k, _NO_ID)
        mass = _top_k_mass(logits, weights, options.top_k, cuts_k & cuts_p)
        max_mass = jnp.where(cuts_p, options.top_p * mass, jnp.inf)

        def judge(tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
            above = _ranks_above(logits, _logit_of(logits, tokens), tokens)
            rank, mass_above = _total(above, jnp.int32), _total(jnp.where(above, weights, 0))
            return tokens, (rank >= max_rank) | ((rank > 0) & (mass_above >= max_mass))

        def retry(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            tokens, cut = state
            above = _ranks_above(logits, _logit_of(logits, tokens), tokens)
            return judge(jnp.where(cut, _best(jnp.where(above, noisy, -jnp.inf))[1], tokens))

        return lax.while_loop(lambda state: state[1].any(), retry, judge(winner))[0]

    tokens: jax.Array = lax.cond((cuts_k | cuts_p).any(), within_cuts, lambda: winner)
    return tokens


def _gumbel_noise(options: RowOptions, vocab: int) -> jax.Array:
    """[rows, vocab]. Each run of ids has its own key, so that sharding does not change a draw."""

    def row(seed: jax.Array, choice: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, choice), position)
        keys = jax.vmap(lambda run: jax.random.fold_in(key, run))(shard_ids(vocab // VOCAB_UNIT))
        return jax.vmap(lambda key: jax.random.gumbel(key, (VOCAB_UNIT,)))(keys).reshape(vocab)

    return jax.vmap(row)(options.seed, options.choice, options.position)


def _top_k_mass(
    logits: jax.Array, weights: jax.Array, k: jax.Array, needed: jax.Array
) -> jax.Array:
    """The weight of the first k tokens where `needed`, and of all tokens elsewhere: [rows]."""
    State = tuple[jax.Array, jax.Array, jax.Array]

    # Builds the highest threshold that k tokens reach, a bit at a time from the top.
    def try_bit(state: State) -> State:
        bit, threshold, count = state
        reach = _total(_ordered_bits(logits) >= (threshold | bit)[:, None], jnp.int32)
        raised = needed & (reach >= k) & (count != k)
        return (
            bit >> 1,
            jnp.where(raised, threshold | bit, threshold),
            jnp.where(raised, reach, count),
        )

    def unsettled(state: State) -> jax.Array:
        bit, _, count = state
        return (bit > 0) & (needed & (count != k)).any()

    start = (jnp.uint32(1 << 31), jnp.zeros_like(k, jnp.uint32), jnp.full_like(k, _NO_ID))
    _, threshold, count = lax.while_loop(unsettled, try_bit, start)
    kept = _ordered_bits(logits) >= threshold[:, None]
    # If more than k reach it, the rest are tied with the k-th and weigh what it does.
    lightest = -lax.pmax(jnp.where(kept, -weights, -1).max(axis=1), AXIS)
    mass: jax.Array = (
        _total(jnp.where(kept, weights, 0)) - jnp.where(needed, count - k, 0) * lightest
    )
    return mass


def _with_logprobs(
    logits: jax.Array, peak: jax.Array, tokens: jax.Array, alternatives: jax.Array
) -> Sampled:
    normalizer = peak + jnp.log(_total(jnp.exp(logits - peak[:, None])))  # [rows]
    State = tuple[jax.Array, jax.Array, Sampled]

    def next_best(rank: jax.Array, state: State) -> State:
        logit, token, out = state
        taken = _ranks_above(logits, logit, token + 1)
        logit, token = _best(jnp.where(taken, -jnp.inf, logits))
        out = out._replace(
            top_tokens=out.top_tokens.at[:, rank].set(token),
            top_logprobs=out.top_logprobs.at[:, rank].set(logit - normalizer),
        )
        return logit, token, out

    out = _without_logprobs(tokens)._replace(logprobs=_logit_of(logits, tokens) - normalizer)
    start = (jnp.full_like(peak, jnp.inf), jnp.zeros_like(tokens), out)
    state: State = lax.fori_loop(0, alternatives, next_best, start)
    return state[2]


def _without_logprobs(tokens: jax.Array) -> Sampled:
    top = jnp.zeros((len(tokens), MAX_TOP_LOGPROBS), jnp.float32)
    return Sampled(tokens, top[:, 0], top.astype(jnp.int32), top)


def _best(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's highest score, and the lowest id that has it."""
    best = lax.pmax(scores.max(axis=1), AXIS)
    ids = jnp.where(scores == best[:, None], shard_ids(scores.shape[1]), _NO_ID)
    return best, lax.pmin(ids.min(axis=1), AXIS)


def _ranks_above(logits: jax.Array, logit: jax.Array, token: jax.Array) -> jax.Array:
    """[rows, vocab]: which tokens outrank each row's `token`, whose logit is `logit`."""
    wins_tie = shard_ids(logits.shape[1]) < token[:, None]
    return (logits > logit[:, None]) | ((logits == logit[:, None]) & wins_tie)


def _logit_of(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    vocab = logits.shape[1]
    local = tokens - lax.axis_index(AXIS) * vocab
    found = jnp.take_along_axis(logits, local[:, None], axis=1, mode="clip")[:, 0]
    logit: jax.Array = lax.psum(jnp.where((local >= 0) & (local < vocab), found, 0), AXIS)
    return logit


def _total(values: jax.Array, dtype: jax.typing.DTypeLike = jnp.float32) -> jax.Array:
    total: jax.Array = lax.psum(values.sum(axis=1, dtype=dtype), AXIS)
    return total


def _ordered_bits(x: jax.Array) -> jax.Array:
    """Unsigned integers in the same order as the floats."""
    bits = x.view(jnp.uint32)
    return jnp.where(bits >> 31 == 1, ~bits, bits | jnp.uint32(1 << 31))
