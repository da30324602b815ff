"""The defaults that a model's generation_config.json gives to HTTP and Python requests."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError, field_validator

from slipstream_engine.contract import MAX_LOGIT_BIASES, Sampling
from slipstream_engine.errors import SetupError
from slipstream_engine.models.folder import GENERATION, config_file, read_json
from slipstream_server.service.sampling_params import SAMPLING_FIELDS, SamplingParams

log = logging.getLogger(__name__)

# Settings that change the output in transformers and that we lack, with their neutral values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "bad_words_ids": ([],),
    "begin_suppress_tokens": ([],),
    "constraints": ([],),
    "diversity_penalty": (0,),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "forced_bos_token_id": (),
    "forced_decoder_ids": ([],),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "max_time": (),
    "min_length": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beam_groups": (1,),
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "penalty_alpha": (0,),
    "sequence_bias": ([], {}),
    "token_healing": (False,),
    "top_h": (),
    "typical_p": (1,),
    "watermarking_config": (),
}
_ONLY_WHEN_SAMPLING = ("epsilon_cutoff", "eta_cutoff", "top_h", "typical_p")
_USUAL_MAX_LENGTH = 20  # The default in transformers, which older files write out.
_OLD_DEFAULTS = {"do_sample": False, "top_k": 50}  # Older config.json files write these out too.
_OPENAI_SAMPLING = Sampling(temperature=1.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationDefaults:
    """Without arguments, these are OpenAI's defaults."""

    sampling: Sampling = _OPENAI_SAMPLING
    max_tokens: int | None = None  # None allows whatever room the context has left.
    max_length: int | None = None  # Of the prompt and the output together.
    min_tokens: int = 0
    stop: tuple[str, ...] = ()  # Added to a request's own, on every protocol.
    suppress_tokens: tuple[int, ...] = ()  # They get the lowest logit_bias.


class _GenerationConfig(SamplingParams):
    """The settings that we take from the file. Those of `Sampling` have a request's ranges."""

    do_sample: bool = True
    max_new_tokens: PositiveInt | None = None
    max_length: PositiveInt | None = None
    min_new_tokens: NonNegativeInt = 0
    stop_strings: tuple[str, ...] = ()
    suppress_tokens: list[NonNegativeInt] = Field([], max_length=MAX_LOGIT_BIASES)

    @field_validator("stop_strings", mode="before")
    @classmethod
    def _one_text_or_many(cls, given: Any) -> tuple[str, ...]:
        texts = [given] if isinstance(given, str) else given
        if not (isinstance(texts, list) and all(isinstance(x, str) and x for x in texts)):
            raise ValueError("must be a text or a list of texts, none of them empty")
        return tuple(texts)


_FILE_KEYS = SAMPLING_FIELDS | (_GenerationConfig.known_keys() - SamplingParams.known_keys())


def read_generation_defaults(model: Path) -> GenerationDefaults:
    """`model` is a folder or a bare config. As in transformers, the config's own settings count if
    there is no generation_config.json."""
    has_own_file = (model / GENERATION).is_file()
    path = model / GENERATION if has_own_file else config_file(model)
    usual = {} if has_own_file else _OLD_DEFAULTS
    content = read_json(path, optional=True)
    settings = {key: x for key, x in content.items() if x is not None and x != usual.get(key)}
    defaults = _parse(path, settings)
    unused = () if settings.get("do_sample", True) else _ONLY_WHEN_SAMPLING
    lacking = [
        f"{key}={json.dumps(value)}"
        for key, value in settings.items()
        if key in _UNSUPPORTED
        and value not in _UNSUPPORTED[key]
        and key not in (*unused, *_FILE_KEYS)
    ]
    if lacking:
        raise SetupError(
            f"{path} has settings that change answers and are not supported: "
            f"{', '.join(lacking)[:500]}. Remove them, or pass --generation-config none to take "
            "nothing but stop tokens from that file"
        )
    ours, plain = _flattened(defaults), _flattened(GenerationDefaults())
    if in_force := [f"{key}={value}" for key, value in ours.items() if value != plain[key]]:
        log.info("Defaults for HTTP requests: %s", ", ".join(in_force))
    return defaults


def _flattened(defaults: GenerationDefaults) -> dict[str, Any]:
    names = (name for name in SamplingParams.model_fields if name in SAMPLING_FIELDS)
    others = {name: value for name, value in vars(defaults).items() if name != "sampling"}
    return {name: getattr(defaults.sampling, name) for name in names} | others


def _parse(path: Path, settings: dict[str, Any]) -> GenerationDefaults:
    given = {key: value for key, value in settings.items() if key in _FILE_KEYS}
    # As in transformers, `max_new_tokens` overrules `max_length`.
    if "max_new_tokens" in given or given.get("max_length") == _USUAL_MAX_LENGTH:
        given.pop("max_length", None)
    try:
        config = _GenerationConfig.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0])
        reason = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
        raise SetupError(f"{path}: {key} {reason}, not {json.dumps(settings[key])}") from None
    sampling = dataclasses.replace(_OPENAI_SAMPLING, **config.given(SAMPLING_FIELDS))
    if not config.do_sample:  # transformers is then greedy, and ignores the file's cut-offs.
        sampling = dataclasses.replace(sampling, temperature=0.0, top_p=1.0, top_k=0, min_p=0.0)
    return GenerationDefaults(
        sampling=sampling,
        max_tokens=config.max_new_tokens,
        max_length=config.max_length,
        min_tokens=config.min_new_tokens,
        stop=config.stop_strings,
        suppress_tokens=tuple(config.suppress_tokens),
    )
