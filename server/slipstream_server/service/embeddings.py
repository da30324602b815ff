"""Embeds texts. Each is a request for no tokens, so it is queued and routed like any other."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slipstream_engine.contract import Pooling
from slipstream_server.errors import InvalidRequest
from slipstream_server.service.chat import Chat, prepare_chat
from slipstream_server.service.deltas import TokenDelta
from slipstream_server.service.generation import TokenUsage
from slipstream_server.service.generation_defaults import GenerationDefaults
from slipstream_server.service.generation_options import generation_options
from slipstream_server.service.request_model import parse
from slipstream_server.service.sampling_params import SamplingParams
from slipstream_server.service.service import Service
from slipstream_server.service.thread_pool import request_size

NO_EMBEDDINGS = "embeddings are not supported by this model, which has no modules.json that pools"
_SMALLEST_NORM = 1e-12  # As in torch, so that a vector of zeros stays one.


class Embeddings(NamedTuple):
    vectors: NDArray[np.float32]  # [inputs, dimensions]
    usage: TokenUsage


async def embed(
    service: Service,
    inputs: Sequence[str | Sequence[int]],
    params: SamplingParams,  # Only its priority and its cache salt matter.
    model: str | None = None,
    *,
    dimensions: int | None = None,
    add_special_tokens: bool = True,
) -> Embeddings:
    if not (pooling := service.limits.pooling):
        raise InvalidRequest(NO_EMBEDDINGS, code="unsupported")
    if (width := dimensions or pooling.dimensions) > pooling.dimensions:
        message = f"dimensions is {width}, and the model has {pooling.dimensions}"
        raise InvalidRequest(message, param="dimensions")
    service.caps.check("max_prompts", len(inputs), "inputs", "input")
    prompts, tokens = [], 0
    for index, given in enumerate(inputs):
        try:
            if isinstance(given, str):
                given = await _tokenize(service, pooling, given, add_special_tokens)
            if not given:
                raise InvalidRequest("it is empty")
            service.inputs.check_length(len(given))
            service.inputs.check_ids(given, "input")
        except InvalidRequest as error:
            raise InvalidRequest(
                f"input {index}: {error}", param="input", code=error.code
            ) from None
        prompts.append(given)
        service.caps.check("max_request_tokens", tokens := tokens + len(given), "tokens or more")
    options = generation_options(params, GenerationDefaults(), grammar=None)
    options = replace(options, max_tokens=0, embeds=True)
    with contextlib.closing(await service.generate(prompts, options, model)) as generation:
        answers = await generation.whole()
        request_size.set(4 * width * len(prompts))
        vectors = await service.threads.run(_vectors, answers, width, pooling.normalize)
    return Embeddings(vectors, generation.usage)


async def _tokenize(service: Service, pooling: Pooling, text: str, special: bool) -> list[int]:
    if not pooling.as_chat:
        return await service.inputs.encode(pooling.prompt + text, add_special_tokens=special)
    messages = [{"role": "system", "content": pooling.prompt}] if pooling.prompt else []
    chat = Chat([*messages, {"role": "user", "content": text}], add_generation_prompt=False)
    return (await prepare_chat(service, chat, parse(SamplingParams, {}))).prompt


def _vectors(answers: Iterable[TokenDelta], width: int, normalize: bool) -> NDArray[np.float32]:
    """A vector is shortened before it is normalized, so that it keeps a length of one."""
    rows = [np.frombuffer(x.prompt.embedding, np.float32, width) for x in answers if x.prompt]
    vectors = np.stack(rows)  # [inputs, width]
    if normalize:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _SMALLEST_NORM)
    return vectors
