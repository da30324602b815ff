"""Runs a small layer of experts against NumPy, before any request depends on the device's.

It has the model's recipes, activation and routing. Its matrices are small, since the host has to
quantize them and to multiply by them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from numpy.typing import NDArray

from slipstream_engine.errors import KernelFault
from slipstream_engine.kernels.interface import GatedActivation, Matrix
from slipstream_engine.planning.matmuls import expert_work
from slipstream_engine.platform.devices import wait_for_hosts
from slipstream_engine.quantization import (
    INT4_GROUPS,
    MXFP4_BIAS,
    MXFP4_MAGNITUDES,
    ZERO_STEPS,
    Recipe,
    quantize,
)
from slipstream_engine.runtime import compilation, programs
from slipstream_engine.weights.model import Model

_WIDTH = 256
_BUCKET, _LIVE = 256, 250  # An expert may then have more rows than one tile takes.
# The largest error of a token, relative to the usual size of a result. It is about three times what
# w8a8's rounding gives on a CPU.
_TOLERANCE = 0.1


def check_experts(model: Model) -> None:
    """Raises `KernelFault` if the two disagree."""
    if work := expert_work(model):
        for recipe in sorted({matmul.recipe for matmul in (*work.gate_up, *work.down)}):
            if not (error := _largest_error(model, recipe)) <= _TOLERANCE:
                size = f"by up to {error:.0%}" if np.isfinite(error) else "and are not finite"
                raise KernelFault(
                    f"the device's experts disagree with NumPy's {size} "
                    f"(with {'unquantized' if recipe == 'none' else recipe} weights)"
                )


def _largest_error(model: Model, recipe: Recipe) -> float:
    config, kernels, rng = model.config, model.kernels, np.random.default_rng(0)
    assert config.experts
    k, renormalize = config.experts.per_token, config.experts.renormalize
    held, activation = k + 1, GatedActivation(config.activation, *config.swiglu)
    x = 3 * rng.standard_normal((_BUCKET, _WIDTH), np.float32)  # Some reach swigluoai's limit.
    x[_LIVE:] = np.nan
    logits = rng.standard_normal((_BUCKET, held + 1), np.float32)  # The last is another shard's.
    (gate_up, first), (down, second) = (_stack(model, recipe, held, n * _WIDTH) for n in (2, 1))
    biases = [rng.standard_normal(each.shape[:2], np.float32) for each in (first, second)]

    def step(x: Any, logits: Any, gate_up: Matrix, down: Matrix, biases: Any) -> jax.Array:
        choices, weights = kernels.topk_softmax(
            logits, jnp.int32(_LIVE), k, renormalize=renormalize
        )
        wide = kernels.grouped_linear(x, gate_up, choices, bias=biases[0], gate=activation)
        return kernels.grouped_linear(wide, down, choices, bias=biases[1], weights=weights)

    arguments = (x, logits, gate_up, down, biases)
    types = model.replicated_like(arguments)
    with compilation.as_program_errors(model, running=False):
        program = programs.lower(model, step, types, PartitionSpec()).compile()
    wait_for_hosts(model.mesh)
    with compilation.as_program_errors(model, running=True):
        found = np.asarray(program(*arguments))[:_LIVE].astype(np.float32)

    shares = np.exp(logits[:_LIVE])  # [live, experts]
    chosen = shares * (shares >= np.sort(shares)[:, -k, None])
    chosen /= (chosen if renormalize else shares).sum(axis=1, keepdims=True)
    wide = x[:_LIVE] @ first.swapaxes(1, 2) + biases[0][:, None]
    results = _gated(wide, activation) @ second.swapaxes(1, 2) + biases[1][:, None]
    expected = np.einsum("te,etw->tw", chosen[:, :held], results)
    return float(np.sqrt(np.square(found - expected).mean(axis=1).max() / np.mean(expected**2)))


def _stack(model: Model, recipe: Recipe, experts: int, outputs: int) -> tuple[Matrix, NDArray[Any]]:
    """Random experts as the kernels take them, and as numbers, [experts, outputs, inputs]."""
    draws = np.random.default_rng(outputs).standard_normal((experts, outputs, _WIDTH), np.float32)
    draws *= _WIDTH**-0.5
    tensors = [quantize(each, recipe) for each in draws]
    if groups := INT4_GROUPS.get(recipe):  # Four bits round too much for the draws to serve.
        for weights, (_, values, *of_groups) in zip(draws, tensors, strict=True):
            scales, *zeros = (
                np.repeat(x.astype(np.float32), groups.size, axis=1)
                for x in of_groups
                if x is not None
            )
            if recipe == "mxfp4":
                scales = np.exp2(scales - MXFP4_BIAS)
                weights[:] = np.sign(values) * MXFP4_MAGNITUDES[np.abs(values)] * scales
            else:
                weights[:] = (values - zeros[0] / ZERO_STEPS) * scales
    arrays = jax.tree.map(lambda *each: np.stack(each), *map(model.kernels.pack, tensors))
    fields = dict(zip(("values", "scales", "zeros"), arrays, strict=True))
    return Matrix(**fields, recipe=recipe, outputs=outputs, inputs=_WIDTH, experts=experts), draws


def _gated(wide: NDArray[Any], kind: GatedActivation) -> Any:
    """Each activation multiplies the gate by a sigmoid of something."""
    gate, up = np.split(wide, 2, axis=-1)
    inner = gate
    if kind.activation == "gelu_tanh":
        inner = (8 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)
    elif kind.activation == "swigluoai":
        gate, up = np.minimum(gate, kind.limit), np.clip(up, -kind.limit, kind.limit) + 1
        inner = kind.alpha * gate
    return gate * (1 + np.tanh(inner / 2)) / 2 * up
