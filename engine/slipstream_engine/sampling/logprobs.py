"""The logprobs of the chosen tokens, and of the most likely alternatives."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from slipstream_engine.models.decoder import shard_ids
from slipstream_engine.platform.devices import AXIS
from slipstream_engine.sampling.logits import Logits, best_run, best_token, run_maxima
from slipstream_engine.sampling.records import Ranked, Sampled
from slipstream_engine.sampling.sizes import RUN


def report(
    logits: Logits,
    maxima: jax.Array | None,  # [rows, runs], if they are known already
    tokens: jax.Array,  # [rows]
    alternatives: jax.Array,  # [rows] negative for a row that asks for no logprobs
    width: int,
) -> Sampled:
    asks = alternatives >= 0
    if maxima is None:
        unknown = jnp.zeros((len(tokens), logits.runs), jnp.float32)
        maxima = logits.reduce_blocks(asks, lambda block, _: run_maxima(block), None, unknown)
    peak = lax.pmax(maxima.max(axis=1), AXIS)  # [rows]
    mass = logits.reduce_blocks(
        asks, lambda block, peak: jnp.exp(block - peak[:, None]).sum(1), peak, jnp.ones_like(peak)
    )
    normalizer = peak + jnp.log(lax.psum(mass, AXIS))  # [rows]
    return with_alternatives(logits, maxima, tokens, alternatives, lambda x: x - normalizer, width)


def with_alternatives(
    logits: Logits,
    maxima: jax.Array,  # [rows, runs]
    tokens: jax.Array,  # [rows]
    alternatives: jax.Array,  # [rows]
    logprob_of: Callable[[jax.Array], jax.Array],  # Of one logit for each row.
    width: int,
) -> Sampled:
    State = tuple[jax.Array, Ranked, Sampled]

    def next_best(rank: jax.Array, state: State) -> State:
        maxima, last, out = state  # The maxima are of the tokens not yet taken.
        run = best_run(maxima).id
        found = logits.read_run(run)  # [rows, RUN]
        left = jnp.where(last.expand(1).beats(found), found.logit, -jnp.inf)
        best = best_token(Ranked(left, found.id), left)
        rest = jnp.where(found.id == best.id[:, None], -jnp.inf, left).max(axis=1, keepdims=True)
        out = out._replace(
            top_tokens=out.top_tokens.at[:, rank].set(best.id),
            top_logprobs=out.top_logprobs.at[:, rank].set(logprob_of(best.logit)),
        )
        return jnp.where(shard_ids(logits.runs) == run[:, None], rest, maxima), best, out

    found = logits.read_run(tokens // RUN)
    own = best_token(found, found.id == tokens[:, None])
    out = none(tokens, width)._replace(logprobs=logprob_of(own.logit))
    start = (maxima, Ranked.full(tokens.shape, jnp.inf), out)
    state: State = lax.fori_loop(0, alternatives.max(), next_best, start)
    return state[2]


def none(tokens: jax.Array, width: int) -> Sampled:
    top = jnp.zeros((len(tokens), width), jnp.float32)
    return Sampled(tokens, top[:, 0], top.astype(jnp.int32), top)
