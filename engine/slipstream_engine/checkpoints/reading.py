"""Any checkpoint as a stream of plain tensors, in the recipe that is wanted."""

import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from slipstream_engine.checkpoints import converted, gemma, huggingface, maxtext
from slipstream_engine.checkpoints.dummy import read_dummy
from slipstream_engine.checkpoints.locate import Checkpoint, fetch_weights
from slipstream_engine.checkpoints.store import Store
from slipstream_engine.checkpoints.tensors import Named
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import EngineOptions
from slipstream_engine.quantization import Tensor, quantize, recipe_for


def read_checkpoint(
    checkpoint: Checkpoint, config: ModelConfig, options: EngineOptions
) -> Iterator[tuple[str, Tensor]]:
    """Tensors are quantized whole, so the model is the same on any number of shards."""
    for name, tensor in _as_stored(checkpoint, config, dummy=options.load_format == "dummy"):
        values = tensor.values
        if values.ndim == 1:
            tensor = Tensor("none", values.astype(np.float32))
            if not np.isfinite(tensor.values).all():
                raise SetupError(f"{checkpoint.name}: {name} holds NaN or infinity")
        elif tensor.recipe == "none":
            try:
                tensor = quantize(values, recipe_for(name, values.shape, options.quantization))
            except ValueError as error:
                raise SetupError(f"{checkpoint.name}: cannot quantize {name}: {error}") from error
        del values  # Or it would stay in memory while the next is read.
        yield name, tensor


class Fingerprint:
    """A checksum of each tensor's first row, which is enough to tell two fine-tunes apart."""

    value = 0

    def taken_of(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            first_row = np.atleast_2d(tensor.values)[0].astype(np.float32)
            self.value ^= zlib.crc32(name.encode() + first_row.tobytes())
            yield name, tensor


def _as_stored(
    checkpoint: Checkpoint, config: ModelConfig, *, dummy: bool
) -> Iterator[tuple[str, Tensor]]:
    if checkpoint.format == "converted" and not dummy:
        return converted.read_converted(checkpoint.weights, config)
    arrays = read_dummy(config) if dummy else _unquantized(checkpoint, config)
    return ((name, Tensor("none", array)) for name, array in arrays)


def _unquantized(checkpoint: Checkpoint, config: ModelConfig) -> Iterator[Named]:
    fetch_weights(checkpoint)
    where = checkpoint.weights
    if checkpoint.format == "huggingface":
        return huggingface.read_huggingface(Path(where), config)
    stored = Store(where).arrays()
    if maxtext.is_maxtext(stored):
        return maxtext.read_maxtext(where, stored, config, checkpoint.rope_order)
    if not gemma.is_gemma(stored):
        found = f"it starts with {stored[0].name}" if stored else "it holds no arrays"
        raise SetupError(f"{where} is neither MaxText's checkpoint nor a Gemma release: {found}")
    if checkpoint.rope_order != "auto":
        raise SetupError(f"--rope-order is for MaxText checkpoints, and {where} is a Gemma release")
    return gemma.read_gemma(where, stored, config)
