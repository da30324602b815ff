"""Converts between Decode's protobuf messages and the service's plain data."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

from google.protobuf.message import Message
from pydantic import Field

from slipstream_engine.contract import Logprobs, Sampling
from slipstream_protos import jetstream_pb2 as pb
from slipstream_server.config.caps import Caps
from slipstream_server.service.deltas import TokenDelta
from slipstream_server.service.generation import Generation
from slipstream_server.service.generation_defaults import GenerationDefaults
from slipstream_server.service.generation_options import GenerationOptions, generation_options
from slipstream_server.service.request_model import parse
from slipstream_server.service.sampling_params import SamplingParams
from slipstream_server.service.thread_pool import ThreadPool

_NOT_PARAMS = ("text_content", "token_content", "has_bos", "metadata", "lora_adapter_id")
_FINISH_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}


class _DecodeParams(SamplingParams):
    n: Annotated[int, Field(ge=0, alias="num_samples")] = 1
    logprobs: Annotated[int, Field(ge=0)] | None = None
    score_prompt: bool = False


def read_options(
    request: pb.DecodeRequest, model: GenerationDefaults, caps: Caps
) -> GenerationOptions:
    asked = parse(_DecodeParams, _plain(request, caps), caps)
    logprobs = (asked.logprobs or 0) if asked.score_prompt else asked.logprobs
    # JetStream's clients send no settings and expect greedy answers, whatever the model's are.
    defaults = GenerationDefaults(sampling=Sampling(temperature=0.0), stop=model.stop)
    return generation_options(
        asked, defaults, asked.grammar(), logprobs, score_prompt=asked.score_prompt
    )


def _plain(value: Any, caps: Caps) -> Any:
    """Converts to JSON's types. Unset fields are left out, as are zeros in JetStream's fields."""
    if isinstance(value, Message):
        fields = ((x.name, content) for x, content in value.ListFields())
        return {name: _plain(x, caps) for name, x in fields if name not in _NOT_PARAMS}
    if isinstance(value, str | int | float):
        return value
    caps.check("max_json_values", len(value), "values in one field")
    return dict(value) if isinstance(value, Mapping) else list(value)


async def responses(
    generation: Generation, prompt: Sequence[int], with_text: bool, threads: ThreadPool
) -> AsyncIterator[pb.DecodeResponse]:
    unfinished = len(generation.ids)
    scores_prompt = generation.options.base_request.prompt_logprobs is not None
    has_several = unfinished > 1

    def respond(deltas: list[TokenDelta]) -> pb.DecodeResponse:
        nonlocal unfinished
        response = pb.DecodeResponse()
        add = response.stream_content.samples.add
        samples = [add() for _ in generation.ids] if has_several else (add(),)
        for delta in deltas:
            sample = samples[delta.choice]
            sample.token_ids.extend(delta.tokens)
            if with_text:
                sample.text += delta.text
            if delta.logprobs:
                sample.logprobs.extend(_scored(delta.tokens, delta.logprobs))
            if delta.prompt and delta.prompt.logprobs:
                sample.prompt_logprobs.extend(_scored(prompt[1:], delta.prompt.logprobs))
            if delta.finish_reason:
                sample.finish_reason = _FINISH_REASONS[delta.finish_reason]
                unfinished -= 1
        if not unfinished:  # Not in a message of its own: clients read samples[0] of each.
            response.usage.prompt_tokens = generation.usage.prompt_tokens
            response.usage.cached_tokens = generation.usage.cached_tokens
            response.usage.completion_tokens = generation.usage.completion_tokens
        return response

    async for deltas in generation:
        # Encoding a prompt's logprobs would block the event loop.
        if scores_prompt and any(x.prompt for x in deltas):
            yield await threads.run(respond, deltas)
        else:
            yield respond(deltas)


def _scored(tokens: Iterable[int], logprobs: Iterable[Logprobs]) -> Iterator[pb.TokenLogprob]:
    for token, entry in zip(tokens, logprobs, strict=True):
        top = [pb.TokenLogprob(token_id=other, logprob=logprob) for other, logprob in entry.top]
        yield pb.TokenLogprob(token_id=token, logprob=entry.chosen, top=top)
