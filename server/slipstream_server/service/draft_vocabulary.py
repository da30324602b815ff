"""Refuses a draft model whose token ids mean something else than the main model's."""

from slipstream_engine.checkpoints.draft import about_the_draft, find_draft
from slipstream_engine.checkpoints.fetching import fetch_weights
from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.errors import SetupError
from slipstream_engine.models.folder import tokenizer_file
from slipstream_engine.options import EngineOptions
from slipstream_server.text.tokenizers.tokenizer import load_tokenizer


def check_draft_model(main: Checkpoint, options: EngineOptions, *, fetch: bool = True) -> None:
    """Its weights are fetched here, so that all replicas find them."""
    if (draft := find_draft(options)) is None:
        return
    with about_the_draft():
        if difference := _difference(draft.checkpoint, main):
            raise SetupError(
                f"{draft.checkpoint.name} has another vocabulary than {main.name}: {difference}; "
                "choose a draft model with the same tokenizer"
            )
        if fetch and options.load_format != "dummy":
            fetch_weights(draft.checkpoint)


def _difference(draft: Checkpoint, main: Checkpoint) -> str | None:
    """The sizes of one family pad their embeddings differently, and rename spare special tokens.
    So the tokenizers' ordinary tokens decide, and the embeddings' sizes only without those."""
    both = (draft, main)
    if any(x.skip_tokenizer_init or not tokenizer_file(x.tokenizer) for x in both):
        theirs, ours = (x.model_config().vocab_size for x in both)
        return None if theirs == ours else f"its vocab_size is {theirs}, and not {ours}"
    small, large = (load_tokenizer(x.tokenizer, x.config, x.generation) for x in both)
    if small.token_count != large.token_count:
        return f"it has {small.token_count} tokens, and not {large.token_count}"
    for token in range(large.token_count):
        found, wanted = small.token_bytes(token), large.token_bytes(token)
        if found != wanted and not (small.is_special(token) or large.is_special(token)):
            return f"its token {token} is {found!r}, and not {wanted!r}"
    return None
