"""Turns a model's name into a local folder, and reads the folder's small files."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from slipstream_engine.errors import SetupError, first_line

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


def find_model(model: str) -> Path:
    """The folder with the model's config and tokenizer. Weights are fetched apart, so that a
    model that cannot be served is refused before gigabytes are downloaded."""
    with disable_progress_bars():
        folder = _local_folder(model) or _download(model, _SMALL_FILES)
    if not (folder / "config.json").is_file():
        raise SetupError(f"{model} has no config.json, so it is not a Hugging Face model folder")
    return folder


def fetch_weights(model: str, folder: Path) -> list[Path]:
    """The safetensors files of a model that `find_model` put in `folder`."""
    names = _weight_files(folder / WEIGHTS_INDEX)
    if not all((folder / name).is_file() for name in names) and not _local_folder(model):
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


def _local_folder(model: str) -> Path | None:
    if not model:
        raise SetupError("the model's name is empty")
    path = Path(os.path.expanduser(model))
    if path.is_dir():
        return path
    if path.exists():
        raise SetupError(f"{model} is a file; give the folder that holds config.json")
    if model.startswith(("/", ".", "~")):
        raise SetupError(f"there is no folder {model}")
    return None


def _download(model: str, names: Sequence[str], revision: str | None = None) -> Path:
    try:
        patterns = list(names)
        return Path(
            huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=patterns)
        )
    except hub_errors.GatedRepoError as error:
        raise SetupError(
            f"{model} is gated: accept its licence on huggingface.co, and set HF_TOKEN"
        ) from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise SetupError(
            f"{model!r} is neither a folder nor a model on the Hugging Face hub "
            "(a private model needs HF_TOKEN)"
        ) from error
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise SetupError(
            f"{model!r} is not a folder, and could not be downloaded: {first_line(error)}"
        ) from error
