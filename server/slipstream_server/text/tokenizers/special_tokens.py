"""The special and added tokens that the files around a tokenizer name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from slipstream_engine.errors import SetupError
from slipstream_engine.models.folder import read_json

_NAMING_FILES = ("special_tokens_map.json", "tokenizer_config.json")  # The later one wins.
# A tokenizer finds no added token across this, and then drops it. Unicode keeps these code points
# for a program's own use.
PLAIN_MARK = "\ufdd0\ufdef"


@dataclass(frozen=True)
class AddedToken:
    """A token that is found in a text by its spelling, before the rest is tokenized."""

    content: str
    special: bool = False  # Left out of the output's text.
    lstrip: bool = False  # It absorbs the whitespace before it.
    rstrip: bool = False  # It absorbs the whitespace after it.
    single_word: bool = False  # Not found inside a word.


class Configs(NamedTuple):
    """A model's files that give token ids. Either may be missing."""

    model: Path
    generation: Path


def ids_in_configs(configs: Configs, role: str) -> list[int]:
    """`role` is "bos" or "eos"."""
    config, generation = (read_json(path, optional=True) for path in configs)
    ids: list[object] = []
    for settings in (config, config.get("text_config"), generation):
        value = settings.get(f"{role}_token_id") if isinstance(settings, dict) else None
        ids += value if isinstance(value, list) else [value]
    return [token for token in ids if isinstance(token, int) and token >= 0]


def named_tokens(folder: Path) -> dict[str, str]:
    """Such as {"bos_token": "<s>"}."""
    return {
        key: content
        for name in _NAMING_FILES
        for key, value in read_json(folder / name, optional=True).items()
        if key.endswith("_token") and (content := _content(value)) is not None
    }


def special_spellings(folder: Path) -> set[str]:
    """The special tokens that have a role, and those that are only listed."""
    spellings: set[str | None] = set(named_tokens(folder).values())
    for name in _NAMING_FILES:
        settings = read_json(folder / name, optional=True)
        for key in ("additional_special_tokens", "extra_special_tokens"):
            listed = settings.get(key)
            if isinstance(listed, list | dict):
                spellings.update(
                    map(_content, listed.values() if isinstance(listed, dict) else listed)
                )
    return set(filter(None, spellings))


def added_tokens(folder: Path) -> dict[int, AddedToken]:
    """By id. The older added_tokens.json has only spellings, so tokenizer_config.json wins."""
    path = folder / "added_tokens.json"
    try:
        ids = msgspec.convert(read_json(path, optional=True), dict[str, int])
        path = folder / "tokenizer_config.json"
        entries = read_json(path, optional=True).get("added_tokens_decoder") or {}
        described = msgspec.convert(entries, dict[int, AddedToken], str_keys=True)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path} has an added token that is not valid: {error}") from error
    return {token: AddedToken(content) for content, token in ids.items()} | described


def _content(value: Any) -> str | None:
    content = value.get("content") if isinstance(value, dict) else value
    return content if isinstance(content, str) else None
