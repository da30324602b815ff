"""Logprobs of the distribution that a row drew from, for --logprobs-mode processed_logprobs.

A draw never needs to know what the kept tokens weigh together, and these logprobs do. Each cut
keeps a start of the ranking, so that weight and the number of kept tokens say all about it. A row
with a small top-k takes them from its shortlist. Other rows find their lowest kept logit by
bisection, at a pass for each step, and a row with no cut takes one pass.

A greedy row draws nothing. As in vLLM, it reports its processed logits at a temperature of 1, with
no cut. A row that scores a target is greedy and has no processors, so it reports the model's own.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from slipstream_engine.platform.devices import AXIS
from slipstream_engine.sampling import logprobs, shortlist
from slipstream_engine.sampling.logits import Logits
from slipstream_engine.sampling.records import RowOptions, Sampled
from slipstream_engine.sampling.sizes import SHORTLIST


class _Kept(NamedTuple):
    """A start of each row's ranking. Each is [rows] in float32, which counts exactly to 2**24."""

    mass: jax.Array  # In multiples of the first token's probability.
    size: jax.Array
    lowest: jax.Array  # The logit of its last token.

    def where(self, condition: jax.Array, other: "_Kept") -> "_Kept":
        return _Kept(*(jnp.where(condition, *pair) for pair in zip(self, other, strict=True)))


def report(
    logits: Logits,
    maxima: jax.Array,  # [rows, runs]
    peak: jax.Array,  # [rows]
    tokens: jax.Array,  # [rows]
    options: RowOptions,
    width: int,
) -> Sampled:
    """An alternative that could not have been drawn has the logprob -inf."""
    mass, size = _mass_and_size(logits, maxima, peak, options)

    def logprob_of(logit: jax.Array) -> jax.Array:
        return options.scale(logit[:, None], peak)[:, 0] - jnp.log(mass)

    found = logprobs.with_alternatives(logits, maxima, tokens, options.logprobs, logprob_of, width)
    is_kept = jnp.arange(width) < size[:, None]  # [rows, width]
    return found._replace(top_logprobs=jnp.where(is_kept, found.top_logprobs, -jnp.inf))


def _mass_and_size(
    logits: Logits, maxima: jax.Array, peak: jax.Array, options: RowOptions
) -> tuple[jax.Array, jax.Array]:
    """Of the tokens that each row keeps, [rows]. The size is infinite for a row with no cut."""
    asks = (options.logprobs >= 0) & jnp.isfinite(peak)
    draws = asks & (options.temperature > 0)
    only_first = asks & (options.top_k == 1)
    listed = draws & (options.top_k > 0) & (options.top_k <= SHORTLIST)
    has_cut = (options.top_k > 0) | (options.top_p < 1) | (options.log_min_p > -jnp.inf)
    searched, whole = draws & has_cut & ~listed, asks & ~only_first & ~(draws & has_cut)

    def total(block: jax.Array, by_row: tuple[RowOptions, jax.Array]) -> jax.Array:
        return by_row[0].weigh(block, by_row[1]).sum(axis=1)

    def from_list() -> jax.Array:
        _, scaled, kept = shortlist.kept_tokens(logits, maxima, options, listed)
        kept &= scaled > -jnp.inf  # These are the places beyond top-k.
        mass = jnp.where(kept, jnp.exp(scaled), 0).sum(axis=1)
        return jnp.stack([mass, kept.sum(axis=1, dtype=jnp.float32)])

    ones = jnp.ones_like(peak)
    mass = lax.psum(logits.reduce_blocks(whole, total, (options, peak), ones), AXIS)
    found = jnp.where(whole, jnp.stack([mass, jnp.inf * ones]), 1)  # [2, rows]
    found = lax.cond(listed.any(), lambda: jnp.where(listed, from_list(), found), lambda: found)
    found = lax.cond(
        searched.any(),
        lambda: jnp.where(searched, _from_search(logits, peak, options, searched), found),
        lambda: found,
    )
    return found[0], found[1]


def _from_search(
    logits: Logits, peak: jax.Array, options: RowOptions, needed: jax.Array
) -> jax.Array:
    """The mass and the size, [2, rows], where they are `needed`."""
    # Top-p is a share of what top-k leaves, whatever min-p drops. So min-p is measured apart.
    uncut = options._replace(log_min_p=jnp.full_like(peak, -jnp.inf))
    has_min_p, no_floor = options.log_min_p > -jnp.inf, uncut.log_min_p
    by_min_p, _ = _above(logits, no_floor, peak, options, needed & has_min_p)
    ranks = needed & ((options.top_k > 0) | (options.top_p < 1))
    everything, _ = _above(logits, no_floor, peak, uncut, ranks)

    def cut(stage: jax.Array, kept: _Kept) -> _Kept:
        """Top-k and then top-p. They share a loop, so that the search is compiled once."""
        max_size = jnp.where((stage == 0) & (options.top_k > 0), options.top_k, jnp.inf)
        max_mass = jnp.where(stage == 1, options.top_p_limit(kept.mass), jnp.inf)
        cuts = needed & ((max_size < kept.size) | (max_mass < kept.mass))
        return _narrowed(logits, peak, uncut, kept, max_size, max_mass, cuts).where(cuts, kept)

    kept: _Kept = lax.fori_loop(0, 2, cut, everything)
    kept = by_min_p.where(has_min_p & (~ranks | (by_min_p.size < kept.size)), kept)
    return jnp.stack([kept.mass, kept.size])


def _narrowed(
    logits: Logits,
    peak: jax.Array,  # [rows], as are the rest
    options: RowOptions,
    kept: _Kept,
    max_size: jax.Array,
    max_mass: jax.Array,
    needed: jax.Array,
) -> _Kept:
    """Keeps each token of `kept` for which those above it stay below both limits.

    The answer's lowest logit lies from `outer.lowest` to `highest`. Each pass halves that range and
    then shrinks it to logits that occur, so the search ends once it has parted two neighbours.
    """
    State = tuple[_Kept, _Kept, jax.Array]

    def is_open(state: State) -> jax.Array:
        outer, _, highest = state
        return needed & (outer.lowest < highest)

    def halve(state: State) -> State:
        outer, inner, highest = state  # `inner` has the tokens above `highest`.
        middle, searches = outer.lowest / 2 + highest / 2, is_open(state)
        middle = jnp.where(middle < highest, jnp.maximum(middle, outer.lowest), outer.lowest)
        above, next_logit = _above(logits, middle, peak, options, searches)
        has_room = (above.size < max_size) & (above.mass < max_mass)
        return (
            above.where(searches & ~has_room, outer),
            above.where(searches & has_room, inner),
            jnp.where(searches & has_room, next_logit, highest),
        )

    nothing = _Kept(jnp.zeros_like(peak), jnp.zeros_like(peak), peak)
    outer, inner, _ = lax.while_loop(lambda x: is_open(x).any(), halve, (kept, nothing, peak))
    # The tokens between the two are tied, and only as many of them stay as the limits allow.
    weight = options.weigh(outer.lowest[:, None], peak)[:, 0]
    room = jnp.minimum(max_size - inner.size, jnp.ceil((max_mass - inner.mass) / weight))
    ties = jnp.minimum(outer.size - inner.size, room)
    return _Kept(inner.mass + ties * weight, inner.size + ties, outer.lowest)


def _above(
    logits: Logits, floor: jax.Array, peak: jax.Array, options: RowOptions, needed: jax.Array
) -> tuple[_Kept, jax.Array]:
    """The tokens above `floor` that min-p keeps, and the highest logit of the rest. All [rows]."""

    def tally(block: jax.Array, by_row: tuple[jax.Array, jax.Array, RowOptions]) -> jax.Array:
        floor, peak, options = by_row
        scaled = options.scale(block, peak)
        inside = (block > floor[:, None]) & (scaled >= options.log_min_p[:, None])
        columns = [
            jnp.where(inside, jnp.exp(scaled), 0).sum(axis=1),
            inside.sum(axis=1, dtype=jnp.float32),
            jnp.where(inside, -block, -jnp.inf).max(axis=1),
            jnp.where(inside, -jnp.inf, block).max(axis=1),
        ]
        return jnp.stack(columns, axis=1)

    unknown = jnp.zeros((len(peak), 4), jnp.float32)
    own = logits.reduce_blocks(needed, tally, (floor, peak, options), unknown)
    sums, extremes = lax.psum(own[:, :2], AXIS), lax.pmax(own[:, 2:], AXIS)
    return _Kept(sums[:, 0], sums[:, 1], -extremes[:, 0]), extremes[:, 1]
