"""The quantization_config of FP8, as transformers and vLLM read it."""

from typing import Annotated, Any

import msgspec

from slipstream_engine.checkpoints.quantized.scheme import Method, Module, Scheme, listed_in

_Size = Annotated[int, msgspec.Meta(gt=0)]
_USUAL = {"fmt": "e4m3", "scale_fmt": "float", "expert_dtype": "fp8"}


class _Config(msgspec.Struct):
    weight_block_size: tuple[_Size, _Size] | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None


def read_method(content: dict[str, Any]) -> Method:
    config = msgspec.convert(content, _Config)
    for key, usual in _USUAL.items():
        if content.get(key) not in (None, usual):
            raise ValueError(f"the {key} {content[key]} is not supported, only {usual}")
    # GPTQModel's FP8 has the second key, and divides by its scales.
    for key in ("modules_to_convert", "weight_scale_semantics"):
        if content.get(key):
            raise ValueError(f"{key} is not supported")
    rows, group = config.weight_block_size or (0, 0)
    scheme = Scheme("plain", 8, is_float=True, rows=rows, group=group)
    is_skipped = listed_in(config.modules_to_not_convert or config.ignored_layers or ())

    def scheme_of(module: Module) -> Scheme | None:
        return None if is_skipped(module) or module.kind == "embedding" else scheme

    # transformers quantizes a head that the list leaves out, and other writers never do.
    return Method(scheme_of, True, bool(content.get("kv_cache_scheme")), fixes_head=False)
