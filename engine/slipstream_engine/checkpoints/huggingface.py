"""Hugging Face's layout: which plain tensors each of a checkpoint's names holds."""

import dataclasses
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slipstream_engine.checkpoints.quantized.gathering import gathered, refuse_packed
from slipstream_engine.checkpoints.quantized.storage import Storage
from slipstream_engine.checkpoints.safetensors_files import stored_arrays
from slipstream_engine.checkpoints.tensors import (
    Checksums,
    Expected,
    NamedArray,
    read_tensors,
    recipe_key,
    without_tied_head,
)
from slipstream_engine.models.config import (
    EXPERT_ROLES,
    LOOKED_UP,
    Attention,
    ModelConfig,
    is_per_expert,
    layer_of,
    role_of,
)

log = logging.getLogger(__name__)

# Where a release keeps its text model beside its vision tower, in old and new spellings.
_TEXT_PREFIXES = {"language_model.": "", "model.language_model.": "model."}
_NOT_TEXT = {
    "the vision model": (
        *("vision_tower", "multi_modal_projector", "visual"),
        *("embed_vision", "vision_embedder"),
    ),
    "the audio model": ("audio_tower", "embed_audio"),
    "multi-token prediction": ("mtp",),
}
_ROTATED = ("query", "key", "query_norm", "key_norm")
# The plain names that each stored tensor holds, for each of the experts in it.
_Held = dict[str, dict[int | None, dict[str, None]]]


def read_huggingface(
    folder: Path,
    config: ModelConfig,
    checksums: Checksums | None = None,
    storage: Storage | None = None,
) -> Iterator[NamedArray]:
    stored = checksums.wrap(stored_arrays(folder)) if checksums else stored_arrays(folder)
    used, unused = used_names(config, (array.name for array in stored))
    for what, count in unused.items():
        log.info("Leaving out %d arrays of %s", count, what)
    stored = [array._replace(name=used[array.name]) for array in stored if array.name in used]
    present = {array.name for array in stored}
    names = dict(config.tensor_names)
    if config.tied_head and not {names["embedding"], names["head"]} <= present:
        head = names.pop("head")
        if head in present:  # A tied pair may be saved under either name.
            names["embedding"] = head
    held = _held(config, names | _expert_names(config, present))
    uses = {name: _any_use(config, each) for name, each in held.items()}
    if storage:
        firsts = {name: next(itertools.chain(*each.values())) for name, each in held.items()}
        stored = gathered(stored, uses, firsts, storage)
    else:
        refuse_packed(stored)
    tensors = read_tensors(str(folder), stored, uses)
    return without_tied_head(config, str(folder), tensors) if "head" in names else tensors


def float_tensors(config: ModelConfig) -> dict[str, Expected]:
    """Every tensor that a checkpoint in floats may hold, under each of its spellings."""
    config, found = dataclasses.replace(config, stored_recipes={}), {}
    for spelling in config.expert_spellings:
        for name, each in _held(config, {**config.tensor_names, **spelling}).items():
            found[name] = _any_use(config, each)._replace(holds=(*itertools.chain(*each.values()),))
    if config.tied_head:
        found[config.tensor_names["head"]] = found[config.tensor_names["embedding"]]
    return found


def layer_matrices(config: ModelConfig) -> dict[str, Expected]:
    """The matrices that an adapter may change, by module, under each of their spellings.

    Their `unpack` only moves rows, so it also takes an array with another number of columns.
    """
    found = {}
    for spelling in config.expert_spellings:
        names = {**config.tensor_names, **spelling}
        names = {x: names[x] for x in names if not (x in (*LOOKED_UP, "head") or is_per_expert(x))}
        for name, each in _held(config, names).items():
            if len((use := _use(config, list(each[None]))).shape) == 2:
                found[name.removesuffix(".weight")] = use
    return found


def used_names(config: ModelConfig, names: Iterable[str]) -> tuple[dict[str, str], Counter[str]]:
    """The `text_name` of each name that the model uses, and how many others each part has."""
    prefixes, used, unused = _unused_prefixes(config), {}, Counter[str]()
    for name in names:
        own = text_name(config, name)
        if what := next((x for x in prefixes if own.startswith(prefixes[x])), None):
            unused[what] += 1
        # Older versions of transformers saved RoPE's frequencies, which the config gives.
        elif not own.endswith("inv_freq"):
            used[name] = own
    return used, unused


def text_name(config: ModelConfig, name: str) -> str:
    """A name as the family's causal language model has it, with no vision wrapper around it."""
    for prefix, replacement in _TEXT_PREFIXES.items():
        if name.startswith(prefix):
            name = replacement + name.removeprefix(prefix)
            break
    # An embedding model may be saved as the bare decoder.
    is_bare = config.pooling and not name.startswith(("model.", _head_prefix(config)))
    return f"model.{name}" if is_bare else name


def _unused_prefixes(config: ModelConfig) -> dict[str, tuple[str, ...]]:
    """The starts of the names that play no part in the model's answers, by what they belong to."""
    prefixes = {
        what: tuple(f"{root}{part}." for root in ("", "model.") for part in parts)
        for what, parts in _NOT_TEXT.items()
    }
    # Gemma 4's releases hold these for every layer.
    prefixes["layers that share another's keys and values"] = tuple(
        config.tensor_names[role].format(layer=layer).removesuffix("weight")
        for layer, attention in enumerate(config.attention)
        if isinstance(attention, Attention) and attention.kv_source is not None
        for role in ("key", "value", "key_norm")
    )
    if config.pooling:
        prefixes["the head"] = (_head_prefix(config),)
    return prefixes


def _head_prefix(config: ModelConfig) -> str:
    return config.tensor_names["head"].removesuffix("weight")


def _expert_names(config: ModelConfig, present: Collection[str]) -> dict[str, str]:
    """The spelling that the checkpoint has, or else the published one."""
    if not (experts := config.experts):
        return {}

    def is_present(spelling: Mapping[str, str]) -> bool:
        name = spelling["expert_down"].format(layer=experts.layers[0], expert=0)
        return any(each.startswith(name.removesuffix("weight")) for each in present)

    return dict(next((x for x in experts.spellings if is_present(x)), experts.spellings[0]))


def _held(config: ModelConfig, names: Mapping[str, str]) -> _Held:
    held: _Held = defaultdict(lambda: defaultdict(dict))
    for layer in range(config.layers):
        roles = {*config.roles(layer), "head"}
        for role, name in names.items():
            if role not in roles:
                continue
            stacks_experts = is_per_expert(role) and "{expert}" not in name
            for expert, plain in enumerate(config.plain_names(role, layer)):
                stored = name.format(layer=layer, expert=expert)
                held[stored][expert if stacks_experts else None][plain] = None
    return held


def _any_use(config: ModelConfig, held: Mapping[int | None, Iterable[str]]) -> Expected:
    return _use(config, list(held[None])) if None in held else _stacked_use(config, held.values())


def _use(config: ModelConfig, names: Sequence[str]) -> Expected:
    role, attention = role_of(names[0]), config.attention[layer_of(names[0])]
    shapes = [config.shape_of(role_of(name), layer_of(name)) for name in names]
    ends = list(itertools.accumulate(shape[0] for shape in shapes))
    rows: list[Any] = list(map(slice, [0, *ends], ends))
    if turn := config.interleaved.get(role):
        rows = [np.arange(ends[-1]).reshape(-1, 2, turn)[:, which].ravel() for which in (0, 1)]
    shape = (ends[-1], *shapes[0][1:])
    is_transposed = role in EXPERT_ROLES and config.experts and config.experts.transposed
    if config.stored_recipes.get(recipe_key(names[0])) == "mxfp4":
        is_transposed = False  # Its blocks always have their inputs last.

    def unpack(stored: NDArray[Any]) -> Iterator[NamedArray]:
        stacked = stored.T if is_transposed else stored.ravel() if len(shape) == 1 else stored
        for name, own in zip(names, rows, strict=True):
            array = stacked[own]
            if name.endswith("_norm"):
                array = array.astype(np.float32) + config.norm_gain_offset
            if isinstance(attention, Attention) and role_of(name) in _ROTATED:
                array = _paired(attention, array)
            yield name, array

    if role.endswith("_conv") and not isinstance(attention, Attention):
        return Expected((shape[0] // attention.taps, 1, attention.taps), unpack)
    return Expected(shape[::-1] if is_transposed else shape, unpack)


def _stacked_use(config: ModelConfig, experts: Iterable[Iterable[str]]) -> Expected:
    uses = [_use(config, list(names)) for names in experts]

    def unpack(stacked: NDArray[Any]) -> Iterator[NamedArray]:
        for expert, use in enumerate(uses):
            yield from use.unpack(stacked[expert])

    return Expected((len(uses), *uses[0].shape), unpack)


def _paired(attention: Attention, matrix: NDArray[Any]) -> NDArray[Any]:
    """Reorders each head for partial RoPE. The kernels pair element i with i + head_size / 2, so
    the second half of the rotated elements moves there. Scores do not depend on the order."""
    pairs, half = len(attention.rope.frequencies), attention.head_size // 2
    if pairs == half:
        return matrix
    order = np.r_[:pairs, 2 * pairs : half + pairs, pairs : 2 * pairs, half + pairs : 2 * half]
    return matrix[np.arange(len(matrix)).reshape(-1, 2 * half)[:, order].ravel()]
