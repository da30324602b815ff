"""The quantization_config of AWQ, which AutoAWQ writes."""

from typing import Any

import msgspec

from slipstream_engine.checkpoints.quantized.scheme import Method, Module, Scheme


class _Config(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    modules_to_not_convert: list[str] | None = None


def read_method(content: dict[str, Any]) -> Method:
    config = msgspec.convert(content, _Config)
    for key in ("version", "format", "checkpoint_format"):
        if (version := str(content.get(key) or "gemm").lower()) != "gemm":
            raise ValueError(f"the {key} {version} is not supported, only gemm")
    if content.get("backend") == "llm-awq":
        raise ValueError("the backend llm-awq is not supported")
    for key in ("dynamic", "lm_head", "rotation", "adapter"):
        if content.get(key):
            raise ValueError(f"{key} is not supported")
    if config.bits != 4 or not config.zero_point:
        raise ValueError(
            f"{config.bits}-bit weights with zero_point {str(config.zero_point).lower()} are not "
            "supported, only 4-bit ones with zero points"
        )
    scheme = Scheme("awq", 4, group=max(config.group_size, 0), symmetric=False)

    def scheme_of(module: Module) -> Scheme | None:
        skipped = config.modules_to_not_convert or ()
        is_skipped = any(part in name for part in skipped for name in module.names)
        return scheme if module.kind == "linear" and not is_skipped else None

    return Method(scheme_of)
