"""The quantization_config of compressed-tensors, which llm-compressor writes."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

import msgspec

from slipstream_engine.checkpoints.quantized.scheme import (
    Layout,
    Method,
    Module,
    Scheme,
    check_bits,
)

_Size = Annotated[int, msgspec.Meta(gt=0)]
_LAYOUTS: dict[str, Layout] = {
    "pack-quantized": "packed",
    "int-quantized": "plain",
    "float-quantized": "plain",
    "naive-quantized": "plain",
}
_CLASSES = {"linear": "Linear", "outer": "Linear", "head": "Linear", "embedding": "Embedding"}


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[_Size, _Size] | None = None
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Weights | None = None
    input_activations: Any = None
    output_activations: Any = None
    format: str | None = None


class _Config(msgspec.Struct):
    config_groups: dict[str, _Group] | None = None
    format: str = "dense"
    ignore: list[str] | None = None
    kv_cache_scheme: Any = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: Any = None
    transform_config: Any = None


def read_method(content: dict[str, Any]) -> Method:
    config = msgspec.convert(content, _Config)
    for key in ("transform_config", "moe_sparsity_config"):
        if getattr(config, key):
            raise ValueError(f"{key} is not supported")
    # In the dense format, pruned weights are stored as the zeros that they are.
    if (sparsity := (config.sparsity_config or {}).get("format", "dense")) != "dense":
        raise ValueError(f"the sparsity format {sparsity} is not supported")
    groups = list((config.config_groups or {}).values())
    schemes = {
        target: _scheme(group.weights, group.format or config.format) if group.weights else None
        for group in groups
        for target in group.targets
    }
    target_of, ignored_by = _matcher(schemes), _matcher(config.ignore or ())

    def scheme_of(module: Module) -> Scheme | None:
        if module.kind == "stack" or ignored_by(module) or not (target := target_of(module)):
            return None
        return schemes[target]

    activations = any(group.input_activations or group.output_activations for group in groups)
    return Method(scheme_of, activations, kv_cache=bool(config.kv_cache_scheme))


def _scheme(weights: _Weights, stored_as: str) -> Scheme:
    if stored_as not in _LAYOUTS:
        raise ValueError(
            f"the format {stored_as} is not supported; these are: {', '.join(_LAYOUTS)}"
        )
    layout, bits, is_float = _LAYOUTS[stored_as], weights.num_bits, weights.type == "float"
    check_bits(bits)
    if is_float and (bits, layout, weights.symmetric) != (8, "plain", True):
        raise ValueError(f"FP{bits} weights in the format {stored_as} are not supported")
    size = weights.group_size or 0
    strategy = weights.strategy or ("group" if size > 0 else "channel" if size else "tensor")
    if strategy == "block" and weights.block_structure and is_float:
        rows, group = weights.block_structure
    elif strategy == "group" and size > 0:
        rows, group = 1, size
    elif strategy in ("channel", "tensor"):
        rows, group = int(strategy == "channel"), 0
    else:
        raise ValueError(f"the strategy {strategy} is not supported for these weights")
    act_order = weights.actorder in (True, "group", "dynamic")
    return Scheme(layout, bits, is_float, rows, group, weights.symmetric, act_order)


def _matcher(targets: Iterable[str]) -> Callable[[Module], str | None]:
    """Finds a module's most specific target: its name, then a regex, and then its class."""
    exact = set(targets)
    patterns = {x: re.compile(x.removeprefix("re:")) for x in sorted(exact) if x.startswith("re:")}

    def target_of(module: Module) -> str | None:
        found = [name for name in module.names if name in exact]
        found += (x for x, pattern in patterns.items() if any(map(pattern.match, module.names)))
        found += exact.intersection([_CLASSES[module.kind]])
        return found[0] if found else None

    return target_of
