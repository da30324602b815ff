"""Resolves a model's name to the locations of its config, tokenizer and weights."""

import contextlib
import dataclasses
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from huggingface_hub.utils.tqdm import disable_progress_bars

from slipstream_engine.checkpoints import converted, hub
from slipstream_engine.checkpoints.identity import ModelIdentity
from slipstream_engine.checkpoints.peft_config import parse_config
from slipstream_engine.checkpoints.peft_files import AdapterFolder
from slipstream_engine.checkpoints.quantized.storage import Storage, read_storage
from slipstream_engine.checkpoints.safetensors_files import INDEX, SINGLE
from slipstream_engine.checkpoints.small_files import small_files
from slipstream_engine.checkpoints.store import Store, in_bucket
from slipstream_engine.checkpoints.tensors import matrix_keys
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.models.families import read_config
from slipstream_engine.models.folder import (
    ADAPTER,
    BESIDE_TOKENIZER,
    CONFIG_FILES,
    GENERATION,
    TOKENIZERS,
    config_file,
    presets,
    read_json,
    text_files,
    tokenizer_file,
)
from slipstream_engine.models.sentence_transformers import MODULES, module_files
from slipstream_engine.options import EngineOptions, Quantization, RopeOrder, SourceOptions
from slipstream_engine.quantization import Recipe

Format = Literal["config", "huggingface", "orbax", "converted"]

HOW_TO_MAKE_A_TOKENIZER = (
    "From vocab.json and merges.txt, or from tekken.json, transformers makes a tokenizer.json: "
    "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)"
)


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    name: str  # As the user gave it.
    format: Format  # "config" has no weights.
    weights: str  # A folder, or for Orbax and our own format perhaps a gs:// one.
    config: Path  # A folder with config.json, or that file alone.
    tokenizer: Path  # A folder or a file. Equals `config` if there is no tokenizer.
    generation: Path  # The folder with generation_config.json, or else `config`.
    on_hub: bool = False
    quantization: Quantization = "none"  # That of a converted checkpoint.
    recipes: Mapping[str, Recipe] = field(default_factory=dict, hash=False)  # From a manifest.
    rope_order: RopeOrder = "auto"
    skip_tokenizer_init: bool = False
    token_count: int = 0  # The tokenizer's size without added tokens, once it is known.
    adapter_rank: int = 0  # Of a LoRA adapter beside the weights, with which the model answers.
    given: tuple[str, ...] = ()  # The folders and files that the user named for its parts.
    identity: ModelIdentity = field(default_factory=ModelIdentity, compare=False, repr=False)

    def storage(self) -> Storage | None:
        """How another library has quantized the weights, if one has."""
        if self.format not in ("huggingface", "config"):
            return None
        places = [self.config]
        # A config from --hf-config-path may describe the model, and not how these files store it.
        # It may also stand in for one that cannot be read.
        with contextlib.suppress(SetupError):
            if (own := Path(self.weights)) != self.config and read_json(config_file(own)):
                places.append(own)
        return next(filter(None, (read_storage(place, self.config) for place in places)), None)

    def is_quantized(self) -> bool:
        return self.resolve(EngineOptions()).quantization != "none"

    def model_config(self) -> ModelConfig:
        """The model's config, with the recipes that its stored weights have fixed."""
        config = read_config(self.config)
        if storage := self.storage():
            return dataclasses.replace(config, stored_recipes=storage.recipes)
        stored = {key: self.recipes.get(key, "none") for key in matrix_keys(config)}
        if self.quantization == "none":  # Floats may still be quantized, also beside MXFP4.
            stored = {key: recipe for key, recipe in stored.items() if recipe != "none"}
        return dataclasses.replace(config, stored_recipes=stored)

    def resolve(self, options: EngineOptions) -> EngineOptions:
        """Returns the options with the stored quantization, and room for the model's adapter."""
        if rank := self.adapter_rank:
            serves_others = options.enable_lora
            options = dataclasses.replace(
                options,
                enable_lora=True,
                max_loras=options.max_loras if serves_others else 1,
                max_lora_rank=max(rank, options.max_lora_rank) if serves_others else rank,
            )
        if storage := self.storage():
            quantization = storage.quantization(options.quantization)
            return dataclasses.replace(options, quantization=quantization)
        if self.quantization == "none":
            return options
        if options.quantization not in ("none", self.quantization):
            raise SetupError(
                f"{self.name} is stored in {self.quantization}, so it cannot become "
                f"{options.quantization}; pass --quantization {self.quantization}, "
                "or start from the original model"
            )
        return dataclasses.replace(options, quantization=self.quantization)


def find_model(
    name: str, options: SourceOptions = SourceOptions(), *, with_adapter: bool = False
) -> Checkpoint:
    """Fetches only small files, so that an unusable model is refused before a large download.

    A model that comes with an adapter is refused too, unless the caller will apply that.
    """
    if options.skip_tokenizer_init and options.tokenizer:
        raise SetupError(
            f"--skip-tokenizer-init asks for no tokenizer, and --tokenizer for "
            f"{options.tokenizer}; pass only one of them"
        )
    seeks_tokenizer = not (options.tokenizer or options.skip_tokenizer_init)
    found = _find(name, options.revision, tokenizer=seeks_tokenizer)
    if found.format == "huggingface":
        found = dataclasses.replace(found, adapter_rank=_adapter_rank(found, with_adapter))
    if options.revision and not found.on_hub:
        raise SetupError(f"--revision is for a model on the hub, and {name} is not one")
    if options.rope_order != "auto" and found.format != "orbax":
        raise SetupError(f"--rope-order is for MaxText checkpoints, and {name} is not one")
    config, tokenizer = found.config, found.tokenizer
    if found.format == "huggingface" and not found.on_hub and not config_file(config).is_file():
        _refuse_a_folder_of_checkpoints(name, config)
    if options.hf_config_path:
        lacks_tokenizer = not tokenizer_file(tokenizer)
        other = _find(options.hf_config_path, tokenizer=lacks_tokenizer and seeks_tokenizer)
        config, tokenizer = other.config, other.config if lacks_tokenizer else tokenizer
    elif found.format == "orbax" and not config_file(config).is_file():
        raise SetupError(
            f"{name} is an Orbax checkpoint, which has no config: pass --hf-config-path with a "
            f"config.json, a model's folder or hub name, or a preset ({', '.join(presets())})"
        )
    if not config_file(config).is_file():
        raise SetupError(
            f"{options.hf_config_path or name} has no config.json, so it is not a Hugging Face "
            "model folder, and it is no Orbax checkpoint"
        )
    if options.tokenizer:
        tokenizer = find_tokenizer(options.tokenizer)
    elif options.skip_tokenizer_init:
        tokenizer = config
    elif not tokenizer_file(tokenizer):
        tokenizer = (_tokenizer_above(name) if found.format == "orbax" else None) or config
    folders = (found.config, config, tokenizer)
    generation = next((folder for folder in folders if (folder / GENERATION).is_file()), config)
    named = filter(None, (name, options.hf_config_path, options.tokenizer))
    places = (each if in_bucket(each) else _local_path(each) for each in named)
    _record_small_files(found, config, tokenizer, generation)
    return dataclasses.replace(
        found,
        config=config,
        tokenizer=tokenizer,
        generation=generation,
        rope_order=options.rope_order,
        skip_tokenizer_init=options.skip_tokenizer_init
        or (found.skip_tokenizer_init and not tokenizer_file(tokenizer)),
        given=tuple(str(place) for place in places if place),
    )


def _record_small_files(found: Checkpoint, config: Path, tokenizer: Path, generation: Path) -> None:
    """Checksums every file that a restart would read again, other than the weights."""
    found.identity.add([config_file(config), generation / GENERATION, *text_files(tokenizer)])
    if config.is_dir():
        found.identity.add(config / name for name in (MODULES, *module_files(config)))
    # The chat template may come from beside the config.
    found.identity.add(x for x in text_files(config) if x.name not in TOKENIZERS)
    if found.format == "huggingface":
        found.identity.add([Path(found.weights, INDEX), config_file(found.config)])


def _find(name: str, revision: str | None = None, *, tokenizer: bool) -> Checkpoint:
    if in_bucket(name):
        if found := _in_store(name, name):
            return found
        raise SetupError(
            f"there is no Orbax or converted checkpoint at {name}; for MaxText, give a step's "
            "folder, and for a Hugging Face folder, copy it here or mount the bucket"
        )
    if not (path := _local_path(name) or presets().get(name.lower())):
        files = (*CONFIG_FILES, INDEX, ADAPTER, MODULES)
        path = _from_hub(name, revision, files, tokenizer=tokenizer)
        _fetch_modules(name, path)
        return dataclasses.replace(_plain(name, "huggingface", path), on_hub=True)
    if path.is_file():
        if path.suffix != ".json":
            raise SetupError(f"{name} is a file; give the folder that holds config.json")
        return _plain(name, "config", path)
    is_plain = any(path.glob("*.safetensors")) and not (path / converted.MANIFEST).exists()
    found = None if is_plain else _in_store(name, str(path))
    return found or _plain(name, "huggingface", path)


def _fetch_modules(name: str, folder: Path) -> None:
    """Only modules.json says which further files an embedding model has."""

    def is_enough(folder: Path) -> bool:
        listed = hub.listed_files(name, folder)
        needed = (x for x in files if (x in listed if listed else "Pooling" in x))
        return all((folder / x).is_file() for x in needed)

    if files := module_files(folder):
        with disable_progress_bars():
            hub.download(name, files, folder.name, is_enough)


def _plain(name: str, kind: Format, path: Path) -> Checkpoint:
    return Checkpoint(
        name=name, format=kind, weights=str(path), config=path, tokenizer=path, generation=path
    )


def _in_store(name: str, location: str) -> Checkpoint | None:
    store = Store(location)
    for whole in (store.location, f"{store.location}/{converted.PREVIOUS}"):
        (identity := ModelIdentity()).add([f"{whole}/{converted.MANIFEST}"])
        if manifest := converted.read_manifest(Store(whole)):
            found = _plain(name, "converted", small_files(whole))
            return dataclasses.replace(
                found,
                weights=whole,
                quantization=manifest.quantization,
                recipes=manifest.recipes,
                # A checkpoint stored without a tokenizer serves token ids, unless given one.
                skip_tokenizer_init=set(manifest.files or ()).isdisjoint(TOKENIZERS),
                identity=identity,
            )
    # MaxText keeps the tree one level below the step's folder.
    for weights in (store.location + below for below in ("", "/items", "/model_params")):
        if Store(weights).is_orbax():
            found = _plain(name, "orbax", small_files(store.location))
            return dataclasses.replace(found, weights=weights)
    return None


def _tokenizer_above(name: str) -> Path | None:
    """Google's releases keep the tokenizer beside the checkpoint's folder."""
    above = os.path.dirname(name.rstrip("/") if in_bucket(name) else str(_local_path(name)))
    if above != "gs:/" and tokenizer_file(folder := small_files(above)):
        return folder
    return None


def find_tokenizer(name: str) -> Path:
    if in_bucket(name):
        folder, _, file = name.rpartition("/")
        is_file = file.endswith((".json", ".model"))
        path = small_files(folder, (file,)) / file if is_file else small_files(name)
    else:
        path = _local_path(name) or _from_hub(name, None, (), tokenizer=True)
    if not tokenizer_file(path):
        raise SetupError(
            f"--tokenizer {name} is no tokenizer, and has no {' or '.join(TOKENIZERS)}. "
            + HOW_TO_MAKE_A_TOKENIZER
        )
    return path


def _local_path(name: str) -> Path | None:
    if not name:
        raise SetupError("the model's name is empty")
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if path.exists():
        return path
    if name.startswith(("/", ".", "~")) or path.suffix in (".json", ".model"):
        kind = "file" if path.suffix in (".json", ".model") else "folder"
        raise SetupError(f"there is no {kind} {name}")
    return None


def _from_hub(name: str, revision: str | None, files: tuple[str, ...], *, tokenizer: bool) -> Path:
    def is_enough(folder: Path) -> bool:
        has_config = not files or config_file(folder).is_file()
        return has_config and not (tokenizer and tokenizer_file(folder) is None)

    with disable_progress_bars():
        wanted = (*files, *BESIDE_TOKENIZER, *(TOKENIZERS[:1] if tokenizer else ()))
        folder = hub.download(name, wanted, revision, is_enough)
        if tokenizer and not tokenizer_file(folder):
            hub.download(name, TOKENIZERS[1:], folder.name)
    return folder


def _adapter_rank(found: Checkpoint, is_allowed: bool) -> int:
    """The highest rank of the adapter beside the weights, or 0 if there is none."""
    name, folder = found.name, found.config
    listed = hub.listed_files(name, folder) if found.on_hub else set()
    if not (ADAPTER in listed or (folder / ADAPTER).is_file()):
        return 0
    # Some trainers save the base's config beside an adapter, without its weights.
    weights = (SINGLE, INDEX)
    has_weights = any(x in listed or (folder / x).is_file() for x in weights)
    if not (config_file(folder).is_file() and (has_weights or (found.on_hub and not listed))):
        base = read_json(folder / ADAPTER, optional=True).get("base_model_name_or_path")
        words = (str(base or "BASE_MODEL"), "--enable-lora", "--lora-modules", f"adapter={name}")
        raise SetupError(
            f"{name} holds a LoRA adapter, and no base model. Serve it with "
            f"`slipstream serve {shlex.join(words)}`, and ask for the model `adapter`"
        )
    if not is_allowed:
        other = "download the model and take" if found.on_hub else "take"
        raise SetupError(
            f"{name} has an {ADAPTER}, and its adapter cannot be applied here. Merge it into the "
            "weights with PEFT's merge_and_unload() and save them in a new folder, or "
            f"{other} that file away to use the base model"
        )
    try:
        settings = parse_config(AdapterFolder(str(folder)).config)
    except SetupError as error:
        raise SetupError(f"cannot use the adapter in {name}: {error}") from error
    return max([settings.r, *(settings.rank_pattern or {}).values()])


def _refuse_a_folder_of_checkpoints(name: str, folder: Path) -> None:
    """Names a checkpoint to pass instead of its parent, such as a MaxText run's folder."""
    inside = (*folder.glob("*/_METADATA"), *folder.glob("*/items"), *folder.glob("*/*/items"))
    if found := [path.parent for path in inside]:
        latest = max(found, key=lambda path: (len(path.name), path.name))
        raise SetupError(f"{name} holds checkpoints; give one, such as {latest}")
