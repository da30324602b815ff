"""Reads all of a model but its weights, so that whatever is wrong with that shows at once."""

from typing import NamedTuple

from slipstream_engine.checkpoints.locate import Checkpoint, find_model
from slipstream_engine.models.families import read_config
from slipstream_engine.options import SourceOptions
from slipstream_server.caps import DEFAULT_CAPS, Caps
from slipstream_server.generation_defaults import GenerationDefaults, read_generation_defaults
from slipstream_server.options import ServerOptions
from slipstream_server.text.chat_template import ChatTemplate, find_template_source
from slipstream_server.text.tokenizer import Tokenizer, load_tokenizer


class ModelText(NamedTuple):
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    template: ChatTemplate


def read_model(
    name: str, options: SourceOptions, chat_template: str | None, caps: Caps = DEFAULT_CAPS
) -> ModelText:
    checkpoint = find_model(name, options)
    read_config(checkpoint.config)  # An unsupported model is the first thing to hear about.
    return read_text_of(checkpoint, chat_template, caps)


def read_text_of(checkpoint: Checkpoint, chat_template: str | None, caps: Caps) -> ModelText:
    tokenizer = load_tokenizer(checkpoint.tokenizer, checkpoint.config, checkpoint.generation)
    folder = checkpoint.tokenizer if checkpoint.tokenizer.is_dir() else checkpoint.tokenizer.parent
    if checkpoint.tokenizer == checkpoint.config or not find_template_source(folder):
        folder = checkpoint.config
    template = ChatTemplate(folder, tokenizer.special_tokens, chat_template, caps.template_timeout)
    return ModelText(checkpoint, tokenizer, template)


def defaults_of(checkpoint: Checkpoint, options: ServerOptions) -> GenerationDefaults:
    if options.generation_config == "auto":
        return read_generation_defaults(checkpoint.generation)
    return GenerationDefaults()
