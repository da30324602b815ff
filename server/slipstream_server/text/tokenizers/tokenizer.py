"""Loads the kind of tokenizer that a path holds."""

import logging
import sys
from pathlib import Path

from slipstream_engine.errors import SetupError
from slipstream_engine.models.folder import GENERATION, config_file, read_json, tokenizer_file
from slipstream_server.errors import InvalidRequest
from slipstream_server.text.tokenizers.base import Tokenizer
from slipstream_server.text.tokenizers.json_tokenizer import JsonTokenizer
from slipstream_server.text.tokenizers.sentencepiece_tokenizer import SentencePieceTokenizer
from slipstream_server.text.tokenizers.special_tokens import Configs

log = logging.getLogger(__name__)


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


class NoTokenizer(Tokenizer):
    """Takes no text, and spells each token as its id."""

    token_count = 0

    def __init__(self, configs: Configs) -> None:
        self.special_tokens = {}
        self.added_spellings = {}
        super().__init__(configs, special_ids=set())
        self.longest_token = sys.maxsize  # No text is then refused as too long before `encode`.

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        raise InvalidRequest(
            "this model has no tokenizer; "
            "send a list of token ids, or start the server with a tokenizer (see --tokenizer)",
            param="prompt",
        )

    def _find_bytes(self, token: int) -> bytes:
        return b" %d" % token
