"""The sampler's inputs and outputs, and the order in which it ranks tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from slipstream_engine.contract import Limits
from slipstream_engine.sizes import DEFAULT_MAX_LOGPROBS

NO_ID = 2**31 - 1  # Any real id wins a tie with this one.


class RowOptions(NamedTuple):
    """Each row's sampling parameters, [rows]. runtime/batch.py packs them from `Sampling`."""

    temperature: jax.Array  # Zero is greedy.
    top_k: jax.Array  # Zero keeps all. With 1, the temperature is zero too.
    top_p: jax.Array
    log_min_p: jax.Array
    seed: jax.Array  # [rows, 2] uint32
    choice: jax.Array
    position: jax.Array
    target: jax.Array  # The token to score, or negative to draw one.
    logprobs: jax.Array  # How many alternatives to report, or negative for no logprobs.

    def weigh(self, logits: jax.Array, peak: jax.Array) -> jax.Array:
        """The probabilities of [rows, n] logits, as multiples of that of each row's `peak`."""
        return jnp.exp(self.scale(logits, peak))

    def scale(self, logits: jax.Array, peak: jax.Array) -> jax.Array:
        """The logarithm of `weigh`."""
        inverse_temperature = 1 / jnp.where(self.temperature > 0, self.temperature, 1)
        return (logits - peak[:, None]) * inverse_temperature[:, None]

    def top_p_limit(self, mass: jax.Array) -> jax.Array:
        """Top-p keeps a token if those above it weigh less than this, [rows], out of `mass`."""
        # The first token is always kept, and weighs 1.
        return jnp.where(self.top_p < 1, jnp.maximum(self.top_p * mass, 0.5), jnp.inf)


class Reporting(NamedTuple):
    """Which logprobs a program reports. It is fixed when the program is compiled."""

    width: int = DEFAULT_MAX_LOGPROBS  # Room for each row's alternatives.
    is_processed: bool = False

    @staticmethod
    def of(limits: Limits) -> "Reporting":
        # JAX cannot trace a write into an empty array, even in a loop that never runs.
        return Reporting(max(1, limits.max_logprobs), limits.logprobs_mode == "processed_logprobs")


DEFAULT_REPORTING = Reporting()


class Sampled(NamedTuple):
    tokens: jax.Array  # [rows]
    logprobs: jax.Array  # [rows]
    top_tokens: jax.Array  # [rows, Reporting.width]
    top_logprobs: jax.Array  # [rows, Reporting.width]


class Ranked(NamedTuple):
    """Tokens, or runs, with their logits. The higher logit ranks first, and then the lower id."""

    logit: jax.Array
    id: jax.Array

    def beats(self, other: "Ranked") -> jax.Array:
        return (self.logit > other.logit) | ((self.logit == other.logit) & (self.id < other.id))

    def where(self, condition: jax.Array, other: "Ranked") -> "Ranked":
        return Ranked(*(jnp.where(condition, *pair) for pair in zip(self, other, strict=True)))

    def expand(self, axis: int) -> "Ranked":
        return Ranked(*(jnp.expand_dims(x, axis) for x in self))

    @staticmethod
    def full(shape: tuple[int, ...], logit: float) -> "Ranked":
        return Ranked(jnp.full(shape, logit, jnp.float32), jnp.full(shape, NO_ID, jnp.int32))
