"""What a model's generation_config.json sets for the HTTP requests that leave it out."""

import dataclasses
import json
import logging
import sys
from pathlib import Path
from typing import Any

from slipstream_engine.errors import SetupError
from slipstream_engine.models.folder import GENERATION, config_file, read_json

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
    "suppress_tokens": ([],),
    "token_healing": (False,),
    "top_h": (),
    "typical_p": (1,),
    "watermarking_config": (),
}
_ONLY_WHEN_SAMPLING = ("epsilon_cutoff", "eta_cutoff", "top_h", "typical_p")
_USUAL_MAX_LENGTH = 20  # The default of transformers, which older files spell out.
_SPELLED_OUT_IN_OLD_CONFIGS = {"do_sample": False, "top_k": 50}  # These were defaults too.


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationDefaults:
    """Without arguments, OpenAI's."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # Zero keeps every token.
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    max_tokens: int | None = None  # None leaves it to the route.
    max_length: int | None = None  # Of the prompt and the answer.
    min_tokens: int = 0
    stop: tuple[str, ...] = ()  # Added to a request's own, on every protocol.


def read_generation_defaults(model: Path) -> GenerationDefaults:
    """`model` is a folder or a bare config. As in transformers, the config's own settings count if
    there is no generation_config.json."""
    has_own_file = (model / GENERATION).is_file()
    path = model / GENERATION if has_own_file else config_file(model)
    usual = {} if has_own_file else _SPELLED_OUT_IN_OLD_CONFIGS
    content = read_json(path, optional=True)
    settings = {key: x for key, x in content.items() if x is not None and x != usual.get(key)}
    defaults = _parse(path, settings)
    leftovers = () if settings.get("do_sample", True) else _ONLY_WHEN_SAMPLING
    lacking = [
        f"{key}={json.dumps(value)}"
        for key, value in settings.items()
        if key in _UNSUPPORTED and value not in _UNSUPPORTED[key] and key not in leftovers
    ]
    if lacking:
        raise SetupError(
            f"{path} has settings that change answers and are not supported: "
            f"{', '.join(lacking)[:500]}. Remove them, or pass --generation-config none to take "
            "nothing but stop tokens from that file"
        )
    plain = GenerationDefaults()
    in_force = [f"{k}={v}" for k, v in vars(defaults).items() if v != getattr(plain, k)]
    if in_force:
        log.info("Defaults for HTTP requests: %s", ", ".join(in_force))
    return defaults


def _parse(path: Path, settings: dict[str, Any]) -> GenerationDefaults:
    def invalid(key: str, expected: str) -> SetupError:
        return SetupError(f"{path}: {key} must be {expected}, not {json.dumps(settings[key])}")

    def number(key: str, absent: float, low: float, high: float, expected: str) -> float:
        value = settings.get(key, absent)
        if type(value) not in (int, float) or not low <= value <= high:
            raise invalid(key, expected)
        return float(value)

    def whole(key: str, low: int) -> int | None:
        expected = f"a whole number from {low} up"
        if number(key, low, low, sys.maxsize, expected) % 1:
            raise invalid(key, expected)
        return int(settings[key]) if key in settings else None

    stop = settings.get("stop_strings", [])
    stop = [stop] if isinstance(stop, str) else stop
    if not (isinstance(stop, list) and all(isinstance(each, str) and each for each in stop)):
        raise invalid("stop_strings", "a text or a list of texts, none of them empty")
    # As in transformers, `max_new_tokens` overrules `max_length`.
    max_length = None if "max_new_tokens" in settings else whole("max_length", 1)
    defaults = GenerationDefaults(
        temperature=number("temperature", 1, 0, sys.float_info.max, "a number from 0 up"),
        top_p=number("top_p", 1, 0, 1, "a number from 0 to 1"),
        top_k=max(whole("top_k", -1) or 0, 0),
        min_p=number("min_p", 0, 0, 1, "a number from 0 to 1"),
        presence_penalty=number("presence_penalty", 0, -2, 2, "a number from -2 to 2"),
        frequency_penalty=number("frequency_penalty", 0, -2, 2, "a number from -2 to 2"),
        repetition_penalty=number(
            "repetition_penalty", 1, sys.float_info.min, sys.float_info.max, "a number above 0"
        ),
        max_tokens=whole("max_new_tokens", 1),
        max_length=None if max_length == _USUAL_MAX_LENGTH else max_length,
        min_tokens=whole("min_new_tokens", 0) or 0,
        stop=tuple(stop),
    )
    samples = settings.get("do_sample", True)
    if not isinstance(samples, bool):
        raise invalid("do_sample", "true or false")
    if samples:
        return defaults
    # transformers is then greedy and makes no cut, so those in the file are leftovers.
    return dataclasses.replace(defaults, temperature=0.0, top_p=1.0, top_k=0, min_p=0.0)
