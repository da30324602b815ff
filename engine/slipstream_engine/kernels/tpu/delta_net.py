"""Gated DeltaNet's decodes in Pallas, which reads each state once and writes it once.

The grid walks the live decodes. Pallas's own pipeline fetches the next one's state and stores the
last one's meanwhile. That is safe in place, since no decode reads a state that another writes.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from slipstream_engine.kernels.reference_delta_net import Picked, Tokens
from slipstream_engine.kernels.tpu.attention import in_place_type
from slipstream_engine.kernels.tpu.blocking import LANES
from slipstream_engine.kernels.tpu.page_stream import Ref

_SPARE_VMEM = 16 * 2**20  # The default limit, which is ample for all but the states.


@dataclass(frozen=True)
class PallasRecurrence:
    """A `Recurrence` for the heads that `blocking.fits_delta_net_kernel` accepts."""

    interpret: Any

    def __call__(
        self, tokens: Tokens, recurrent: jax.Array, decodes: Picked
    ) -> tuple[jax.Array, jax.Array]:
        spans, key_heads, _ = tokens.keys.shape
        group = tokens.values.shape[1] // key_heads
        scalars = (tokens.beta, jnp.exp(tokens.log_decay))
        parts = (*tokens[:3], *(jnp.broadcast_to(x[..., None], (*x.shape, LANES)) for x in scalars))
        # One array takes one copy for each decode: [spans, key_heads, 2 + 3 * group, LANES].
        rows = jnp.concatenate([x.reshape(spans, key_heads, -1, LANES) for x in parts], axis=2)
        output = jax.ShapeDtypeStruct((spans, key_heads, group, LANES), jnp.float32)
        # A pipeline always stores its last block. With no decodes, that is state 0 as it was read.
        read, write = (jnp.where(decodes.live > 0, x, 0) for x in (decodes.read, decodes.write))
        read = jnp.where(decodes.is_new, write, read)

        def block(array: Any, index: Any) -> pl.BlockSpec:
            return pl.BlockSpec((None, *array.shape[1:]), lambda *at: (index(*at), 0, 0, 0))

        def own(decode: Any, *_: Ref) -> Any:
            return decode

        state_bytes = math.prod(recurrent.shape[1:]) * recurrent.dtype.itemsize
        answers, recurrent = pl.pallas_call(
            functools.partial(_kernel, group=group),
            out_shape=(output, in_place_type(recurrent)),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=4,
                grid=(jnp.maximum(decodes.live, 1),),
                in_specs=(block(rows, own), block(recurrent, lambda i, read, *_: read[i])),
                out_specs=(block(output, own), block(recurrent, lambda i, _, write, *__: write[i])),
            ),
            input_output_aliases={5: 1},
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("arbitrary",),
                vmem_limit_bytes=4 * state_bytes + _SPARE_VMEM,  # Two are on their way each way.
            ),
            interpret=self.interpret,
            name="gated_delta_net",
        )(read, write, decodes.is_new.astype(jnp.int32), decodes.live[None], rows, recurrent)
        return answers.reshape(tokens.values.shape), recurrent


def _kernel(
    _read: Ref,
    _write: Ref,
    is_new: Ref,  # [spans]
    live: Ref,  # [1]
    rows: Ref,  # [key_heads, 2 + 3 * group, LANES] the query, the key, values, betas and decays
    before: Ref,  # [value_heads, LANES, LANES]
    answers: Ref,  # [key_heads, group, LANES]
    after: Ref,
    *,
    group: int,
) -> None:
    starts_from_zeros, is_idle = is_new[pl.program_id(0)] != 0, live[0] == 0

    def advance(key_head: Any, _: None) -> None:
        def row(index: int) -> Any:
            return rows[key_head, pl.ds(index, 1), :]

        # A key runs down a state's rows, and is the same in each of its columns.
        query, key = (jnp.broadcast_to(row(index), (LANES, LANES)).T for index in (0, 1))
        for member in range(group):
            value, beta, decay = (row(2 + part * group + member) for part in range(3))
            head = key_head * group + member
            old = before[head]
            state = jnp.where(starts_from_zeros, 0.0, old) * decay
            state += key * (beta * (value - jnp.sum(key * state, axis=0, keepdims=True)))
            after[head] = jnp.where(is_idle, old, state)
            answers[key_head, pl.ds(member, 1), :] = jnp.sum(query * state, axis=0, keepdims=True)

    lax.fori_loop(0, rows.shape[0], advance, None)
