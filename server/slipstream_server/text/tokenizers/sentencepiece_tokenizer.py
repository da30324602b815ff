"""A SentencePiece model, through its library, with the special tokens that the library lacks."""

import dataclasses
import logging
import re
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.models.folder import read_json
from slipstream_server.text.tokenizers.base import Tokenizer
from slipstream_server.text.tokenizers.special_tokens import (
    PLAIN_MARK,
    AddedToken,
    Configs,
    added_tokens,
    llama_prefix,
    named_tokens,
    special_spellings,
)
from slipstream_server.text.tokenizers.token_splitter import TokenSplitter

log = logging.getLogger(__name__)

_ModelProto: Any = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
_SPACE = "▁"
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")


class SentencePieceTokenizer(Tokenizer):
    replaces_each_byte = True

    def __init__(self, path: Path, configs: Configs) -> None:
        settings = read_json(path.parent / "tokenizer_config.json", optional=True)
        proto = _read_model(path)
        normalizer = proto.normalizer_spec
        if settings.get("add_prefix_space") is False:
            normalizer.add_dummy_prefix = False
        self._prefixes: bool = normalizer.add_dummy_prefix
        self._trims: bool = normalizer.remove_extra_whitespaces
        # The library puts a space before any text, so also before one that follows a special
        # token. `legacy: false` asks for none there, which takes a processor of its own.
        self._library = self._after_token = _open(path, proto)
        self._after_space = self._library
        prefix = llama_prefix(path.parent, configs)
        is_legacy = prefix == "always" if prefix else settings.get("legacy") is not False
        if self._prefixes and (prefix or not is_legacy):
            normalizer.add_dummy_prefix = False
            bare = _open(path, proto)
            self._after_token = self._library if is_legacy else bare
            # transformers then adds no space to a text that starts with one.
            self._after_space = self._library if self._trims else bare

        self._pieces: list[str] = [entry.piece for entry in proto.pieces]
        self._added = self._find_added(path.parent)
        self._mark_special(path.parent)
        self._splitter = TokenSplitter(self._added)
        own = enumerate(proto.pieces)
        self.added_spellings = {token: x.piece for token, x in own if x.type == x.USER_DEFINED}
        self.added_spellings |= {token: added.content for token, added in self._added.items()}
        self.token_count = 1 + max(set(range(len(self._pieces))) - self._added.keys(), default=-1)

        self.special_tokens = self._own_roles() | named_tokens(path.parent)
        super().__init__(configs, {token for token, x in self._added.items() if x.special})
        self.longest_token = max(
            map(len, [*self._pieces, *(added.content for added in self._added.values())])
        )
        adds_bos = settings.get("add_bos_token") is not False
        self._before = [self.bos_id] if adds_bos and self.bos_id is not None else []
        self._after = self._ids_for("eos", configs)[:1] if settings.get("add_eos_token") else []

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        ids: list[int] = []
        for part in self._splitter.split(text):
            if isinstance(part, int):
                ids.append(part)
            elif part[0] in (" ", _SPACE) and self._after_space is not self._library:
                ids += self._after_space.encode(part.replace(PLAIN_MARK, ""))
            # A model that trims would lose a leading space, were it not for the prefix.
            elif not ids or (self._trims and part[0].isspace()):
                ids += self._library.encode(part.replace(PLAIN_MARK, ""))
            else:
                ids += self._after_token.encode(part.replace(PLAIN_MARK, ""))
        if not add_special_tokens:
            return ids
        before = [] if ids[:1] == self._before else self._before  # The text may have a BOS.
        return before + ids + self._after

    def opening_bytes(self, token: int) -> bytes | None:
        piece = self.token_bytes(token)
        # Only a piece's own space can be the prefix, and not a byte's or the unknown piece's.
        starts_word = token < len(self._pieces) and self._pieces[token].startswith(_SPACE)
        if starts_word and self._trims:
            return piece[1:] or None
        if starts_word and self._prefixes:
            return piece[1:]
        return piece or None

    def _find_bytes(self, token: int) -> bytes:
        added = self._added.get(token)
        if added and (added.special or token >= len(self._pieces)):
            return added.content.encode()
        if not 0 <= token < len(self._pieces):
            return b""  # An embedding may have more rows than the tokenizer has tokens.
        if self._library.is_byte(token):
            return bytes([int(self._pieces[token][1:-1], 16)])  # Such as <0x0A>.
        if self._library.is_unknown(token):
            return str(self._library.decode([token])).encode()
        return (added.content if added else self._pieces[token]).replace(_SPACE, " ").encode()

    def _find_added(self, folder: Path) -> dict[int, AddedToken]:
        """The library finds user-defined pieces by itself, but never a control piece."""
        found = {
            token: AddedToken(piece, special=True)
            for token, piece in enumerate(self._pieces)
            if self._library.is_control(token)
        }
        for token, added in added_tokens(folder).items():
            found[token] = dataclasses.replace(added, special=added.special or token in found)
        return found

    def _mark_special(self, folder: Path) -> None:
        unknown = []
        for spelling in sorted(special_spellings(folder)):
            if (named := self._id_of(spelling)) is None:
                unknown.append(spelling)
            else:
                added = self._added.get(named, AddedToken(spelling))
                self._added[named] = dataclasses.replace(added, special=True)
        if unknown:
            log.warning(
                "%s gives no id to these special tokens, so they are read as plain text: %s",
                folder,
                ", ".join(unknown),
            )

    def _id_of(self, spelling: str) -> int | None:
        token: int = self._library.piece_to_id(spelling)
        own = token if self._pieces[token] == spelling else None  # Else it is the unknown piece.
        return next((token for token, x in self._added.items() if x.content == spelling), own)

    def _own_roles(self) -> dict[str, str]:
        ids = {
            "bos_token": self._library.bos_id(),
            "eos_token": self._library.eos_id(),
            "pad_token": self._library.pad_id(),
            "unk_token": self._library.unk_id(),
        }
        return {role: self._pieces[token] for role, token in ids.items() if token >= 0}


def _read_model(path: Path) -> Any:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    try:
        proto = _ModelProto.FromString(raw)
    except DecodeError:
        proto = _ModelProto()
    # The settings follow the pieces. The library would load a file that was cut between two.
    if not (proto.pieces and proto.HasField("normalizer_spec")):
        raise SetupError(f"{path} is not a SentencePiece model: {_what_it_is(raw)}")
    if proto.denormalizer_spec.precompiled_charsmap:
        raise SetupError(f"{path} has denormalization rules, which cannot be applied to a stream")
    return proto


def _what_it_is(raw: bytes) -> str:
    if raw.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; fetch the file with `git lfs pull`"
    if _TIKTOKEN_LINE.match(raw):
        return "it is a tiktoken file, as Llama 3's is; give --tokenizer the model's tokenizer.json"
    return "it is truncated, or another kind of file" if raw else "it is empty"


def _open(path: Path, proto: Any) -> SentencePieceProcessor:
    try:
        return SentencePieceProcessor(model_proto=proto.SerializeToString())
    except (RuntimeError, ValueError) as error:
        raise SetupError(f"{path} is not a SentencePiece model: {first_line(error)}") from error
