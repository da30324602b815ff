"""The two ways to read logits: a few runs of each row, or whole blocks of the rows that need it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from slipstream_engine.models.decoder import shard_ids
from slipstream_engine.platform.devices import AXIS
from slipstream_engine.sampling.records import NO_ID, Ranked
from slipstream_engine.sampling.sizes import RUN, TILE_ROWS

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class Logits:
    raw: jax.Array  # [rows, vocab / shards] in float32

    @property
    def runs(self) -> int:
        """The number of runs in each row on this shard."""
        return self.raw.shape[1] // RUN

    def maxima(self) -> jax.Array:
        """The largest logit of each run, [rows, runs]. This is one pass."""
        return run_maxima(self.raw)

    def gather(self, runs: jax.Array) -> jax.Array:
        """[rows, n, RUN], from [rows, n] indices among this shard's runs."""
        tiles, row = _tiles(self.raw), jnp.arange(len(runs))[:, None]
        height = tiles.shape[2]
        index = (row // height * self.runs + runs) * height + row % height
        return tiles.reshape(-1, RUN).at[index].get(mode="promise_in_bounds")

    def read_run(self, run: jax.Array) -> Ranked:
        """One run of each row, [rows, RUN], from whichever shard has it."""
        local = run[:, None] - lax.axis_index(AXIS) * self.runs  # [rows, 1]
        found = self.gather(jnp.clip(local, 0, self.runs - 1))[:, 0]
        whole = lax.psum(jnp.where((local >= 0) & (local < self.runs), found, 0), AXIS)
        return Ranked(whole, run[:, None] * RUN + jnp.arange(RUN))

    def reduce_blocks(
        self,
        needed: jax.Array,  # [rows]
        reduce: Callable[[jax.Array, Tree], jax.Array],
        by_row: Tree,
        out: jax.Array,  # [rows, ...]
    ) -> jax.Array:
        """Writes `reduce(logits, by_row)` into `out`, for each block of rows that has one `needed`.

        So a row that needs a pass costs a pass over its block, and not over the step. `reduce` must
        not hold a collective, which would be paid for again in each block.
        """
        height = math.gcd(len(needed), TILE_ROWS)

        def one_block(block: jax.Array, out: jax.Array) -> jax.Array:
            def own(tree: Any) -> Any:
                return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, height), tree)

            first = block * height
            found = self._reduce_block(own, lambda logits: reduce(logits, own(by_row)))
            return lax.dynamic_update_slice_in_dim(out, found, first, 0)

        return for_each(needed.reshape(-1, height).any(axis=1), one_block, out)

    def _reduce_block(
        self, own: Callable[[Any], Any], reduce: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        """`own` slices this block's rows out of any arrays whose first axis is the row."""
        return reduce(own(self.raw))


def for_each(wanted: jax.Array, body: Callable[[jax.Array, Tree], Tree], start: Tree) -> Tree:
    """A loop that runs `body` only for the indices at which `wanted`, [n], is true."""
    indices = jnp.arange(len(wanted))

    def after(index: jax.Array | int) -> jax.Array:
        return jnp.where(wanted & (indices > index), indices, len(wanted)).min()

    return lax.while_loop(
        lambda state: state[0] < len(wanted),
        lambda state: (after(state[0]), body(*state)),
        (after(-1), start),
    )[1]


def run_maxima(logits: jax.Array) -> jax.Array:
    """[rows, runs]. A maximum may drop a NaN, so NaN becomes +inf, which also fails the row."""
    return per_run(jnp.max, jnp.where(jnp.isnan(logits), jnp.inf, logits))


def per_run(reduce: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    """[rows, vocab / shards] to [rows, runs]."""
    reduced = reduce(_tiles(x), axis=3).swapaxes(1, 2).reshape(len(x), -1)
    # The barrier stops XLA from computing a total of these with another pass over x.
    kept: jax.Array = lax.optimization_barrier(reduced)
    return kept


def best_run(scores: jax.Array) -> Ranked:
    """From [rows, runs]: each row's highest score on any shard, and the first run that has it."""
    best = lax.pmax(scores.max(axis=1), AXIS)
    runs = jnp.where(scores == best[:, None], shard_ids(scores.shape[1]), NO_ID // RUN)
    return Ranked(best, lax.pmin(runs.min(axis=1), AXIS))


def best_token(tokens: Ranked, scores: jax.Array) -> Ranked:
    """Picks from each row's tokens, [rows, n], the first with the highest score."""
    chosen = jnp.arange(scores.shape[1]) == scores.argmax(axis=1, keepdims=True)
    logit = jnp.where(chosen, tokens.logit, -jnp.inf).max(axis=1)
    return Ranked(logit, jnp.where(chosen, tokens.id, NO_ID).min(axis=1))


def _tiles(x: jax.Array) -> jax.Array:
    """[rows / 8, runs, 8, RUN], the order in which a TPU stores it. Any other would be a copy."""
    height = math.gcd(len(x), TILE_ROWS)
    return x.reshape(len(x) // height, height, -1, RUN).swapaxes(1, 2)
