"""A model's tokenizer.json, with the special tokens that its other files name."""

import json
import logging
import re
import sys
from pathlib import Path
from typing import Protocol

import tokenizers

from slipstream_engine.checkpoints.folder import config_file, read_json, read_text
from slipstream_engine.errors import SetupError, first_line
from slipstream_server.errors import InvalidRequest

log = logging.getLogger(__name__)

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer(Protocol):
    special_tokens: dict[str, str]  # Such as {"bos_token": "<s>"}.
    bos_id: int | None
    stop_ids: frozenset[int]
    longest_token: int  # In characters.
    pads_with_space: bool  # It puts a space before a text, and takes it off again when decoding.

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def is_special(self, token: int) -> bool: ...

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""


def load_tokenizer(model: Path) -> Tokenizer:
    """Of a model as `find_model` gives it."""
    if (model / "tokenizer.json").is_file():
        return JsonTokenizer(model)
    log.warning("There is no tokenizer.json, so prompts must be token ids, and answers show ids.")
    return NoTokenizer(model)


class NoTokenizer:
    """Takes no text, and spells each token as its id."""

    def __init__(self, model: Path) -> None:
        self.special_tokens: dict[str, str] = {}
        self.bos_id = next(iter(_ids_in_configs(model, "bos")), None)
        self.stop_ids = frozenset(_ids_in_configs(model, "eos"))
        self.longest_token = sys.maxsize  # So that a text is refused for the right reason.
        self.pads_with_space = False

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        raise InvalidRequest(
            "this model has no tokenizer.json; send a list of token ids", param="prompt"
        )

    def is_special(self, token: int) -> bool:
        return False

    def token_bytes(self, token: int) -> bytes:
        return b" %d" % token


class JsonTokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        source = read_text(path)
        try:
            self._backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing more specific.
            raise SetupError(f"{path} is not a tokenizer: {first_line(error)}") from error
        # Left over from training, these would silently change a prompt.
        self._backend.no_truncation()
        self._backend.no_padding()

        self.special_tokens = _special_tokens(folder)
        self.bos_id = next(iter(self._ids_for("bos", folder)), None)
        self.stop_ids = frozenset(self._ids_for("eos", folder))
        self.longest_token = max(map(len, self._backend.get_vocab()))

        decoder = json.loads(source).get("decoder") or {}
        decoders = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self._byte_of = _byte_level_alphabet() if "ByteLevel" in decoders else None
        self._has_byte_tokens = "ByteFallback" in decoders
        self._added = self._backend.get_added_tokens_decoder()
        self._special_ids = {token for token, added in self._added.items() if added.special}
        self._bytes: dict[int, bytes] = {}
        self._anchor = self.encode("a", add_special_tokens=False)
        self.pads_with_space = b"".join(map(self.token_bytes, self._anchor)) == b" a" and (
            self._backend.decode(self._anchor) == "a"
        )

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike encode(), the batch call lets go of the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        if add_special_tokens and ids[:2] == [self.bos_id] * 2:
            return ids[1:]  # The text had spelled out its own.
        return ids

    def is_special(self, token: int) -> bool:
        return token in self._special_ids

    def token_bytes(self, token: int) -> bytes:
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def _find_bytes(self, token: int) -> bytes:
        piece: str | None = self._backend.id_to_token(token)
        if piece is None:
            return b""  # An embedding may have more rows than the tokenizer has tokens.
        if self._byte_of and token not in self._added and set(piece) <= self._byte_of.keys():
            return bytes(self._byte_of[character] for character in piece)
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        if self._byte_of or token in self._special_ids:
            return piece.encode()
        # A decoder treats the first token differently, so put another in front.
        text: str = self._backend.decode([*self._anchor, token])
        return text.removeprefix(self._backend.decode(self._anchor)).encode()

    def _ids_for(self, role: str, folder: Path) -> list[int]:
        """The tokenizer's own token for a role, then those of the configs."""
        own = self._backend.token_to_id(self.special_tokens.get(f"{role}_token", ""))
        return ([] if own is None else [own]) + _ids_in_configs(folder, role)


def _ids_in_configs(model: Path, role: str) -> list[int]:
    ids: list[object] = []
    for path in (config_file(model), model / "generation_config.json"):
        value = read_json(path, optional=True).get(f"{role}_token_id")
        ids += value if isinstance(value, list) else [value]
    return [token for token in ids if isinstance(token, int) and token >= 0]


def _special_tokens(folder: Path) -> dict[str, str]:
    found = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in read_json(folder / name, optional=True).items():
            content = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(content, str):
                found[key] = content
    return found


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {
        chr(256 + index): byte for index, byte in enumerate(others)
    }
