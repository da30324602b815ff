"""Runs the Pallas kernel for Gated DeltaNet against XLA, before any request depends on it.

Both get the model's own shapes and number of states, on every chip of the mesh. Every state that a
step has no reason to read is NaN.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.stages import Lowered

from slipstream_engine.contract import Limits
from slipstream_engine.errors import KernelFault
from slipstream_engine.kernels import reference_delta_net
from slipstream_engine.kernels.interface import DeltaNetWeights, Spans
from slipstream_engine.kernels.shapes import DeltaNet
from slipstream_engine.kernels.tpu.blocking import fits_delta_net_kernel
from slipstream_engine.platform.devices import AXIS, wait_for_hosts
from slipstream_engine.runtime import compilation, programs
from slipstream_engine.weights.model import Model

_EPSILON = 1e-6
_CHUNK = 5  # The tokens of a span that is not a decode.
# The largest difference, relative to 1 + the value. An output may be rounded to the next bfloat16,
# before the norm and after it. A state is float32.
_TOLERANCES = {"outputs": 0.03, "states": 0.001}


class _Step(NamedTuple):
    spans: Spans
    indices: Any  # [spans, 2]
    is_read: Any  # [states]


def check_delta_net(
    model: Model, limits: Limits, select_programs: programs.ProgramFilter = list
) -> None:
    """Raises `KernelFault` if the two disagree, in the smallest bucket or the largest."""
    whole = model.config.delta_net
    if not (whole and model.kernels.name == "pallas" and fits_delta_net_kernel(whole)):
        return
    shape = whole.per_shard(model.mesh.size)
    wanted = select_programs(programs.start_up_programs(model, limits))
    steps = {
        x.size: list(_steps(x.size, min(x.size, limits.max_sequences), limits.pools.states))
        for x in programs.smallest_and_largest(wanted)
        if x.kind == "forward"
    }
    lowerings = [functools.partial(_lower, model, shape, own[0]) for own in steps.values()]
    with compilation.as_program_errors(model, running=False):
        compiled = compilation.compile_all(lowerings, "Checking Gated DeltaNet", "check_kernels")
    wait_for_hosts(model.mesh)
    for program, (tokens, own) in zip(compiled, steps.items(), strict=True):
        for step in own:
            with compilation.as_program_errors(model, running=True):
                errors = np.asarray(program(step))
            for (part, tolerance), error in zip(_TOLERANCES.items(), errors, strict=True):
                if error > tolerance:
                    size = f"by up to {error:.1%}" if np.isfinite(error) else "in what is finite"
                    raise KernelFault(
                        f"the pallas Gated DeltaNet's {part} disagree with XLA's {size} "
                        f"(in a step of {tokens} tokens, with {step.spans.live} of its spans live)"
                    )


def _steps(tokens: int, spans: int, states: int) -> Iterator[_Step]:
    """As many decodes in place as fit. Then a lone chunk, which leaves the kernel nothing to do.
    Then a chunk among decodes that are new, that stay in place, and that fork from one state."""
    order = np.random.default_rng(0).permutation(states).tolist()
    most, chunk = min(spans, states), min(_CHUNK, tokens)
    in_place = [(1, 7, state, state) for state in order[:most]]
    yield _step(in_place, tokens, spans, states)
    yield _step([(chunk, 7, 0, states - 1)], tokens, spans, states)
    shared, *others = order
    mixed = [
        (chunk if index == 3 else 1, 7 * (index % 4 != 2), own if index % 4 > 1 else shared, own)
        for index, own in enumerate(others[: min(most, tokens - chunk + 1)])
    ]
    yield _step(mixed, tokens, spans, states)


def _step(pieces: list[tuple[int, int, int, int]], tokens: int, spans: int, states: int) -> _Step:
    """A piece is a length, a first position, the state to read and the state to write."""
    starts, positions = np.zeros(spans + 1, np.int32), np.zeros(tokens, np.int32)
    indices, is_read = np.zeros((spans, 2), np.int32), np.zeros(states, np.bool_)
    for span, (length, first, read, write) in enumerate(pieces):
        starts[span + 1 :] += length
        positions[starts[span] : starts[span + 1]] = first + np.arange(length)
        indices[span] = read, write
        is_read[read] |= first > 0
    fields: Any = (np.int32(len(pieces)), starts, positions, np.zeros((spans, 1), np.int32))
    return _Step(Spans(*fields), indices, is_read)


def _lower(model: Model, shape: DeltaNet, example: _Step) -> Lowered:
    """Lowers a program from a step to its errors, in the order of `_TOLERANCES`."""
    tokens = len(example.spans.positions)

    def errors(step: _Step) -> jax.Array:
        seeds = iter(jax.random.split(jax.random.key(0), 8))

        def random(*sizes: int) -> jax.Array:
            return jax.random.uniform(next(seeds), sizes, minval=-1)

        def states(one: Any) -> jax.Array:
            is_read = step.is_read.reshape(-1, *[1] * one.ndim)
            return jnp.where(is_read, random(len(is_read), *one.shape), jnp.nan)

        sizes = (shape.channels * shape.taps, *[shape.value_heads] * 2, shape.value_size)
        arguments = (
            (3 * random(tokens, shape.channels + shape.value_width)).astype(model.dtype),
            random(tokens, 2 * shape.value_heads),
            DeltaNetWeights(*map(random, sizes)),
            jax.tree.map(states, model.kernels.state_type(shape)),
            step.spans,
            step.indices,
        )
        output, after = model.kernels.gated_delta_net(*arguments, shape, _EPSILON)
        expected, wanted = reference_delta_net.gated_delta_net(*arguments, shape, _EPSILON)
        found = [_error(output, expected), jnp.maximum(*map(_error, after, wanted))]
        largest: jax.Array = lax.pmax(jnp.stack(found), AXIS)
        return largest

    types = model.replicated_like(example)
    return programs.lower(model, errors, (types,), PartitionSpec())


def _error(found: jax.Array, expected: jax.Array) -> jax.Array:
    """It is infinite if only one of them has NaN somewhere."""
    found, expected = found.astype(jnp.float32), expected.astype(jnp.float32)
    errors = jnp.abs(found - expected) / (1 + jnp.abs(expected))
    unwritten = jnp.isnan(found) & jnp.isnan(expected)
    return jnp.where(unwritten, 0, jnp.where(jnp.isnan(errors), jnp.inf, errors)).max()
