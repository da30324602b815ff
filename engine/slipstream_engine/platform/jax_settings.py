"""Shields the engine from the JAX settings of a process that it shares with a trainer."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def default_settings() -> Iterator[None]:
    """Puts JAX's defaults in force, for this thread alone."""
    with (
        jax.enable_x64(False),
        jax.default_matmul_precision(None),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.threefry_partitionable(True),  # A seed's draws depend on it.
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        jax.debug_key_reuse(False),
        # A step's padding and the unused pages may hold anything.
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield
