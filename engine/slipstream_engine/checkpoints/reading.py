"""Reads any checkpoint as a stream of plain tensors, quantized as the options ask."""

import itertools
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.checkpoints import converted, gemma, huggingface, maxtext
from slipstream_engine.checkpoints.dummy import read_dummy
from slipstream_engine.checkpoints.fetching import fetch_weights, weight_locations
from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.checkpoints.quantized.levels import Levels
from slipstream_engine.checkpoints.quantized.mxfp4 import Blocks
from slipstream_engine.checkpoints.store import Store
from slipstream_engine.checkpoints.tensors import Checksums, NamedArray
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.models.recipes import recipe_for
from slipstream_engine.options import Dtype, EngineOptions, Quantization
from slipstream_engine.quantization import Tensor, quantize

log = logging.getLogger(__name__)


def read_checkpoint(
    checkpoint: Checkpoint, config: ModelConfig, options: EngineOptions
) -> Iterator[tuple[str, Tensor]]:
    """Tensors are quantized whole, so the model is the same on any number of shards."""
    dummy = options.load_format == "dummy"
    with checkpoint.identity.unchanged():
        if storage := checkpoint.storage():
            log.info("%s", storage.describe(config, options.quantization))
    for name, tensor in read_stored(checkpoint, config, options.quantization, dummy=dummy):
        recipe, values = recipe_for(config, name, options.quantization), tensor.values
        if values.ndim == 1:
            tensor = Tensor("none", values.astype(np.float32))
        elif tensor.recipe == "none":
            try:
                tensor = quantize(values, recipe)
            except ValueError as error:
                raise SetupError(f"{checkpoint.name}: cannot quantize {name}: {error}") from error
        if not dummy:
            floats = tensor.values if tensor.scales is None else tensor.scales
            _check_finite(f"{checkpoint.name}: {name}", floats, options.dtype)
        del values  # Free the unquantized array before the next one is read.
        yield name, tensor


def read_stored(
    checkpoint: Checkpoint, config: ModelConfig, quantization: Quantization, *, dummy: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """Gives floats, except where the checkpoint's own quantization can be kept."""

    def plain(name: str, tensor: Tensor | Levels | Blocks) -> tuple[str, Tensor]:
        if isinstance(tensor, Levels | Blocks):
            tensor = tensor.as_tensor(recipe_for(config, name, quantization))
        return name, tensor

    return itertools.starmap(plain, _as_stored(checkpoint, config, dummy=dummy))


def _as_stored(
    checkpoint: Checkpoint, config: ModelConfig, *, dummy: bool
) -> Iterator[tuple[str, Tensor | Levels | Blocks]]:
    identity = checkpoint.identity
    if dummy:
        with identity.unchanged():
            yield from ((name, Tensor("none", array)) for name, array in read_dummy(config))
    elif checkpoint.format == "converted":
        with identity.unchanged():  # It covers the manifest, which has each array's checksum.
            yield from converted.read_converted(checkpoint.weights, config)
        manifest = f"{checkpoint.weights}/{converted.MANIFEST}"
        identity.confirm_weights({checkpoint.weights: identity.files[manifest] or 0})
    else:
        fetch_weights(checkpoint)
        with identity.loading(weight_locations(checkpoint)), ThreadPoolExecutor(1) as thread:
            arrays = _arrays(checkpoint, config, checksums := Checksums(thread))
            for name, array in arrays:
                yield name, Tensor("none", array) if isinstance(array, np.ndarray) else array
        identity.confirm_weights(checksums.by_file())


def _arrays(
    checkpoint: Checkpoint, config: ModelConfig, checksums: Checksums
) -> Iterator[NamedArray]:
    where = checkpoint.weights
    if checkpoint.format == "huggingface":
        return huggingface.read_huggingface(Path(where), config, checksums, checkpoint.storage())
    stored = checksums.wrap(Store(where).arrays())
    if maxtext.is_maxtext(stored):
        return maxtext.read_maxtext(where, stored, config, checkpoint.rope_order)
    if not gemma.is_gemma(stored):
        found = f"it starts with {stored[0].name}" if stored else "it holds no arrays"
        raise SetupError(f"{where} is neither MaxText's checkpoint nor a Gemma release: {found}")
    if checkpoint.rope_order != "auto":
        raise SetupError(f"--rope-order is for MaxText checkpoints, and {where} is a Gemma release")
    return gemma.read_gemma(where, stored, config)


def _check_finite(name: str, array: NDArray[Any], served_as: Dtype) -> None:
    """Refuses weights that would make every logit NaN, also once rounded to bfloat16."""
    peak = largest_magnitude(array)
    if not np.isfinite(peak):
        raise SetupError(f"{name} holds NaN or infinity")
    with np.errstate(over="ignore"):
        if served_as != "float32" and not np.isfinite(peak.astype(ml_dtypes.bfloat16)):
            raise SetupError(f"{name} holds {peak:g}, which is infinity in bfloat16")


def largest_magnitude(array: NDArray[Any]) -> Any:
    """The largest magnitude in float32, or NaN.

    Without the sign bit, floats sort like their bits as integers, with NaN above infinity. NumPy
    finds the maximum of integers far faster than that of 16-bit floats, and makes no copy.
    """
    signed, unsigned = (np.dtype(f"{kind}{array.itemsize}") for kind in "iu")
    negative = int(array.view(unsigned).max()) & np.iinfo(signed).max
    bits = max(int(array.view(signed).max()), negative)
    return np.array(bits, signed).view(array.dtype).astype(np.float32)[()]
