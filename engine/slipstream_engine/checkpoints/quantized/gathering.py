"""Gathers the arrays of each quantized module, wherever they lie, so that they are read as one."""

import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any

from slipstream_engine.checkpoints.quantized.layouts import Leaf, leaves_of, unpack
from slipstream_engine.checkpoints.quantized.levels import Levels
from slipstream_engine.checkpoints.quantized.mxfp4 import Blocks
from slipstream_engine.checkpoints.quantized.scheme import Scheme
from slipstream_engine.checkpoints.quantized.storage import Storage
from slipstream_engine.checkpoints.tensors import FLOATS, Expected, StoredArray
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import Shape, role_of

# These serve only to round activations and the KV cache.
_UNAPPLIED = (
    "activation_scale",
    *(f".{x}_{y}" for x in ("input", "output", *"qkv", "kv") for y in ("scale", "zero_point")),
)


def gathered(
    stored: Sequence[StoredArray],
    uses: Mapping[str, Expected],
    plain_names: Mapping[str, str],
    storage: Storage,
) -> list[StoredArray]:
    """Checks the headers, and replaces each module's arrays with one that reads as `Levels`.

    `plain_names` gives the first matrix in each tensor of `uses`.
    """
    rest = {array.name: array for array in stored if not array.name.endswith(_UNAPPLIED)}
    modules = {}  # By the name of the largest array, so that the files are read mostly in order.
    for name, use in uses.items():
        plain = plain_names[name]
        is_float = name in rest and rest[name].dtype in FLOATS
        if not (scheme := storage.schemes.get(plain)):
            _refuse_quantized(name, rest)
        elif not (is_float and role_of(plain) in storage.either_form):
            if len(use.shape) == 3 and not scheme.is_float:
                raise SetupError(
                    f"quantization_config says that the experts are {scheme}, which needs a module "
                    f"for each, but the weights stack them in {name}; if they are not quantized, "
                    "list them there with the modules that it skips"
                )
            arrays = _take(name, scheme, use.shape, rest, uses)
            first = next(iter(arrays.values()))
            if name in rest:
                raise SetupError(f"{first.file} holds {first.name}, and {name} is stored too")
            read = functools.partial(_read, name, scheme, use.shape, arrays)
            modules[first.name] = StoredArray(name, first.file, use.shape, "float32", read)
    left = rest | modules
    return [left[array.name] for array in stored if array.name in left]


def refuse_packed(stored: Sequence[StoredArray]) -> None:
    """For a config with no quantization_config, whose matrices would only seem to be missing."""
    for array in stored:
        if array.name.endswith((".qweight", ".weight_packed", "_proj_blocks")):
            raise SetupError(
                f"{array.file} holds {array.name}, but config.json has no quantization_config; "
                "add the settings that quantized it, with their quant_method"
            )


def _name_of(weight: str, leaf: str) -> str:
    """Fused experts are parameters, whose names do not end in "weight"."""
    if leaf.startswith("weight"):
        return weight + leaf.removeprefix("weight")
    return weight.removesuffix("weight") + leaf


def _refuse_quantized(name: str, rest: Mapping[str, StoredArray]) -> None:
    for leaf in ("qweight", "weight_scale", "weight_scale_inv", "weight_blocks"):
        if array := rest.get(_name_of(name, leaf)):
            raise SetupError(
                f"{array.file} holds {array.name}, but quantization_config leaves that module "
                "unquantized"
            )


def _take(
    name: str, scheme: Scheme, shape: Shape, rest: dict[str, StoredArray], used: Container[str]
) -> dict[str, StoredArray]:
    leaves = leaves_of(scheme, shape)
    if scheme.layout == "gptq" and _name_of(name, "bias") not in used:
        # AutoGPTQ gives every module a bias, which is zero if the model has none.
        leaves["bias"] = Leaf([(dtype, shape[:1]) for dtype in FLOATS], required=False)
    arrays: dict[str, StoredArray] = {}
    for leaf, (forms, required) in leaves.items():
        # Despite its name, FP8's weight_scale_inv multiplies the values too.
        array = rest.pop(path := _name_of(name, leaf), None) or rest.pop(f"{path}_inv", None)
        if not array and required:
            raise SetupError(
                f"quantization_config says that {name} is {scheme}, but the weights have no {path}"
            )
        if array and (array.dtype, array.shape) not in forms:
            dtype, expected = next((x for x in forms if x[0] == array.dtype), forms[0])
            raise SetupError(
                f"{array.file}: {array.name} is {array.dtype} {list(array.shape)}, but for "
                f"{scheme} the config implies {dtype} {list(expected)}"
            )
        arrays |= {leaf: array} if array else {}
    return arrays


def _read(
    name: str, scheme: Scheme, shape: Shape, stored: Mapping[str, StoredArray]
) -> Levels | Blocks:
    arrays: dict[str, Any] = {leaf: array.read() for leaf, array in stored.items()}
    try:
        if "bias" in arrays and arrays["bias"].any():
            raise ValueError("it has a bias, for which the config has no place")
        return unpack(scheme, shape, arrays)
    except ValueError as error:
        file = next(iter(stored.values())).file
        raise SetupError(f"{file}: cannot load {name}: {error}") from error
