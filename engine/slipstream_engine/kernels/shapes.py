"""The types that a model's config and the kernels share. Plain data, and no JAX."""

from dataclasses import dataclass, replace
from typing import Literal

Activation = Literal["silu", "gelu_tanh", "swigluoai"]


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """The sizes of a Gated DeltaNet layer. Neighbouring value heads share a query and a key."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # Of the causal convolution.

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """The convolution's, which are the queries, the keys and then the values."""
        return 2 * self.key_width + self.value_width

    def per_shard(self, shards: int) -> "DeltaNet":
        return replace(
            self, key_heads=self.key_heads // shards, value_heads=self.value_heads // shards
        )
