"""What all parts share: matmuls on one shard, and the sums that join the shards again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp

from slipstream_engine.kernels.interface import Kernels, Matrix, RmsNorm, biased, rms_norm
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.platform.devices import AXIS
from slipstream_engine.quantization import INPUT_UNITS

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class Shard:
    """One shard's view of a step."""

    config: ModelConfig
    kernels: Kernels
    live: jax.Array  # [] how many tokens are real

    def norm(self, gain: jax.Array) -> RmsNorm:
        return RmsNorm(gain, self.config.norm_epsilon)

    def normed(self, x: jax.Array, gain: jax.Array | None) -> jax.Array:
        return x if gain is None else rms_norm(x, gain, self.config.norm_epsilon).astype(x.dtype)

    def project(
        self, x: jax.Array, matrices: Sequence[Matrix], norm: RmsNorm, bias: jax.Array | None = None
    ) -> jax.Array:
        """The products with several matrices, side by side."""
        if len(matrices) == 1:
            return self.kernels.linear(x, matrices[0], self.live, norm, bias=bias)
        parts = [self.kernels.linear(x, matrix, self.live, norm) for matrix in matrices]
        return biased(jnp.concatenate(parts, axis=1), bias)

    def partial_product(self, x: jax.Array, matrix: Matrix) -> jax.Array:
        """This shard's term of a product whose inputs are sharded."""
        return self.kernels.linear(align(x, matrix), matrix, self.live)

    def add_projection(
        self,
        stream: jax.Array,  # [tokens, width]
        x: jax.Array,
        matrix: Matrix,
        bias: jax.Array | None = None,
        gain: jax.Array | None = None,
    ) -> jax.Array:
        """Adds to the residual stream a product of which each shard has a part."""
        if shard_count() == 1 and gain is None:
            return self.kernels.linear(x, matrix, self.live, bias=bias, residual=stream)
        return stream + self.normed(biased(all_reduce(self.partial_product(x, matrix)), bias), gain)

    def embed(self, embedding: Matrix, tokens: jax.Array, width: int) -> jax.Array:
        local = tokens - jax.lax.axis_index(AXIS) * embedding.outputs  # [tokens]
        rows = self.kernels.lookup(embedding, jnp.clip(local, 0, embedding.outputs - 1))
        mine = (local >= 0) & (local < embedding.outputs)
        return all_reduce(jnp.where(mine[:, None], rows, 0))[:, :width]


def shard_count() -> int:
    return jax.lax.axis_size(AXIS)


def align(x: jax.Array, matrix: Matrix) -> jax.Array:
    """Where a shard's inputs begin inside a quantized group, it holds the whole group (see
    `sharding.Part`). This moves them to their place in it, among zeros."""
    (*rows, inputs), unit = x.shape, INPUT_UNITS[matrix.recipe]
    if inputs % unit == 0 or shard_count() == 1:
        return x
    zeros = jnp.zeros((*rows, matrix.inputs), x.dtype)
    start = jax.lax.axis_index(AXIS) * inputs % unit
    return jax.lax.dynamic_update_slice_in_dim(zeros, x, start, axis=len(rows))


def rounded(product: jax.Array) -> jax.Array:
    """The same numbers, which a later sum cannot fuse into a multiply-add.

    In a sum of two products, XLA on a CPU fuses one or the other depending on the bucket, and a
    row's result would then depend on its batch. It drops a barrier too early to prevent that.
    """
    same: jax.Array = jax.lax.platform_dependent(
        product, cpu=lambda x: jnp.where(x == x, x, jnp.nan), default=lambda x: x
    )
    return same


def all_reduce(x: Tree) -> Tree:
    # XLA on a CPU would keep a sum over one device, as a copy and a rendezvous.
    total: Tree = x if shard_count() == 1 else jax.lax.psum(x, AXIS)
    return total
