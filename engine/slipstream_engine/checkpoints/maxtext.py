"""MaxText's layout, in an Orbax checkpoint. Its kernels have their inputs first."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slipstream_engine.checkpoints.rope_order import in_halves, sampled_layers
from slipstream_engine.checkpoints.tensors import (
    Expected,
    NamedArray,
    StoredArray,
    read_tensors,
    vocab_rows,
    without,
    without_tied_head,
)
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig, Shape, plain_name
from slipstream_engine.options import RopeOrder

_EMBEDDING = "token_embedder/embedding"
# The trees of other families have other names, and fold other factors into the weights.
_FAMILIES = ("llama", "mistral", "gemma")
_ROOTS = ("params/params/", "params/", "model/", "base/")
_TRAINING = ("step", "opt_state/", "optimizer/", "nnx_aux/", "reference_model/")


def is_maxtext(stored: Sequence[StoredArray]) -> bool:
    return any(_EMBEDDING in array.name for array in stored)


def read_maxtext(
    where: str, stored: Sequence[StoredArray], config: ModelConfig, rope_order: RopeOrder
) -> Iterator[NamedArray]:
    _check(where, stored, config)
    stored = [
        array._replace(name=_short_name(array.name))
        for array in without(stored, _TRAINING, "training state")
        if "/rngs/" not in array.name and "__rngs/" not in array.name  # Seeds of dropout.
    ]
    gemma, rows = config.family == "gemma", vocab_rows(config, stored, _EMBEDDING)

    def embedding(array: NDArray[Any]) -> Iterator[NamedArray]:
        array = array[: config.vocab_size]
        yield "embedding", array.astype(np.float32) / config.embedding_scale if gemma else array

    def of_layers(role: str, index: int | None, array: NDArray[Any]) -> Iterator[NamedArray]:
        layers = enumerate(array.swapaxes(0, 1)) if index is None else [(index, array)]
        for layer, kernel in layers:
            yield plain_name(role, layer), _plain(config, role, kernel)

    uses = {
        _EMBEDDING: Expected((rows, config.width), embedding),
        "decoder/decoder_norm/scale": Expected((config.width,), lambda x: [("final_norm", x)]),
    }
    # With a tied head, a training setting decides whether the logits are scaled. The checkpoint
    # does not record that setting, so only Gemma, where it is known, may lack a head.
    if not gemma:
        uses["decoder/logits_dense/kernel"] = Expected(
            (config.width, rows), lambda x: [("head", x.T[: config.vocab_size])]
        )
    scanned = not any(array.name.startswith("decoder/layers_0/") for array in stored)
    first = set()  # Read first, because RoPE's order is detected from them before any is yielded.
    for role, (path, shape) in _layer_arrays(config).items():
        for index in [None] if scanned else range(config.layers):
            name = f"decoder/layers{'' if scanned else f'_{index}'}/{path}"
            whole = (shape[0], config.layers, *shape[1:]) if scanned else shape
            uses[name] = Expected(whole, functools.partial(of_layers, role, index))
            if role in ("query", "key") and (scanned or index in sampled_layers(config)):
                first.add(name)
    tensors = read_tensors(where, stored, uses, first)
    return without_tied_head(config, where, in_halves(where, config, rope_order, tensors))


def _check(where: str, stored: Sequence[StoredArray], config: ModelConfig) -> None:
    if config.family not in _FAMILIES:
        raise SetupError(
            f"{where} is a MaxText checkpoint, which can be read for {', '.join(_FAMILIES)} "
            f"and not for {config.family}; export it to Hugging Face's layout with MaxText"
        )
    if unheld := [role for role in config.tensor_names if role.endswith("_bias")]:
        raise SetupError(
            f"the config asks for a {unheld[0]}, and MaxText's {config.family} has none"
        )
    if config.family == "gemma" and not config.tied_head:
        raise SetupError("the config asks for an untied head, and MaxText's gemma has none")
    if any("/AqtDotGeneral" in array.name for array in stored):
        raise SetupError(
            f"{where} is quantized in another format (AQT); give the original, with --quantization"
        )


def _short_name(name: str) -> str:
    """Normalizes a weight's name across the versions of MaxText."""
    root = next((root for root in _ROOTS if name.startswith(root)), "")
    parts = name.removeprefix(root).removesuffix("/value").split("/")
    if parts[:2] == ["decoder", "layers"] and "".join(parts[2:3]).isdecimal():
        parts[1:3] = [f"layers_{parts[2]}"]
    return "/".join(parts)


def _layer_arrays(config: ModelConfig) -> dict[str, tuple[str, Shape]]:
    """Each role's path and shape. A scanned checkpoint adds the layers as a second axis."""
    width, head = config.width, config.first_attention.head_size
    norms = ("pre_self_attention_layer_norm", "post_self_attention_layer_norm")
    if config.family == "gemma":
        norms = ("pre_self_attention_norm", "pre_ffw_norm")
    return {
        "attention_norm": (f"{norms[0]}/scale", (width,)),
        "query": ("self_attention/query/kernel", (width, config.heads, head)),
        "key": ("self_attention/key/kernel", (width, config.first_attention.kv_heads, head)),
        "value": ("self_attention/value/kernel", (width, config.first_attention.kv_heads, head)),
        "attention_out": ("self_attention/out/kernel", (config.heads, head, width)),
        "mlp_norm": (f"{norms[1]}/scale", (width,)),
        "gate": ("mlp/wi_0/kernel", (width, config.mlp_width)),
        "up": ("mlp/wi_1/kernel", (width, config.mlp_width)),
        "down": ("mlp/wo/kernel", (config.mlp_width, width)),
    }


def _plain(config: ModelConfig, role: str, kernel: NDArray[Any]) -> NDArray[Any]:
    if role == "query":  # MaxText's attention leaves the scaling of scores to this kernel.
        kernel = kernel.astype(np.float32) * config.first_attention.head_size**0.5
    return kernel.reshape(config.shape_of(role, 0)[::-1]).T
