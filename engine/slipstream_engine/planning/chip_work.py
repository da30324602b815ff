"""Lists what one chip of a replica computes, from the types that its programs are lowered with."""

from collections import Counter

import jax

from slipstream_engine.contract import Limits
from slipstream_engine.kernels.interface import Matrix
from slipstream_engine.models import decoder
from slipstream_engine.planning.memory import blocking_of
from slipstream_engine.planning.records import ChipWork, Matmul
from slipstream_engine.runtime import batch, programs
from slipstream_engine.weights.model import Model, device_bytes


def chip_work(model: Model, limits: Limits) -> ChipWork:
    config, weights = model.config, model.weight_types()
    cache = model.cache_types(limits.page_size, 1)
    matrices = [x for layer in weights.layers for x in layer if isinstance(x, Matrix)]
    started = programs.start_up_programs(model, limits)

    def sizes(kind: str) -> tuple[int, ...]:
        return tuple(program.size for program in started if program.kind == kind)

    return ChipWork(
        chips=model.mesh.size,
        width=config.width,
        vocab_size=config.vocab_size,
        activation_bytes=model.dtype.itemsize,
        matmuls=dict(Counter(map(_matmul, matrices))),
        head=_matmul(decoder.head_of(weights).matrix),
        all_reduces=2 * config.layers + 1,  # The embedding takes one, and each layer two.
        windows=dict(Counter(layer.window for layer in config.attention)),
        page_bytes=device_bytes(cache[0]),
        blockings={tokens: blocking_of(model, limits, tokens) for tokens in sizes("forward")},
        sample_buckets=sizes("sample"),
        steer_buckets=sizes("steer"),
        weight_arrays=len(jax.tree.leaves(weights)),
        cache_arrays=len(jax.tree.leaves(cache)),
        upload_bytes=4 * batch.packed_size(batch.forward_shapes(limits, limits.max_step_tokens)),
    )


def _matmul(matrix: Matrix) -> Matmul:
    return Matmul(matrix.outputs, matrix.inputs, device_bytes(matrix), matrix.recipe)
