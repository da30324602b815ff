"""Chooses each row's token, in the cheapest way that its options allow.

Tokens rank by logit, and the lower id wins a tie. Top-k keeps the first k. Top-p then keeps a token
if the tokens above it hold less than p of the probability that top-k left, after temperature. Min-p
drops tokens that are less than that share as likely as the first.

Nothing is sorted, and the logits are read as few times as can be. One pass finds the largest logit
of each run of 128 ids, which is all that a greedy row needs. Every row's options are data, and the
work for an option is skipped at run time when no row asks for it. A row's own options decide how it
is drawn, so the other rows cannot change its token. `planning/sampler_work.py` counts this work.
"""

import jax
import jax.numpy as jnp
from jax import lax

from slipstream_engine.contract import NO_TOKEN
from slipstream_engine.sampling import logprobs, processed_logprobs, rejection, shortlist
from slipstream_engine.sampling.logits import Logits, best_run
from slipstream_engine.sampling.records import DEFAULT_REPORTING, Reporting, RowOptions, Sampled
from slipstream_engine.sampling.sizes import RUN, SHORTLIST


def sample(
    raw: jax.Array,
    options: RowOptions,
    processed: Logits | None = None,
    reporting: Reporting = DEFAULT_REPORTING,
) -> Sampled:
    """Samples from this shard's logits, [rows, vocab / shards] in float32.

    Tokens come from `processed`, if given, and logprobs from `raw` unless `reporting` says so.
    """
    logits = processed or Logits(raw)
    maxima = logits.maxima()  # [rows, runs]
    peak, run = best_run(maxima)
    greedy = run * RUN + logits.read_run(run).logit.argmax(axis=1)
    usable = jnp.isfinite(peak)
    draws = usable & (options.temperature > 0)

    def draw() -> jax.Array:
        keys = jax.vmap(_key)(options.seed, options.choice, options.position)
        listed = draws & (options.top_k > 0) & (options.top_k <= SHORTLIST)
        unlisted = draws & ~listed
        tokens: jax.Array = lax.cond(
            listed.any(),
            lambda: jnp.where(
                listed, shortlist.draw(logits, maxima, options, keys, listed), greedy
            ),
            lambda: greedy,
        )
        drawn = rejection.draw(logits, maxima, peak, options, keys, unlisted)
        return jnp.where(unlisted, drawn, tokens)

    tokens = lax.cond(draws.any(), draw, lambda: greedy)
    tokens = jnp.where(options.target >= 0, options.target, tokens)
    tokens = jnp.where(usable, tokens, NO_TOKEN)

    def report() -> Sampled:
        if reporting.is_processed:
            return processed_logprobs.report(logits, maxima, peak, tokens, options, reporting.width)
        known = None if processed else maxima
        return logprobs.report(Logits(raw), known, tokens, options.logprobs, reporting.width)

    sampled: Sampled = lax.cond(
        (options.logprobs >= 0).any(), report, lambda: logprobs.none(tokens, reporting.width)
    )
    return sampled


def _key(seed: jax.Array, choice: jax.Array, position: jax.Array) -> jax.Array:
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(key, choice), position)
