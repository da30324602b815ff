"""The special and added tokens that the files around a tokenizer name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from slipstream_engine.errors import SetupError
from slipstream_engine.models.folder import read_json

_SETTINGS = "tokenizer_config.json"
_ROLES = tuple(f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("lstrip", "rstrip", "single_word", "normalized")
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
    normalized: bool | None = None  # Found in the normalized text. By default, unless special.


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
        for settings in _naming_files(folder)
        for key, value in settings.items()
        if key.endswith("_token") and (content := _content(value)) is not None
    }


def special_spellings(folder: Path) -> dict[str, AddedToken]:
    """Those that have a role, then those that are only listed, as transformers numbers new ones."""
    lesser, winner = _naming_files(folder)
    named = {key: x for key, x in (lesser | winner).items() if key.endswith("_token")}
    values = [named.get(role) for role in (*_ROLES, *named)]
    for settings in (winner, lesser):
        for key in ("additional_special_tokens", "extra_special_tokens"):
            if isinstance(listed := settings.get(key), list | dict):
                values += listed.values() if isinstance(listed, dict) else listed
    found: dict[str, AddedToken] = {}
    for value in values:
        if content := _content(value):
            flags = {x: isinstance(value, dict) and bool(value.get(x)) for x in _FLAGS}
            found.setdefault(content, AddedToken(content, special=True, **flags))
    return found


def added_tokens(folder: Path) -> dict[int, AddedToken]:
    """By id. The older added_tokens.json has only spellings, so tokenizer_config.json wins."""
    path = folder / "added_tokens.json"
    try:
        ids = msgspec.convert(read_json(path, optional=True), dict[str, int])
        path = folder / _SETTINGS
        entries = read_json(path, optional=True).get("added_tokens_decoder") or {}
        described = msgspec.convert(entries, dict[int, AddedToken], str_keys=True)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path} has an added token that is not valid: {error}") from error
    return {token: AddedToken(content) for content, token in ids.items()} | described


def llama_prefix(folder: Path, configs: Configs) -> Literal["always", "first", "never"] | None:
    """Where transformers' LlamaTokenizer puts a space: before each stretch of text between added
    tokens, before the first, or nowhere. None if transformers would use another class."""
    settings = read_json(folder / _SETTINGS, optional=True)
    config = read_json(configs.model, optional=True)
    name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    # For these families, transformers takes the files as they are, whatever class they name.
    is_literal = config.get("model_type") in ("mistral", "phi3")
    if is_literal or name not in ("LlamaTokenizer", "LlamaTokenizerFast"):
        return None
    if settings.get("add_prefix_space") is False:
        return "never"
    return "always" if settings.get("legacy") else "first"


def _naming_files(folder: Path) -> list[dict[str, Any]]:
    """The later one wins. As in transformers, that is the older kind unless the newer has ids."""
    files = [read_json(folder / x, optional=True) for x in ("special_tokens_map.json", _SETTINGS)]
    return files if "added_tokens_decoder" in files[1] else files[::-1]


def _content(value: Any) -> str | None:
    content = value.get("content") if isinstance(value, dict) else value
    return content if isinstance(content, str) else None
