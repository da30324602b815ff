"""Reads a model's config, tokenizer and template, so that errors show before the weights load."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import NamedTuple

from slipstream_engine.checkpoints.fetching import fetch_weights
from slipstream_engine.checkpoints.locate import HOW_TO_MAKE_A_TOKENIZER, Checkpoint, find_model
from slipstream_engine.errors import SetupError
from slipstream_engine.models.folder import GENERATION, TOKENIZERS, config_file, tokenizer_file
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_server.config.options import ServerOptions
from slipstream_server.errors import ServiceError
from slipstream_server.service.generation_defaults import (
    GenerationDefaults,
    read_generation_defaults,
)
from slipstream_server.text.templates.chat_template import ChatTemplate, find_template_source
from slipstream_server.text.templates.template_markers import TAG, find_answer_end
from slipstream_server.text.tokenizers.base import Tokenizer
from slipstream_server.text.tokenizers.special_tokens import Configs
from slipstream_server.text.tokenizers.tokenizer import NoTokenizer, load_tokenizer
from slipstream_server.text.tools.output_spec import END, ToolCallFormat

log = logging.getLogger(__name__)

_DEFAULTS = ServerOptions()


class ModelText(NamedTuple):
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    template: ChatTemplate


def read_model(
    name: str,
    source: SourceOptions,
    chat_template: str | None,
    options: ServerOptions = _DEFAULTS,
    *,
    with_adapter: bool = False,
) -> ModelText:
    checkpoint = find_model(name, source, with_adapter=with_adapter)
    checkpoint.model_config()  # Report an unsupported model before anything else.
    if chat_template is not None and os.path.isfile(file := os.path.expanduser(chat_template)):
        checkpoint.identity.add([os.path.abspath(file)])
    text = read_text_of(checkpoint, chat_template, options)
    counted = dataclasses.replace(checkpoint, token_count=text.tokenizer.token_count)
    return text._replace(checkpoint=counted)


def read_text_of(
    checkpoint: Checkpoint, chat_template: str | None, options: ServerOptions
) -> ModelText:
    with checkpoint.identity.unchanged():
        tokenizer = _tokenizer_of(checkpoint)
        path = checkpoint.tokenizer
        folder = path if path.is_dir() else path.parent
        if path == checkpoint.config or not find_template_source(folder):
            folder = checkpoint.config
        template = open_template(folder, tokenizer, chat_template, options)
    return ModelText(checkpoint, tokenizer, template)


def open_template(
    folder: Path, tokenizer: Tokenizer, override: str | None, options: ServerOptions
) -> ChatTemplate:
    """Also adds the tokens that end the template's answers to the tokenizer's stop ids."""
    template = ChatTemplate(
        folder,
        tokenizer.special_tokens,
        override,
        options.template_timeout,
        reasoning_parser=options.reasoning_parser,
        tool_call_parser=options.tool_call_parser,
    )
    known = {tokenizer.bos_id, *tokenizer.stop_ids}
    others = {
        text: token
        for token, text in tokenizer.added_spellings.items()
        # An added token may also be an ordinary word, which must not cut answers short.
        if token not in known and (tokenizer.is_special(token) or TAG.fullmatch(text))
    }
    if others:
        try:
            end = find_answer_end(template, others)
        except ServiceError as error:
            raise SetupError(f"cannot try the chat template: {error}") from error
        finally:
            template.close()  # Its process is started again by the first chat.
        if end:
            tokenizer.stop_ids |= {others[end]}
    if call_format := template.call_format(with_tools=True):
        tokenizer.stop_ids |= {others[x] for x in call_format.turn_ends if x in others}
    if call_format is ToolCallFormat.HARMONY:  # This token ends the reasoning too.
        tokenizer.stop_ids -= {x for x, text in tokenizer.added_spellings.items() if text == END}
    return template


def _tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    config, generation = checkpoint.config, checkpoint.generation
    if checkpoint.skip_tokenizer_init:
        return NoTokenizer(Configs(config_file(config), generation / GENERATION))
    return load_tokenizer(checkpoint.tokenizer, config, generation)


def check_tokenizer(checkpoint: Checkpoint, options: EngineOptions) -> None:
    """Real weights need a tokenizer that fits them, unless the user asked for token ids."""
    file = None if checkpoint.skip_tokenizer_init else tokenizer_file(checkpoint.tokenizer)
    if checkpoint.skip_tokenizer_init or options.load_format == "dummy":
        if not file:
            log.info("There is no tokenizer, so prompts must be token ids, and answers show ids")
    elif checkpoint.format == "config":
        fetch_weights(checkpoint)  # Raises, since missing weights are the error to report first.
    elif not file:
        raise SetupError(
            f"{checkpoint.name} has no {' or '.join(TOKENIZERS)}: name one with --tokenizer, or "
            f"pass --skip-tokenizer-init for token ids only. {HOW_TO_MAKE_A_TOKENIZER}"
        )
    # Added tokens may lie beyond, as Gemma 3's for images does. A prompt with one is refused.
    elif checkpoint.token_count > (vocabulary := checkpoint.model_config().vocab_size):
        raise SetupError(
            f"{file} has {checkpoint.token_count} tokens and the model only {vocabulary}, "
            "so it is another model's; name the right one with --tokenizer"
        )


def defaults_of(checkpoint: Checkpoint, options: ServerOptions) -> GenerationDefaults:
    if options.generation_config == "auto":
        with checkpoint.identity.unchanged():
            return read_generation_defaults(checkpoint.generation)
    return GenerationDefaults()
