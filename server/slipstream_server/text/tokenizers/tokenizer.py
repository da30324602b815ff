"""What the service asks of a tokenizer, and which kind a path holds."""

import logging
import sys
from pathlib import Path
from typing import Protocol

from slipstream_engine.errors import SetupError
from slipstream_engine.models.folder import GENERATION, config_file, read_json, tokenizer_file
from slipstream_server.errors import InvalidRequest
from slipstream_server.text.tokenizers.json_tokenizer import JsonTokenizer
from slipstream_server.text.tokenizers.sentencepiece_tokenizer import SentencePieceTokenizer
from slipstream_server.text.tokenizers.special_tokens import Configs, ids_in_configs

log = logging.getLogger(__name__)


class Tokenizer(Protocol):
    special_tokens: dict[str, str]  # Such as {"bos_token": "<s>"}.
    added_spellings: dict[int, str]  # Of the tokens that are found in a text before the rest.
    bos_id: int | None
    stop_ids: frozenset[int]
    longest_token: int  # In characters.
    token_count: int  # One more than the highest id that is not an added token's.
    # A broken character decodes to a U+FFFD for each byte, and a special token breaks one.
    replaces_each_byte: bool

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def is_special(self, token: int) -> bool: ...

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""

    def opening_bytes(self, token: int) -> bytes | None:
        """What it adds at the start of a text. None if the next token is at the start too."""


def load_tokenizer(
    path: Path, model: Path | None = None, generation: Path | None = None
) -> Tokenizer:
    """`path` is a folder, or a tokenizer's file, which is read with the settings beside it.

    `model` is the folder or the bare config whose BOS and stop ids are added, and `generation`
    the folder of its generation_config.json, if that is another.
    """
    model = model or path
    file = tokenizer_file(path)
    own = path.parent if model == file else model
    configs = Configs(config_file(own), (generation or own) / GENERATION)
    if file is None:
        if path != model:
            raise SetupError(
                f"there is no tokenizer at {path}: --tokenizer takes a tokenizer.json, "
                "a SentencePiece model, or a folder with tokenizer.json or tokenizer.model"
            )
        return NoTokenizer(configs)
    settings = file.with_name("tokenizer_config.json")
    if read_json(settings, optional=True).get("split_special_tokens"):
        raise SetupError(
            f"{settings} sets split_special_tokens, which is not supported, since a chat "
            "template's markers would become plain text; take that setting out"
        )
    kind = JsonTokenizer if file.suffix == ".json" else SentencePieceTokenizer
    tokenizer = kind(file, configs)
    if path != model:
        log.info("Tokenizer: %s", file)
    if not tokenizer.stop_ids:
        log.warning(
            "Neither the tokenizer nor the config names a stop token, so answers run to their "
            "length limit. Set eos_token_id in the config."
        )
    return tokenizer


class NoTokenizer:
    """Takes no text, and spells each token as its id."""

    replaces_each_byte = False
    token_count = 0

    def __init__(self, configs: Configs) -> None:
        self.special_tokens: dict[str, str] = {}
        self.added_spellings: dict[int, str] = {}
        self.bos_id = next(iter(ids_in_configs(configs, "bos")), None)
        self.stop_ids = frozenset(ids_in_configs(configs, "eos"))
        self.longest_token = sys.maxsize  # So that a text is refused for the right reason.

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        raise InvalidRequest(
            "this model has no tokenizer; "
            "send a list of token ids, or start the server with a tokenizer (see --tokenizer)",
            param="prompt",
        )

    def is_special(self, token: int) -> bool:
        return False

    def token_bytes(self, token: int) -> bytes:
        return b" %d" % token

    def opening_bytes(self, token: int) -> bytes | None:
        return self.token_bytes(token)
