"""Finds and reads a model's config, tokenizer and template files."""

import json
from pathlib import Path
from typing import Any

from slipstream_engine.errors import SetupError

_PRESETS = Path(__file__).with_name("presets")

GENERATION = "generation_config.json"
CONFIG_FILES = ("config.json", GENERATION)
TOKENIZERS = ("tokenizer.json", "tokenizer.model")  # The first that a folder has is used.
BESIDE_TOKENIZER = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
SMALL_FILES = (*CONFIG_FILES, *TOKENIZERS, *BESIDE_TOKENIZER)
MORE_TEMPLATES = tuple(f"additional_chat_templates/{x}.jinja" for x in ("default", "tool_use"))
ADAPTER = "adapter_config.json"


def presets() -> dict[str, Path]:
    """The configs of well-known models."""
    return {path.stem: path for path in sorted(_PRESETS.glob("*.json"))}


def config_file(model: Path) -> Path:
    return model / "config.json" if model.is_dir() else model


def tokenizer_file(path: Path) -> Path | None:
    """The tokenizer file in a folder, or `path` itself unless it is a model's config."""
    if not path.is_file():
        return next((path / name for name in TOKENIZERS if (path / name).is_file()), None)
    if path.suffix == ".json" and path.name not in TOKENIZERS:
        return path if isinstance(read_json(path).get("model"), dict) else None
    return path


def text_files(path: Path) -> list[Path]:
    """Every file that a tokenizer or template at `path` would be read from, existing or not."""
    folder, file = path if path.is_dir() else path.parent, tokenizer_file(path)
    if not path.is_dir() and not file:
        return []
    candidates = [folder / name for name in TOKENIZERS] if path.is_dir() else [path]
    # A tokenizer file of lower priority is ignored, since the hub's cache may gain one later.
    candidates = candidates[: candidates.index(file) + 1] if file else candidates
    return candidates + [folder / name for name in (*BESIDE_TOKENIZER, *MORE_TEMPLATES)]


def read_text(path: Path) -> str:
    """Reads UTF-8, dropping a byte-order mark and converting CRLF to line feeds."""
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
