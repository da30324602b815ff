"""Picks tokens from logits whose vocabulary is split over the shards, inside `shard_map`.

Tokens rank by logit, and the lower id wins a tie. Top-k keeps the first k. Top-p then keeps each
token whose betters hold less than p of the probability that top-k left, after temperature.
Min-p drops those less than that share as likely as the first.

Nothing is sorted, and the logits are read as few times as can be: a pass reduces each run of 128
ids to one number, a run is picked from those, and then a token from that run. Every row's options
are data, and the work for an option is skipped at run time when no row asks for it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from slipstream_engine.contract import MAX_TOP_LOGPROBS, NO_TOKEN
from slipstream_engine.devices import AXIS
from slipstream_engine.models.decoder import shard_ids
from slipstream_engine.sharding import VOCAB_UNIT as RUN

_NO_ID = 2**31 - 1


class RowOptions(NamedTuple):
    """Each is [rows], apart from the seed."""

    temperature: jax.Array  # Zero is greedy.
    top_k: jax.Array  # Zero keeps all.
    top_p: jax.Array
    log_min_p: jax.Array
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


def sample(raw: jax.Array, options: RowOptions, steered: jax.Array | None = None) -> Sampled:
    """From this shard's logits, [rows, vocab / shards] in float32.

    Tokens come from `steered`, if given, and logprobs always from `raw`.
    """
    logits = raw if steered is None else steered
    # A maximum may drop a NaN, so they are counted.
    has_nan = _total(jnp.isnan(raw), jnp.int32) > 0
    maxima = _per_run(jnp.max, logits)
    peak, run = _best(maxima)
    greedy = run * RUN + _read_run(logits, run).argmax(axis=1)
    usable = jnp.isfinite(peak) & ~has_nan
    draws = usable & (options.temperature > 0)
    tokens = lax.cond(
        draws.any(),
        lambda: jnp.where(draws, _draw(logits, peak, options, draws), greedy),
        lambda: greedy,
    )
    tokens = jnp.where(options.target >= 0, options.target, tokens)
    tokens = jnp.where(usable, tokens, NO_TOKEN)

    def with_logprobs() -> Sampled:
        raw_maxima = maxima if steered is None else _per_run(jnp.max, raw)
        raw_peak = peak if steered is None else _best(raw_maxima)[0]
        return _with_logprobs(raw, raw_maxima, raw_peak, tokens, options.logprobs.max())

    asked = (options.logprobs >= 0).any()
    sampled: Sampled = lax.cond(asked, with_logprobs, lambda: without_logprobs(tokens))
    return sampled


class _Bar(NamedTuple):
    """A place in each row's ranking. Both are [rows]."""

    logit: jax.Array
    token: jax.Array

    def beaten_by(self, logits: jax.Array, ids: jax.Array) -> jax.Array:
        logit, token = self.logit[:, None], self.token[:, None]
        return (logits > logit) | ((logits == logit) & (ids < token))


def _draw(logits: jax.Array, peak: jax.Array, options: RowOptions, draws: jax.Array) -> jax.Array:
    """Rejection sampling, so that the kept set is never built.

    We draw from all tokens and test whether the cuts keep the result. If not, they keep no token
    below it either, so the next draw is from those above. One pass serves both test and draw.
    """
    coldness = 1 / jnp.where(draws, options.temperature, 1)
    cuts_k, cuts_p = draws & (options.top_k > 0), draws & (options.top_p < 1)
    cuts = cuts_k | cuts_p | (draws & (options.log_min_p > -jnp.inf))

    def weigh(x: jax.Array) -> jax.Array:
        return jnp.exp((x - peak[:, None]) * coldness[:, None])

    def draw_above(bar: _Bar, masses: jax.Array, attempt: jax.Array) -> _Bar:
        """The Gumbel-max trick twice: for a run by its mass, and then within it."""
        run_noise, token_noise = _gumbel_noise(options, attempt, masses.shape[1])
        run = _best(jnp.log(masses) + run_noise)[1]
        found = _read_run(logits, run)  # [rows, RUN]
        allowed = bar.beaten_by(found, run[:, None] * RUN + jnp.arange(RUN))
        scores = (found - peak[:, None]) * coldness[:, None] + token_noise
        return _chosen(found, run, jnp.where(allowed, scores, -jnp.inf))

    State = tuple[jax.Array, jax.Array, jax.Array, _Bar]

    def turn(state: State) -> State:
        attempt, _, mass, drawn = state

        def above() -> jax.Array:
            return drawn.beaten_by(logits, shard_ids(logits.shape[1]))

        masses = _per_run(jnp.sum, jnp.where(above(), weigh(logits), 0))  # [rows, runs]
        mass_above = _total(masses)
        mass = jnp.where((attempt == 0) & ~both, mass_above, mass)
        counts = (attempt > 0) & cuts_k.any()
        rank = lax.cond(counts, lambda: _total(above(), jnp.int32), lambda: 0 * options.top_k)
        # The first token is always kept, and weighs 1.
        cut_p = cuts_p & (mass_above >= jnp.maximum(options.top_p * mass, 0.5))
        unlikely = (drawn.logit - peak) * coldness < options.log_min_p
        cut = (attempt == 0) | cut_p | unlikely | (cuts_k & (rank >= options.top_k))
        again = draw_above(drawn, masses, attempt)
        drawn = _Bar(*(jnp.where(cut, *pair) for pair in zip(again, drawn, strict=True)))
        return attempt + 1, (cut & cuts).any(), mass, drawn

    both = cuts_k & cuts_p
    # What top-p is a share of. Without top-k, the first turn finds it.
    mass = lax.cond(
        both.any(), lambda: _top_k_mass(logits, weigh, options.top_k, both), lambda: 0 * peak
    )
    bottom = _Bar(jnp.full_like(peak, -jnp.inf), jnp.zeros_like(options.top_k))
    start = (jnp.int32(0), jnp.bool(True), mass, bottom)
    state: State = lax.while_loop(lambda state: state[1], turn, start)
    return state[3].token


def _gumbel_noise(
    options: RowOptions, attempt: jax.Array, runs: int
) -> tuple[jax.Array, jax.Array]:
    """[rows, runs] and [rows, RUN]. Each run has its own key, so sharding changes no draw."""

    def row(seed: jax.Array, choice: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        for number in (choice, position, attempt):
            key = jax.random.fold_in(key, number)
        return jax.vmap(lambda label: jax.random.gumbel(jax.random.fold_in(key, label)))(labels)

    labels = jnp.concatenate([jnp.arange(RUN), RUN + shard_ids(runs)])
    noise = jax.vmap(row)(options.seed, options.choice, options.position)
    return noise[:, RUN:], noise[:, :RUN]


def _top_k_mass(
    logits: jax.Array, weigh: Callable[[jax.Array], jax.Array], k: jax.Array, needed: jax.Array
) -> jax.Array:
    """The weight of the first k tokens, [rows], where it is `needed`."""
    State = tuple[jax.Array, jax.Array, jax.Array]

    # Builds the highest threshold that k tokens reach, a bit at a time from the top.
    def try_bit(state: State) -> State:
        bit, threshold, count = state
        reach = _total(logits >= _float_of(threshold | bit)[:, None], jnp.int32)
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
    lowest = _float_of(threshold)[:, None]
    kept = weigh(jnp.where(logits >= lowest, logits, -jnp.inf))
    # If more than k reach it, every bit was tried, and the rest are tied with the k-th.
    return _total(kept) - (count - k) * weigh(lowest)[:, 0]


def _with_logprobs(
    logits: jax.Array,
    maxima: jax.Array,
    peak: jax.Array,
    tokens: jax.Array,
    alternatives: jax.Array,
) -> Sampled:
    normalizer = peak + jnp.log(_total(jnp.exp(logits - peak[:, None])))  # [rows]
    State = tuple[jax.Array, _Bar, Sampled]

    def next_best(rank: jax.Array, state: State) -> State:
        maxima, last, out = state  # The maxima are of the tokens not yet taken.
        run = _best(maxima)[1]
        found, ids = _read_run(logits, run), run[:, None] * RUN + jnp.arange(RUN)
        found = jnp.where(last.beaten_by(found, ids - 1), -jnp.inf, found)
        best = _chosen(found, run, found)
        rest = jnp.where(ids == best.token[:, None], -jnp.inf, found).max(axis=1, keepdims=True)
        out = out._replace(
            top_tokens=out.top_tokens.at[:, rank].set(best.token),
            top_logprobs=out.top_logprobs.at[:, rank].set(best.logit - normalizer),
        )
        return jnp.where(shard_ids(maxima.shape[1]) == run[:, None], rest, maxima), best, out

    run = tokens // RUN
    own = _chosen(_read_run(logits, run), run, jnp.arange(RUN) == (tokens % RUN)[:, None])
    out = without_logprobs(tokens)._replace(logprobs=own.logit - normalizer)
    top = _Bar(jnp.full_like(peak, jnp.inf), jnp.zeros_like(tokens))
    state: State = lax.fori_loop(0, alternatives, next_best, (maxima, top, out))
    return state[2]


def without_logprobs(tokens: jax.Array) -> Sampled:
    top = jnp.zeros((len(tokens), MAX_TOP_LOGPROBS), jnp.float32)
    return Sampled(tokens, top[:, 0], top.astype(jnp.int32), top)


def _best(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """From [rows, runs]: each row's highest score, and the first run that has it."""
    best = lax.pmax(scores.max(axis=1), AXIS)
    runs = jnp.where(scores == best[:, None], shard_ids(scores.shape[1]), _NO_ID // RUN)
    return best, lax.pmin(runs.min(axis=1), AXIS)


def _read_run(logits: jax.Array, run: jax.Array) -> jax.Array:
    """One run of each row, [rows, RUN], from whichever shard has it."""
    tiles, row = _tiles(logits), jnp.arange(len(logits))
    _, runs, height, _ = tiles.shape
    local = run - lax.axis_index(AXIS) * runs
    index = (row // height * runs + jnp.clip(local, 0, runs - 1)) * height + row % height
    mine = (local >= 0) & (local < runs)
    whole: jax.Array = lax.psum(jnp.where(mine[:, None], tiles.reshape(-1, RUN)[index], 0), AXIS)
    return whole


def _chosen(found: jax.Array, run: jax.Array, scores: jax.Array) -> _Bar:
    """Of a run's logits, the first with the highest score."""
    index = scores.argmax(axis=1)
    logit = jnp.where(jnp.arange(RUN) == index[:, None], found, -jnp.inf).max(axis=1)
    return _Bar(logit, run * RUN + index)


def _per_run(reduce: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    """[rows, vocab / shards] to [rows, runs]."""
    reduced = reduce(_tiles(x), axis=3).swapaxes(1, 2).reshape(len(x), -1)
    # Or XLA would compute a total of these by another pass over x.
    kept: jax.Array = jax.lax.optimization_barrier(reduced)
    return kept


def _tiles(x: jax.Array) -> jax.Array:
    """[rows / 8, runs, 8, RUN], the order in which a TPU stores it. Any other would be a copy."""
    height = math.gcd(len(x), 8)
    return x.reshape(len(x) // height, height, -1, RUN).swapaxes(1, 2)


def _total(values: jax.Array, dtype: jax.typing.DTypeLike = jnp.float32) -> jax.Array:
    """Each row's sum over all shards."""
    total: jax.Array = lax.psum(values.sum(axis=1, dtype=dtype), AXIS)
    return total


def _float_of(rank: jax.Array) -> jax.Array:
    """Maps unsigned integers onto the floats, in order. Below -inf, all are -inf."""
    found = jnp.where(rank >> 31 == 1, rank ^ jnp.uint32(1 << 31), ~rank).view(jnp.float32)
    return jnp.where(jnp.isnan(found) & (rank >> 31 == 0), -jnp.inf, found)
