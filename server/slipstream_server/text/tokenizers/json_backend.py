"""Reads a tokenizer.json with the changes that transformers makes for the files beside it."""

import dataclasses
from pathlib import Path

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.models.folder import read_json, read_text
from slipstream_server.text.tokenizers.special_tokens import (
    PLAIN_MARK,
    AddedToken,
    Configs,
    added_tokens,
    llama_prefix,
    special_spellings,
)


def read_backend(path: Path, configs: Configs) -> tokenizers.Tokenizer:
    source = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing more specific.
        raise SetupError(f"{path} is not a tokenizer: {first_line(error)}") from error
    # Left over from training, these would silently change a prompt.
    backend.no_truncation()
    backend.no_padding()
    steps = [] if backend.normalizer is None else [backend.normalizer]
    # Byte-level tokenizers, such as DeepSeek's, name Llama's class too.
    is_sentencepiece = getattr(backend.model, "byte_fallback", False)
    if is_sentencepiece and (prefix := llama_prefix(path.parent, configs)):
        # Older files add the space in their normalizer, which adds it to a normalized token too.
        # `</s>` would then be found only after a space.
        steps = []
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prefix, split=False)
        strip = decoders.Strip(" ", left=int(prefix != "never"))
        pieces = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), strip]
        backend.decoder = decoders.Sequence(pieces)
    backend.normalizer = normalizers.Sequence([normalizers.Replace(PLAIN_MARK, ""), *steps])
    _add_listed_tokens(backend, path, normalizes=bool(steps))
    _add_named_tokens(backend, path.parent, configs)
    return backend


def _add_listed_tokens(backend: tokenizers.Tokenizer, path: Path, *, normalizes: bool) -> None:
    own = {
        token: AddedToken(x.content, x.special, x.lstrip, x.rstrip, x.single_word, x.normalized)
        for token, x in backend.get_added_tokens_decoder().items()
    }
    spellings = {x.content for x in own.values()}
    # The older added_tokens.json gives only spellings, which say nothing against a token's flags.
    listed = {
        token: x
        for token, x in added_tokens(path.parent).items()
        if x.content not in spellings or x != AddedToken(x.content)
    }
    special, changed = set(special_spellings(path.parent)), []
    for token, added in sorted((own | listed).items()):
        if token not in own and added.content in special:
            added = dataclasses.replace(added, special=True)
        normalized = not added.special if added.normalized is None else added.normalized
        # With no normalizer the flag changes no id, but would keep PLAIN_MARK from working.
        added = dataclasses.replace(added, normalized=normalized and normalizes)
        if added != own.get(token):
            changed.append(added)
    backend.add_tokens([tokenizers.AddedToken(**vars(x)) for x in changed])
    for token, added in listed.items():
        if (
            found := backend.token_to_id(added.content)
        ) != token and added.content not in spellings:
            raise SetupError(
                f"the files beside {path} give {added.content!r} the id {token}, but in that "
                f"tokenizer it is {found}; take them all from one model"
            )


def _add_named_tokens(backend: tokenizers.Tokenizer, folder: Path, configs: Configs) -> None:
    """A special token that has no id gets the next, unless the model has no row for that."""
    config = read_json(configs.model, optional=True)
    size = (text if isinstance(text := config.get("text_config"), dict) else config).get(
        "vocab_size"
    )
    rows = size if isinstance(size, int) else 0
    added = {x.content for x in backend.get_added_tokens_decoder().values()}
    for spelling, token in special_spellings(folder).items():
        has_id = backend.token_to_id(spelling) is not None
        if spelling not in added and (has_id or backend.get_vocab_size() < rows):
            backend.add_tokens([tokenizers.AddedToken(**vars(token))])
