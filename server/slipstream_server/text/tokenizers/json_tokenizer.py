"""A tokenizer.json, through the tokenizers library."""

import json
import re
from pathlib import Path

from slipstream_server.text.tokenizers.base import Tokenizer
from slipstream_server.text.tokenizers.json_backend import read_backend
from slipstream_server.text.tokenizers.special_tokens import Configs, ids_in_configs, named_tokens

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class JsonTokenizer(Tokenizer):
    def __init__(self, path: Path, configs: Configs) -> None:
        self._backend = read_backend(path, configs)
        self.special_tokens = named_tokens(path.parent) or self._named_by_configs(configs)
        vocabulary = self._backend.get_vocab()
        self.longest_token = max(map(len, vocabulary))

        decoder = json.loads(self._backend.decoder.__getstate__()) if self._backend.decoder else {}
        decoders = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self._byte_of = _byte_level_alphabet() if "ByteLevel" in decoders else None
        self._has_byte_tokens = "ByteFallback" in decoders
        self._added = self._backend.get_added_tokens_decoder()
        self.added_spellings = {token: added.content for token, added in self._added.items()}
        self.token_count = 1 + max(set(vocabulary.values()) - self._added.keys(), default=-1)
        super().__init__(configs, {token for token, x in self._added.items() if x.special})
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_text: str = self._backend.decode(self._anchor)
        # Some tokenizers put a space before a text, and take it off again when decoding.
        self._pads_with_space = b"".join(map(self.token_bytes, self._anchor)) == b" a" and (
            self._anchor_text == "a"
        )

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike encode(), the batch call releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        if add_special_tokens and ids[:2] == [self.bos_id] * 2:
            return ids[1:]  # The text already began with a BOS.
        return ids

    def opening_bytes(self, token: int) -> bytes | None:
        if not (piece := self.token_bytes(token)):
            return None
        return piece.removeprefix(b" ") if self._pads_with_space else piece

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
        return text.removeprefix(self._anchor_text).encode()

    def _id_of(self, spelling: str) -> int | None:
        token: int | None = self._backend.token_to_id(spelling)
        return token

    def _named_by_configs(self, configs: Configs) -> dict[str, str]:
        """tokenizer.json gives no token a role, and templates print an unset one as empty."""
        return {
            f"{role}_token": piece
            for role in ("bos", "eos")
            for token in ids_in_configs(configs, role)[:1]
            if (piece := self._backend.id_to_token(token))
        }


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {
        chr(256 + index): byte for index, byte in enumerate(others)
    }
