"""Reads a LoRA adapter as PEFT saves it, after checking it against the base model."""

import contextlib
import hashlib
import logging
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slipstream_engine.checkpoints import huggingface, peft_files
from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.checkpoints.peft_config import MERGE, LoraConfig, parse_config
from slipstream_engine.checkpoints.peft_files import AdapterFolder, Entry, parse_header
from slipstream_engine.checkpoints.safetensors_files import DTYPES
from slipstream_engine.checkpoints.tensors import FLOATS, Expected, first_of
from slipstream_engine.contract import AdapterLayer, LoraMatrix
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig, layer_of, role_of

log = logging.getLogger(__name__)

_PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
_ROUTER = re.compile(r"\.(gate|router|router\.layer)$")
_ROOM_FOR_TOWERS = 256 << 20  # Bytes of factors for vision and audio, which are left out.
_LARGEST = float.fromhex("0x1.fep127")  # In bfloat16.
_CHANGED = "its files have changed since it was loaded; put them back, or load it again"


class AdapterFiles(NamedTuple):
    location: str  # An absolute folder, or a gs:// URL.
    digest: str
    rank: int  # The highest of its modules'.
    size: int  # The bytes of its factors, as they are stored.


class _Module(NamedTuple):
    name: str
    matrix: Expected
    scale: float
    a: Entry  # [rank, inputs]
    b: Entry  # [outputs, rank]


def find_adapter(source: str, base: Checkpoint, max_rank: int) -> AdapterFiles:
    """Fetches an adapter from a folder, the hub or a bucket, and checks all of it."""
    config = base.model_config()
    with _named(source):
        local = peft_files.locate(source)
        folder = AdapterFolder(location := local or peft_files.fetch_config(source))
        settings = parse_config(folder.config, source)
        if not settings.rank_pattern:  # Then this is known without the weights.
            _check_rank(settings.r, max_rank)
        if not local:
            sides = sum(sum(x.shape) for x in huggingface.layer_matrices(config).values())
            peft_files.fetch_weights(source, location, 4 * max_rank * sides + _ROOM_FOR_TOWERS)
        header = folder.header()
        entries, skipped = _for_text(parse_header(header), config)
        modules = _modules(entries, settings, config)
        _check_rank(rank := max(module.a.shape[0] for module in modules), max_rank)
        tensors = folder.tensors(header, entries.values())
        for module in modules:
            _factors(module, tensors)
    for what, count in skipped.items():
        log.info("Leaving out the %d tensors that adapter %s has for %s", count, source, what)
    # Adapters are often trained on a copy under another name, so only shapes can refuse one.
    if settings.names_another_base(base.name):
        log.warning(
            "The adapter %s was trained on %.200r, and is served on %s. Their shapes agree, but "
            "unless their weights do too, its answers will be poor.",
            *(source, settings.base_model_name_or_path, base.name),
        )
    digest = _digest(folder.config, header) + _digest(*tensors.values())
    return AdapterFiles(location, digest, rank, sum(map(len, tensors.values())))


def read_adapter(
    location: str, digest: str, config: ModelConfig, dtype: str
) -> tuple[AdapterLayer, ...]:
    """The matrices of each layer, from the very bytes that `find_adapter` checked."""
    with _named(location):
        folder = AdapterFolder(location)
        header = folder.header()
        # The header has a digest of its own, so that a changed one cannot ask for a huge read.
        if not digest.startswith(start := _digest(folder.config, header)):
            raise SetupError(_CHANGED)
        entries, _ = _for_text(parse_header(header), config)
        tensors = folder.tensors(header, entries.values())
        if start + _digest(*tensors.values()) != digest:
            raise SetupError(_CHANGED)
        layers: tuple[dict[str, LoraMatrix], ...] = tuple({} for _ in range(config.layers))
        for module in _modules(entries, parse_config(folder.config), config):
            a, b = _factors(module, tensors)
            shared = a.astype(dtype).tobytes()
            for name, own in module.matrix.unpack(b.astype(dtype)):
                layers[layer_of(name)][role_of(name)] = LoraMatrix(len(a), shared, own.T.tobytes())
    return layers


@contextlib.contextmanager
def _named(source: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"cannot use the adapter {source}: {error}") from error


def _check_rank(rank: int, max_rank: int) -> None:
    if rank > max_rank:
        raise SetupError(
            f"its rank is {rank}, and --max-lora-rank is {max_rank}; "
            f"start the server with --max-lora-rank {rank}"
        )


def _digest(*parts: bytes | memoryview) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.hexdigest()


def _for_text(
    entries: Mapping[str, Entry], config: ModelConfig
) -> tuple[dict[str, Entry], dict[str, int]]:
    """The tensors that bear on text, and how many others there are for each part of the model."""
    used, skipped = huggingface.used_names(config, (x.removeprefix(_PEFT_PREFIX) for x in entries))
    return {x: entries[x] for x in entries if x.removeprefix(_PEFT_PREFIX) in used}, skipped


def _modules(
    entries: Mapping[str, Entry], settings: LoraConfig, config: ModelConfig
) -> list[_Module]:
    """Pairs the factors, and checks their names and shapes."""
    matrices = huggingface.layer_matrices(config)
    pairs: dict[str, dict[str, Entry]] = {}
    for name, entry in entries.items():
        found = _FACTOR.fullmatch(name.removeprefix(_PEFT_PREFIX))
        if not found or huggingface.text_name(config, found[1]) not in matrices:
            raise SetupError(_why_no_place(name.removeprefix(_PEFT_PREFIX)[:200], settings))
        if pairs.setdefault(found[1], {}).setdefault(found[2], entry) is not entry:
            raise SetupError(f"it holds {found[1]}.lora_{found[2]} twice")
    if not pairs:
        raise SetupError("it has no factors for the text model")
    modules = []
    for name, (rank, scale) in settings.ranks_and_scales(pairs).items():
        matrix = matrices[huggingface.text_name(config, name)]
        outputs, inputs = matrix.shape
        for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            _check_entry(f"{name}.lora_{factor}", pairs[name].get(factor), shape, settings)
        modules.append(_Module(name, matrix, scale, pairs[name]["A"], pairs[name]["B"]))
    _check_targets(pairs, matrices, settings)
    return modules


def _check_targets(
    stored: Collection[str], matrices: Collection[str], settings: LoraConfig
) -> None:
    """PEFT would pass over a module that only the config or only the file has."""
    stored, matrices = ([x for x in names if "layers." in x] for names in (stored, matrices))
    prefix, *others = sorted({name.partition("layers.")[0] for name in stored}) or [""]
    if others:
        raise SetupError(f"it has factors under both {prefix}layers and {others[0]}layers")
    ends = (name.partition("layers.")[2] for name in matrices)
    layers = {f"{prefix}layers.{end}": int(end.partition(".")[0]) for end in ends}
    if (targets := settings.targets(layers)) is None:
        return
    if extra := [name for name in stored if name not in targets]:
        raise SetupError(
            f"it holds factors for {first_of(extra)}, which its config does not target"
        )
    # PEFT finds a router only in the versions of transformers that make it a linear module.
    if missing := [x for x in layers if x in targets and x not in stored and not _ROUTER.search(x)]:
        raise SetupError(
            f"its config targets {first_of(missing)}, for which it lacks factors"
            + _other_base(settings)
        )


def _why_no_place(name: str, settings: LoraConfig) -> str:
    if re.search("embed_tokens|lm_head", name):
        return f"it holds {name}, and embeddings and the head cannot be adapted; {MERGE}"
    if re.search(r"\.(experts|input_linear|output_linear)\.", name):
        return f"it holds {name}, and a mixture's experts cannot be adapted; {MERGE}"
    if name.endswith("bias"):
        return f"it holds {name}, and biases (bias, lora_bias) cannot be adapted; {MERGE}"
    if not _FACTOR.fullmatch(name):
        return f"it holds {name}, which is not a LoRA factor; {MERGE}"
    return f"it holds {name}, and the model's layers have no such matrix{_other_base(settings)}"


def _other_base(settings: LoraConfig) -> str:
    named = settings.base_model_name_or_path
    return "; it may be for another base model" + (f" (it names {named[:200]})" if named else "")


def _check_entry(
    name: str, entry: Entry | None, shape: tuple[int, int], settings: LoraConfig
) -> None:
    if entry is None:
        raise SetupError(f"it lacks {name}")
    if (dtype := DTYPES.get(entry.dtype)) not in FLOATS:
        raise SetupError(
            f"{name} is stored as {entry.dtype[:20]}, and not as {' or '.join(FLOATS)}"
        )
    if entry.shape != shape:
        raise SetupError(
            f"{name} has shape {list(entry.shape[:4])}, but the model and the adapter's rank imply "
            f"{list(shape)}{_other_base(settings)}"
        )
    start, stop = entry.data_offsets
    if stop - start != math.prod(shape) * np.dtype(dtype).itemsize:
        raise SetupError(
            f"the header gives {name} {stop - start} bytes, which do not fit its shape"
        )


def _factors(
    module: _Module, tensors: Mapping[Entry, memoryview]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """A, [rank, inputs], and B with the scale in it, [outputs, rank], in float32."""
    a, b = (
        np.frombuffer(tensors[x], DTYPES[x.dtype]).reshape(x.shape).astype(np.float32)
        for x in (module.a, module.b)
    )
    with np.errstate(all="ignore"):
        b *= np.float32(module.scale)
    if not (np.abs(a).max() <= _LARGEST and np.abs(b).max() <= _LARGEST):
        raise SetupError(f"{module.name} holds NaN or infinity, or is scaled to it")
    return a, b
