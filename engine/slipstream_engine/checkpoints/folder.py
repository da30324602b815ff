"""Turns a model's name into a local path, and reads its small files."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from slipstream_engine.errors import SetupError, first_line

_PRESETS = Path(__file__).parents[1] / "models/presets"
WEIGHTS_INDEX = "model.safetensors.index.json"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    WEIGHTS_INDEX,
)


def presets() -> dict[str, Path]:
    """The shapes of well-known models whose hub pages are gated."""
    return {path.stem: path for path in sorted(_PRESETS.glob("*.json"))}


def find_model(model: str) -> Path:
    """The folder with the model's config and tokenizer, or the config itself where there is
    nothing else. Weights are fetched apart, so that a model that cannot be served is refused
    before gigabytes are downloaded."""
    with disable_progress_bars():
        found = _local_path(model) or _download(model, _SMALL_FILES)
    if not config_file(found).is_file():
        raise SetupError(f"{model} has no config.json, so it is not a Hugging Face model folder")
    return found


def config_file(model: Path) -> Path:
    return model / "config.json" if model.is_dir() else model


def fetch_weights(model: str, folder: Path) -> list[Path]:
    """The safetensors files of a model that `find_model` put in `folder`."""
    if not folder.is_dir():
        raise SetupError(
            f"{model} is only a config: give a model's folder or hub name, "
            "or pass --load-format dummy for random weights"
        )
    names = _weight_files(folder / WEIGHTS_INDEX)
    if not all((folder / name).is_file() for name in names) and not _local_path(model):
        # A snapshot's folder is named for its commit, which keeps config and weights together.
        folder = _download(model, names, revision=folder.name)
    for name in names:
        if not (folder / name).is_file():
            raise SetupError(f"{model} has no {name}; only safetensors weights can be loaded")
    return [folder / name for name in names]


def read_text(path: Path) -> str:
    """Without a byte-order mark, and with plain line feeds."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def _weight_files(index: Path) -> list[str]:
    if not index.exists():
        return ["model.safetensors"]
    file_of = read_json(index).get("weight_map")
    if not isinstance(file_of, dict) or set(map(type, file_of.values())) != {str}:
        raise SetupError(f"{index} needs a weight_map from tensor names to file names")
    names: list[str] = sorted(set(file_of.values()))
    for name in names:
        if Path(name).name != name:
            raise SetupError(f"{index} names a file outside its folder: {name}")
    return names


def _local_path(model: str) -> Path | None:
    if not model:
        raise SetupError("the model's name is empty")
    path = Path(os.path.expanduser(model))
    if path.is_dir() or (path.suffix == ".json" and path.is_file()):
        return path
    if path.exists():
        raise SetupError(f"{model} is a file; give the folder that holds config.json")
    if model.startswith(("/", ".", "~")):
        raise SetupError(f"there is no {'file' if path.suffix == '.json' else 'folder'} {model}")
    return presets().get(model.lower())


def _download(model: str, names: Sequence[str], revision: str | None = None) -> Path:
    try:
        patterns = list(names)
        return Path(
            huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=patterns)
        )
    except hub_errors.GatedRepoError as error:
        raise SetupError(
            f"{model} is gated: accept its licence on huggingface.co, and set HF_TOKEN; "
            f"`plan` and --load-format dummy also take a preset: {', '.join(presets())}"
        ) from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise SetupError(
            f"{model!r} is neither a folder nor a model on the Hugging Face hub "
            f"(a private model needs HF_TOKEN), nor a preset ({', '.join(presets())})"
        ) from error
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise SetupError(
            f"{model!r} is not a folder, and could not be downloaded: {first_line(error)}"
        ) from error
