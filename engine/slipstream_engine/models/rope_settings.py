"""RoPE's frequencies, from the settings in a config.json."""

import dataclasses
import difflib
import functools
import logging
import math
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.models.config import Rope

log = logging.getLogger(__name__)

T = TypeVar("T")
LARGEST = float(np.finfo(np.float32).max)  # A bound also refuses NaN, which JSON files do hold.
_Positive = Annotated[float, msgspec.Meta(gt=0, le=LARGEST)]
_Finite = Annotated[float, msgspec.Meta(ge=-LARGEST, le=LARGEST)]
_Frequencies = NDArray[np.float64]  # [rotated pairs]


class _Settings(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    rope_type: str
    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=LARGEST)]
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=1)]
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    factor: _Positive | None = None
    attention_factor: _Positive | None = None
    low_freq_factor: _Positive | None = None
    high_freq_factor: _Positive | None = None
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    mscale: _Finite = 0.0
    mscale_all_dim: _Finite = 0.0
    truncate: bool = True
    finetuned: bool = False  # Early YaRN configs have this key, which changes nothing.
    short_factor: list[_Positive] | None = None
    long_factor: list[_Positive] | None = None


# The settings that only some kinds of scaling read.
_READ_BY = {
    "attention_factor": ("yarn", "longrope"),
    **dict.fromkeys(("low_freq_factor", "high_freq_factor"), ("llama3",)),
    **dict.fromkeys(("beta_fast", "beta_slow", "mscale", "mscale_all_dim"), ("yarn",)),
    **dict.fromkeys(("short_factor", "long_factor"), ("longrope",)),
}
# These belong to other architectures, whose own code applies them.
_UNSUPPORTED = (
    *("mrope_section", "mrope_interleaved", "xdrope_section", "interleaved", "alpha"),
    *("long_mscale", "short_mscale", "llama_4_scaling_beta"),
)


def read_rope(given: dict[str, Any], head_size: int, max_positions: int) -> tuple[Rope, int]:
    """Returns the RoPE, and the number of positions that it supports."""
    given = {key: value for key, value in given.items() if value is not None}
    defaults = {
        "rope_type": given.pop("type", "default"),
        "original_max_position_embeddings": max_positions,
    }
    kind = (defaults | given)["rope_type"]
    if not isinstance(kind, str) or kind not in _SCALINGS:
        raise ValueError(
            f"RoPE scaling {kind!r} is not supported; these are: {', '.join(_SCALINGS)}"
        )
    ignored = sorted(filter(_is_ignored, given))
    given = {key: value for key, value in given.items() if key not in ignored}
    try:
        settings = msgspec.convert(defaults | given, _Settings)
    except msgspec.ValidationError as error:
        raise ValueError(f"in the RoPE settings: {error}") from error
    if kind == "default" and settings.factor not in (None, 1):
        raise ValueError("the RoPE settings have a factor, and no rope_type that would use it")
    for key, readers in _READ_BY.items():
        if key in given and kind not in readers:
            raise ValueError(f"the RoPE settings have {key}, which rope_type {kind!r} does not use")
    rotary_dim = int(head_size * (1 if kind == "proportional" else settings.partial_rotary_factor))
    if rotary_dim % 2 or head_size % 2 or not rotary_dim:
        raise ValueError(f"RoPE turns pairs, so a head cannot have {rotary_dim} elements")
    original = settings.original_max_position_embeddings
    if kind in ("yarn", "longrope") and settings.factor is None:
        settings.factor = max_positions / original
    plain = settings.rope_theta ** -(np.arange(0, rotary_dim, 2) / rotary_dim)
    rope = _SCALINGS[kind](settings, plain)
    if kind == "yarn":  # Qwen's users turn it on, and leave max_position_embeddings as it was.
        max_positions = max(max_positions, int(original * _needed(settings.factor, "factor")))
    if ignored:
        _note_ignored(", ".join(map(repr, ignored)))
    return rope, max_positions


def _is_ignored(key: str) -> bool:
    """transformers passes over a key that it does not know. A near miss of one is a mistake."""
    known = (*_Settings.__struct_fields__, "type", *_UNSUPPORTED)
    return not difflib.get_close_matches(key, known, cutoff=0.85)


@functools.cache
def _note_ignored(keys: str) -> None:
    log.warning("Ignoring %s in the config's RoPE settings, as transformers does.", keys)


def _unscaled(settings: _Settings, frequencies: _Frequencies) -> Rope:
    return Rope(scaling=settings.rope_type, frequencies=tuple(frequencies.tolist()))


def _stretched(settings: _Settings, plain: _Frequencies, share: _Frequencies | float) -> Rope:
    """Blends each frequency with its interpolated value, which gets the given share."""
    return _unscaled(settings, plain * (1 - share + share / _needed(settings.factor, "factor")))


def _linear(settings: _Settings, plain: _Frequencies) -> Rope:
    return _stretched(settings, plain, 1.0)


def _proportional(settings: _Settings, plain: _Frequencies) -> Rope:
    """The frequencies are those of a whole head, and its slowest pairs do not turn."""
    turns = np.arange(len(plain)) < int(settings.partial_rotary_factor * len(plain))
    return _unscaled(settings, plain * turns / (settings.factor or 1))


def _llama3(settings: _Settings, plain: _Frequencies) -> Rope:
    turns = plain * settings.original_max_position_embeddings / (2 * np.pi)
    slow = _needed(settings.low_freq_factor, "low_freq_factor")
    fast = _needed(settings.high_freq_factor, "high_freq_factor")
    if fast < slow:
        raise ValueError("RoPE's high_freq_factor is below its low_freq_factor")
    return _stretched(settings, plain, np.interp(turns, [slow, fast], [1, 0]))


def _yarn(settings: _Settings, plain: _Frequencies) -> Rope:
    def pair_that_makes(turns: float) -> float:
        """The index of the pair that rotates this many times over the original context."""
        wavelength = settings.original_max_position_embeddings / turns
        return len(plain) * math.log(wavelength / (2 * math.pi), settings.rope_theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, _needed(settings.factor, "factor")))

    first, last = pair_that_makes(settings.beta_fast), pair_that_makes(settings.beta_slow)
    if settings.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    share = np.clip((np.arange(len(plain)) - first) / (last - first or 1e-3), 0, 1)
    both = settings.mscale and settings.mscale_all_dim
    if not both and (settings.mscale not in (0, 1) or settings.mscale_all_dim):
        raise ValueError("YaRN's mscale and mscale_all_dim are supported only together")
    usual = gain(settings.mscale) / gain(settings.mscale_all_dim) if both else gain(1)
    rope = _stretched(settings, plain, share)
    return dataclasses.replace(rope, amplitude=settings.attention_factor or usual)


def _longrope(settings: _Settings, plain: _Frequencies) -> Rope:
    def divided(name: str) -> tuple[float, ...]:
        factors = _needed(getattr(settings, name), name)
        if len(factors) != len(plain):
            raise ValueError(f"RoPE's {name} has {len(factors)} numbers, for {len(plain)} pairs")
        return tuple((plain / factors).tolist())

    original = settings.original_max_position_embeddings
    usual = math.sqrt(1 + math.log(max(1, _needed(settings.factor, "factor")), original))
    return Rope(
        scaling=settings.rope_type,
        frequencies=divided("short_factor"),
        long_frequencies=divided("long_factor"),
        long_above=original,
        amplitude=settings.attention_factor or usual,
    )


def _needed(value: T | None, name: str) -> T:
    if value is None:
        raise ValueError(f"this RoPE scaling needs a {name}")
    return value


_SCALINGS: dict[str, Callable[[_Settings, _Frequencies], Rope]] = {
    "default": _unscaled,
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
