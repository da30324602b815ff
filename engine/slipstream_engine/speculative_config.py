"""What `--speculative-config` says, in vLLM's keys."""

from typing import Annotated, Literal

import msgspec

_Tokens = Annotated[int, msgspec.Meta(ge=1, le=32)]

_EXAMPLE = '{"method": "ngram"} or {"model": "DRAFT_MODEL"}'
_MOST_DRAFT_TOKENS = {"ngram": 8, "draft_model": 4}
_SHORTEST_LOOKUP, _LONGEST_LOOKUP = 2, 6
_NOT_FOR = {
    "ngram": ("model", "revision", "quantization"),
    "draft_model": ("prompt_lookup_min", "prompt_lookup_max"),
}


class SpeculativeConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    method: Literal["ngram", "draft_model"] | None = None  # None follows from `model`.
    num_speculative_tokens: _Tokens | None = None
    prompt_lookup_min: _Tokens | None = None
    prompt_lookup_max: _Tokens | None = None
    model: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    revision: str | None = None
    quantization: Literal["none", "int8", "w8a8", "int4"] | None = None  # None is the main model's.

    @property
    def draft_model(self) -> str | None:
        """vLLM also takes the method's name as the model."""
        return None if self.model in ("ngram", "[ngram]") else self.model

    @property
    def max_draft_tokens(self) -> int:
        usual = _MOST_DRAFT_TOKENS["draft_model" if self.draft_model else "ngram"]
        return self.num_speculative_tokens or usual

    @property
    def prompt_lookup(self) -> tuple[int, int]:
        """The fewest and the most tokens that a lookup matches."""
        longest = self.prompt_lookup_max or max(_LONGEST_LOOKUP, self.prompt_lookup_min or 0)
        return self.prompt_lookup_min or min(_SHORTEST_LOOKUP, longest), longest


def parse_speculative_config(text: str) -> SpeculativeConfig:
    try:
        config = msgspec.json.decode(text, type=SpeculativeConfig)
    except msgspec.ValidationError as error:
        keys = ", ".join(SpeculativeConfig.__struct_fields__)
        raise ValueError(
            f"{error}; the methods are ngram and draft_model, and the keys are {keys}"
        ) from None
    except msgspec.DecodeError as error:
        raise ValueError(f"{error}; give an object such as {_EXAMPLE}") from None
    if not (config.method or config.model):
        raise ValueError(f"it needs a method or a model, as in {_EXAMPLE}")
    if config.method == "draft_model" and not config.draft_model:
        raise ValueError("the method draft_model needs a model")
    method = config.method or ("draft_model" if config.draft_model else "ngram")
    given = msgspec.structs.asdict(config) | {"model": config.draft_model}
    if unused := [key for key in _NOT_FOR[method] if given[key]]:
        raise ValueError(f"the method {method} takes no {unused[0]}")
    shortest, longest = config.prompt_lookup
    if shortest > longest:
        raise ValueError(f"prompt_lookup_min is {shortest}, above prompt_lookup_max of {longest}")
    return config
