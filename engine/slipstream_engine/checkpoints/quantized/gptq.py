"""The quantization_config of GPTQ, which GPTQModel, AutoGPTQ and Optimum write."""

import re
from typing import Any

import msgspec

from slipstream_engine.checkpoints.quantized.scheme import (
    Layout,
    Method,
    Module,
    Scheme,
    check_bits,
)

_LAYOUTS: dict[str, Layout] = {"gptq": "gptq", "gptq_v2": "gptq_v2"}


class _Config(msgspec.Struct):
    bits: float
    group_size: int = 128
    desc_act: bool = False
    static_groups: bool = False
    sym: bool = True
    checkpoint_format: str | None = None
    format: str | None = None
    pack_dtype: str = "int32"
    lm_head: bool = False
    modules_in_block_to_quantize: list[list[str]] | None = None
    # From a regex to the settings that differ for its modules. With "-:" first, they are skipped.
    dynamic: dict[str, dict[str, Any]] | None = None


def read_method(content: dict[str, Any]) -> Method:
    config, usual = msgspec.convert(content, _Config), _scheme(content)
    dynamic = config.dynamic or {}
    rules: list[tuple[re.Pattern[str], Scheme | None]] = [
        (re.compile(key[2:]), None) for key in dynamic if key.startswith("-:")
    ]
    rules += (
        (re.compile(key.removeprefix("+:")), _scheme(content | changes))
        for key, changes in dynamic.items()
        if not key.startswith("-:")
    )
    listed = tuple(name for step in config.modules_in_block_to_quantize or () for name in step)

    def scheme_of(module: Module) -> Scheme | None:
        is_listed = not listed or any(name.endswith(listed) for name in module.names)
        if not {"linear": is_listed, "head": config.lm_head}.get(module.kind):
            return None
        return next((x for pattern, x in rules if any(map(pattern.match, module.names))), usual)

    return Method(scheme_of)


def _scheme(content: dict[str, Any]) -> Scheme:
    config = msgspec.convert(content, _Config)
    for key in ("is_marlin_format", "rotation", "adapter", "activation"):
        if content.get(key):
            raise ValueError(f"{key} is not supported")
    if (stored_as := (config.checkpoint_format or config.format or "gptq").lower()) not in _LAYOUTS:
        raise ValueError(f"the format {stored_as} is not supported, only gptq and gptq_v2")
    if config.pack_dtype != "int32":
        raise ValueError(f"the pack_dtype {config.pack_dtype} is not supported, only int32")
    check_bits(config.bits)
    return Scheme(
        _LAYOUTS[stored_as],
        int(config.bits),
        group=max(config.group_size, 0),
        symmetric=config.sym,
        # Static groups are chosen before the inputs are reordered.
        act_order=config.desc_act and not config.static_groups,
    )
