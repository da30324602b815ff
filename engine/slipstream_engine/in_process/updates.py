"""Checks new weights, and then gives them out as plain tensors, one at a time."""

import dataclasses
import difflib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from slipstream_engine.checkpoints import huggingface
from slipstream_engine.checkpoints.locate import Checkpoint, find_model
from slipstream_engine.checkpoints.reading import largest_magnitude, read_stored
from slipstream_engine.checkpoints.tensors import Expected, first_of
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.models.recipes import recipe_for
from slipstream_engine.options import Quantization, SourceOptions
from slipstream_engine.quantization import Tensor

_FLOATS = tuple(map(np.dtype, (ml_dtypes.bfloat16, np.float16, np.float32, np.float64)))
_LARGEST = 1e36  # Beyond it, a weight could overflow while it is rotated or rounded.


class Update(NamedTuple):
    """Weights that have passed every check."""

    names: frozenset[str]  # The plain names.
    # Floats are not yet quantized, and may be on a device.
    read: Callable[[], Iterator[tuple[str, Tensor]]]


def from_arrays(
    config: ModelConfig, weights: Mapping[str, Any], fetch: Callable[[Any], Any]
) -> Update:
    """`fetch` gives the whole of an array, where it is to be quantized.

    No array is kept, so a mapping that makes each one on demand needs the memory of only one.
    """
    uses = _uses(config, list(weights))
    for name, use in uses.items():
        _check_array(name, weights[name], use, fetch)
    tied = [name for name, use in uses.items() if config.tied_head and use.holds == ("embedding",)]
    for other in tied[1:]:
        one, two = weights[tied[0]], weights[other]
        if one is not two and not (fetch(one) == fetch(two)).all():
            raise ValueError(
                f"{tied[0]} and {other} differ, and this model ties them; pass only one of them"
            )
        del uses[other]
    given_by: dict[str, str] = {}
    for name, use in uses.items():
        for plain in use.holds:
            if (earlier := given_by.setdefault(plain, name)) != name:
                raise ValueError(f"{earlier} and {name} are the same weights; pass only one")

    def read() -> Iterator[tuple[str, Tensor]]:
        for name, use in uses.items():
            for plain, array in use.unpack(fetch(weights[name])):
                yield plain, Tensor("none", array)
                del array  # The next is not fetched while this one is held.

    return Update(frozenset(given_by), read)


def _uses(config: ModelConfig, names: list[Any]) -> dict[str, Expected]:
    """Leaves out the tensors that a load leaves out too, such as a vision tower's."""
    if odd := [name for name in names if not isinstance(name, str)]:
        raise TypeError(f"the weights' names must be Hugging Face's, as text, not {odd[0]!r:.60}")
    known = huggingface.float_tensors(config)
    used, _ = huggingface.used_names(config, names)
    if unknown := [name for name, own in used.items() if own not in known]:
        near = difflib.get_close_matches(used[unknown[0]], known, n=1, cutoff=0.8)
        hint = f"did you mean {near[0]}?" if near else f"its names are like {next(iter(known))}"
        raise ValueError(f"this model has no tensor {first_of(unknown)}; {hint}")
    if not used:
        raise ValueError("the update has none of this model's tensors")
    return {name: known[own] for name, own in used.items()}


def _check_array(name: str, array: Any, use: Expected, fetch: Callable[[Any], Any]) -> None:
    if not isinstance(array, np.ndarray | jax.Array) or isinstance(array, jax.core.Tracer):
        raise TypeError(f"{name} must be a JAX or NumPy array, not a {type(array).__name__}")
    if isinstance(array, jax.Array) and array.is_deleted():
        raise ValueError(f"{name} has been deleted, as happens to an array that is donated")
    if array.dtype not in _FLOATS:
        raise TypeError(f"{name} is in {array.dtype}; pass floats, which are then quantized")
    if array.shape != use.shape:
        hint = "; it is transposed" * (array.shape[::-1] == use.shape)
        raise ValueError(f"{name} has shape {list(array.shape)}, not {list(use.shape)}{hint}")
    _check_finite(name, fetch(array))


def _check_finite(name: str, array: Any) -> None:
    with np.errstate(over="ignore"):
        peak = float(largest_magnitude(array) if isinstance(array, np.ndarray) else _peak(array))
    if not peak < _LARGEST:
        what = f"{peak:g}, which is too large" if np.isfinite(peak) else "NaN or infinity"
        raise ValueError(f"{name} holds {what}")


@jax.jit
def _peak(array: jax.Array) -> jax.Array:
    """XLA's maximum can pass over a NaN, as it does on a CPU, so each becomes infinity first."""
    return jnp.where(jnp.isnan(array), jnp.inf, abs(array)).max()


def from_checkpoint(
    path: str | os.PathLike[str],
    served: Checkpoint,
    source: SourceOptions,
    config: ModelConfig,
    quantization: Quantization,
) -> Update:
    """The checkpoint is read twice, since it may not fit in memory beside the model."""
    found = _find(os.fspath(path), served, source)
    own = found.model_config()
    for key, value in vars(config).items():
        if key != "stored_recipes" and getattr(own, key) != value:
            raise ValueError(f"{found.name} is another model: its config differs in {key}")

    def read() -> Iterator[tuple[str, Tensor]]:
        return read_stored(found, own, quantization)

    for name, tensor in read():
        if tensor.recipe not in ("none", wanted := recipe_for(config, name, quantization)):
            raise ValueError(
                f"{found.name} stores {name} in {tensor.recipe}, and this model's is in "
                f"{'floats' if wanted == 'none' else wanted}; pass weights that are not quantized"
            )
        floats = tensor.values if tensor.scales is None else tensor.scales
        _check_finite(f"{found.name}: {name}", floats)
    return Update(frozenset(config.tensors()), read)


def _find(name: str, served: Checkpoint, source: SourceOptions) -> Checkpoint:
    options = SourceOptions(skip_tokenizer_init=True, hf_config_path=source.hf_config_path)
    try:
        found = find_model(name, options)
    except SetupError:  # A trainer may save weights alone. Any other fault is raised again.
        found = find_model(name, dataclasses.replace(options, hf_config_path=str(served.config)))
    is_orbax = found.format == "orbax"
    return dataclasses.replace(found, rope_order=served.rope_order) if is_orbax else found
