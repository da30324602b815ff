"""The layout of Google's Gemma releases, in an Orbax checkpoint."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slipstream_engine.checkpoints.tensors import (
    Expected,
    NamedArray,
    StoredArray,
    read_tensors,
    vocab_rows,
    without,
)
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig, Shape, plain_name

_EMBEDDING = "embedder/input_embedding"
_VISION = ("SigLiPFromPatches_0/", "vision_encoder/", "embedder/mm_")
_IMAGE_TOKENS = 64  # Hugging Face's copies of Gemma 3 add these to the vocabulary.
_TRAINING = ("step", "opt_state/", "collections/")
_NORMS = {
    "attention_norm": "pre_attention_norm",
    "attention_out_norm": "post_attention_norm",
    "mlp_norm": "pre_ffw_norm",
    "mlp_out_norm": "post_ffw_norm",
    "query_norm": "attn/_query_norm",
    "key_norm": "attn/_key_norm",
}


class _Kernel(NamedTuple):
    roles: tuple[str, ...]  # Several are stacked along a first axis.
    shape: Shape  # Of one role's array.
    plain: Callable[[NDArray[Any]], NDArray[Any]]


def is_gemma(stored: Sequence[StoredArray]) -> bool:
    return any(array.name.endswith(_EMBEDDING) for array in stored)


def read_gemma(
    where: str, stored: Sequence[StoredArray], config: ModelConfig
) -> Iterator[NamedArray]:
    if not config.family.startswith("gemma"):
        raise SetupError(f"{where} is a Gemma release, and the config is for {config.family}")
    if config.family.startswith("gemma4"):
        raise SetupError(
            f"{where} is in Google's layout, and Gemma 4 is read only in Hugging Face's"
        )
    if not config.tied_head or "query_bias" in config.tensor_names:
        raise SetupError("the config asks for biases or an untied head, and Gemma has neither")
    stored = [array._replace(name=_short_name(array.name)) for array in stored]
    stored = without(without(stored, _VISION, "the vision model"), _TRAINING, "training state")

    def unpack(kernel: _Kernel, layer: int, array: NDArray[Any]) -> Iterator[NamedArray]:
        for role, one in zip(kernel.roles, array.reshape(-1, *kernel.shape), strict=True):
            yield plain_name(role, layer), kernel.plain(one)

    def use(kernel: _Kernel, layer: int = 0) -> Expected:
        stack = (len(kernel.roles),) if kernel.roles[1:] else ()
        return Expected((*stack, *kernel.shape), functools.partial(unpack, kernel, layer))

    rows = vocab_rows(config, stored, _EMBEDDING)
    if any(x.name == _EMBEDDING and x.shape[:1] == (rows - _IMAGE_TOKENS,) for x in stored):
        raise SetupError(
            f"the config has {_IMAGE_TOKENS} tokens for images, which {where} lacks: give "
            "--hf-config-path a preset such as gemma-3-4b, and --tokenizer the Hugging Face copy"
        )
    embedding = _Kernel(("embedding",), (rows, config.width), lambda x: x[: config.vocab_size])
    uses = {_EMBEDDING: use(embedding), "final_norm/scale": use(_norm(config, "final_norm"))}
    for path, kernel in _layer_kernels(config, stored).items():
        uses |= {f"layer_{layer}/{path}": use(kernel, layer) for layer in range(config.layers)}
    return read_tensors(where, stored, uses)


def _short_name(name: str) -> str:
    """Strips the prefixes that differ between a release and a fine-tuned checkpoint."""
    return name.removeprefix("params/").removeprefix("transformer/").removesuffix("/w")


def _norm(config: ModelConfig, role: str) -> _Kernel:
    offset = config.norm_gain_offset
    return _Kernel((role,), config.shape_of(role, 0), lambda x: x.astype(np.float32) + offset)


def _layer_kernels(config: ModelConfig, stored: Sequence[StoredArray]) -> dict[str, _Kernel]:
    width, mlp_width, head = config.width, config.mlp_width, config.first_attention.head_size

    def heads(count: int, *roles: str) -> _Kernel:
        return _Kernel(roles, (count, width, head), lambda x: x.swapaxes(1, 2).reshape(-1, width))

    def projection(role: str, *shape: int) -> _Kernel:
        return _Kernel((role,), shape, lambda x: x.reshape(-1, width).T)

    kernels = {
        f"{path}/scale": _norm(config, role)
        for role, path in _NORMS.items()
        if role in config.tensor_names
    }
    if config.heads == config.first_attention.kv_heads:
        kernels["attn/qkv_einsum"] = heads(config.heads, "query", "key", "value")
    else:
        kernels["attn/q_einsum"] = heads(config.heads, "query")
        kernels["attn/kv_einsum"] = heads(config.first_attention.kv_heads, "key", "value")
    # Gemma 1 and the smallest Gemma 2 have the inputs first. No Gemma's MLP is square.
    inputs_first = any(array.shape == (2, width, mlp_width) for array in stored)
    return kernels | {
        "attn/attn_vec_einsum": projection("attention_out", config.heads, head, width),
        "mlp/gating_einsum": _Kernel(("gate", "up"), (width, mlp_width), np.transpose)
        if inputs_first
        else _Kernel(("gate", "up"), (mlp_width, width), np.asarray),
        "mlp/linear": projection("down", mlp_width, width),
    }
