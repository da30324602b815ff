"""A request's settings, split once into what the service needs and what the replica needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from slipstream_server.errors import InvalidRequest
from slipstream_server.orchestrator.messages import Adapter, Request
from slipstream_server.service.generation_defaults import GenerationDefaults
from slipstream_server.service.sampling_params import (
    SAMPLING_FIELDS,
    SamplingParams,
    fields_shared_with,
)
from slipstream_server.text.tools.output_spec import OutputSpec

_SET_APART = {"max_tokens", "min_tokens", "prediction", "prompt_logprobs"}
_REQUEST_FIELDS = fields_shared_with(Request) - _SET_APART


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    # The replica's part. Each completion gets a copy with its own id, prompt, lengths and seed.
    base_request: Request
    defaults: GenerationDefaults  # For the length limits that are None.
    max_tokens: int | None
    min_tokens: int | None  # Only the end of a grammar stops the output before this.
    seed: int | None  # None is random.
    n: int  # Completions for each prompt.
    stop: tuple[str, ...]
    ignore_eos: bool
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True  # Without it, text is made only to search it for stop strings.
    embeds: bool = False  # It asks an embedding model for the vector of each prompt.
    prediction: str | None = None
    starts_text: bool = False  # The output is a text of its own, and not a continuation.
    kept_special_ids: frozenset[int] = frozenset()  # Special tokens to keep in the output's text.
    output: OutputSpec = field(default_factory=OutputSpec)
    # The characters that stand for special tokens in `stop`, by their ids.
    placeholders: Mapping[int, str] = field(default_factory=dict)

    def with_adapter(self, adapter: Adapter | None) -> Self:
        return replace(self, base_request=replace(self.base_request, adapter=adapter))

    @property
    def entries_per_token(self) -> int:
        """A token and the top logprobs beside it, which is how limits count a reply's size."""
        return 1 + (self.base_request.sampling.logprobs or 0)

    def prompt_entries(self, length: int) -> int:
        """The same count for a prompt of so many tokens."""
        request = self.base_request
        return length + len(request.scored_indices(length)) * (request.prompt_logprobs or 0)


def generation_options(
    params: SamplingParams,
    defaults: GenerationDefaults,
    grammar: str | None,
    logprobs: int | None = None,
    *,
    score_prompt: bool = False,
) -> GenerationOptions:
    """The last three arguments are not in `params` because each API states them differently.

    With `score_prompt`, the prompt's tokens get at least as many alternatives as the output's.
    """
    prompt_logprobs = params.prompt_logprobs
    if score_prompt:
        prompt_logprobs = max(prompt_logprobs or 0, logprobs or 0)
    if prompt_logprobs is None and params.prompt_logprobs_start is not None:
        message = "prompt_logprobs_start needs prompt_logprobs, which may be 0"
        raise InvalidRequest(message, param="prompt_logprobs_start")
    sampling = replace(
        defaults.sampling,
        logit_bias=tuple(params.logit_bias.items()),
        logprobs=logprobs,
        **params.given(SAMPLING_FIELDS),
    )
    base_request = Request(
        id=0,
        prompt=(),
        max_tokens=0,
        sampling=sampling,
        stop_ids=frozenset(params.stop_token_ids),
        prompt_logprobs=prompt_logprobs,
        grammar=grammar,
        **params.given(_REQUEST_FIELDS),
    )
    # The model's stop strings act like its stop tokens, but must not cut structured output short.
    model_stops = () if params.ignore_eos or params.has_structured_output else defaults.stop
    return GenerationOptions(
        base_request=base_request,
        defaults=defaults,
        max_tokens=min((x for x in params.length_limits() if x is not None), default=None),
        min_tokens=params.min_tokens,
        seed=params.seed,
        n=params.n,
        stop=(*filter(None, params.stop), *model_stops),
        ignore_eos=params.ignore_eos,
        include_stop_str_in_output=params.include_stop_str_in_output,
        skip_special_tokens=params.skip_special_tokens,
        prediction=params.prediction.text if params.prediction else None,
    )
