"""Finds the draft model that `--speculative-config` names."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from slipstream_engine.checkpoints.locate import Checkpoint, find_model
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import EngineOptions, SourceOptions


class Draft(NamedTuple):
    checkpoint: Checkpoint
    config: ModelConfig
    options: EngineOptions  # The main model's, with the draft's own quantization.


def find_draft(options: EngineOptions) -> Draft | None:
    """Fetches only small files."""
    asked = options.speculative_config
    if not (asked and asked.draft_model):
        return None
    with about_the_draft():
        checkpoint = find_model(asked.draft_model, SourceOptions(revision=asked.revision))
        usual = options.quantization if checkpoint.quantization == "none" else "none"
        own = dataclasses.replace(options, quantization=asked.quantization or usual)
        return Draft(checkpoint, checkpoint.model_config(), checkpoint.resolve(own))


@contextlib.contextmanager
def about_the_draft() -> Iterator[None]:
    """Says which of the two models an error is about."""
    try:
        yield
    except SetupError as error:
        error.args = (f"the draft model of --speculative-config: {error}",)
        raise
