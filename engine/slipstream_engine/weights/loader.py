"""Streams plain tensors onto the devices: each is cut, packed and placed as it comes.

So the host holds about one tensor at a time, and each device only its own shard. With several
hosts, each cuts only the shards of its own devices.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax

from slipstream_engine.kernels.interface import Matrix
from slipstream_engine.models.decoder import Weights
from slipstream_engine.quantization import Tensor
from slipstream_engine.weights.model import Model
from slipstream_engine.weights.sharding import Source, weight_sources


def load_weights(model: Model, tensors: Iterable[tuple[str, Tensor]]) -> Weights[Matrix, jax.Array]:
    """The tensors may come in any order, so a checkpoint is read from start to end."""
    sources = weight_sources(model.config, model.mesh.size)
    source_of = {part.name: source for source in jax.tree.leaves(sources) for part in source.parts}
    incomplete: dict[str, Tensor] = {}  # Tensors that wait for the others in their stack.
    placed: dict[Source, Matrix | jax.Array] = {}
    for name, tensor in tensors:
        incomplete[name], source = tensor, source_of[name]
        if all(part.name in incomplete for part in source.parts):
            placed[source] = _place(model, source, [incomplete.pop(x.name) for x in source.parts])
    weights: Weights[Matrix, jax.Array] = jax.tree.map(placed.__getitem__, sources)
    return weights


def _place(model: Model, source: Source, tensors: Sequence[Tensor]) -> Any:
    weight_type = model.weight_type(source)
    types, tree = jax.tree.flatten(weight_type)
    shards = []
    for index, device in enumerate(types[0].sharding.mesh.devices.flat):
        if device.process_index != jax.process_index():
            continue
        piece = source.cut(tensors, index)
        arrays = model.kernels.pack(piece) if isinstance(weight_type, Matrix) else piece.values
        shards.append([jax.device_put(array, device) for array in jax.tree.leaves(arrays)])
    # Without the wait, host copies would pile up ahead of the transfers.
    jax.block_until_ready(shards)
    whole = [
        jax.make_array_from_single_device_arrays(array.shape, array.sharding, list(pieces))
        for array, *pieces in zip(types, *shards, strict=True)
    ]
    return jax.tree.unflatten(tree, whole)
