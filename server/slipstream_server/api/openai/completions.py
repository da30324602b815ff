"""What /v1/chat/completions and /v1/completions do with a body."""

from starlette.responses import Response

from slipstream_server.api.openai.replies import ChatFormat, CompletionFormat
from slipstream_server.api.openai.requests import ChatBody, CompletionBody
from slipstream_server.api.openai.sending import GenerationResponse
from slipstream_server.service.chat import prepare_chat
from slipstream_server.service.service import Service


async def chat(service: Service, body: ChatBody) -> Response:
    logprobs = body.top_logprobs if body.logprobs else None
    prepared = await prepare_chat(service, await service.threads.run(body.chat), body, logprobs)
    reply = ChatFormat(
        service.model_name,
        service.tokenizer,
        prepared.new_reader,
        stream=body.stream,
        logprobs=body.logprobs,
    )
    generation = await service.generate([prepared.prompt], prepared.options)
    return GenerationResponse(
        generation, reply, body.stream_options if body.stream else None, service.threads
    )


async def complete(service: Service, body: CompletionBody) -> Response:
    service.inputs.check_counts(len(body.prompt), body.n)
    if body.prompt[1:]:  # Or a hopeless batch would take seconds to tokenize.
        size = sum(len(x.encode() if isinstance(x, str) else x) for x in body.prompt)
        what = "token ids and bytes of text in its prompts, over all its completions"
        service.caps.check("max_request_tokens", size * body.n, what, "prompt")
    if body.has_structured_output:  # A large one would hold up the other streams.
        options = await service.threads.run(body.options, service.defaults)
    else:
        options = body.options(service.defaults)
    prompts: list[tuple[str | None, list[int]]] = []
    for prompt in body.prompt:
        if isinstance(prompt, str):
            ids = await service.inputs.encode(prompt, add_special_tokens=body.add_special_tokens)
        prompts.append((prompt, ids) if isinstance(prompt, str) else (None, prompt))
        service.inputs.check_length(len(prompts[-1][1]))
    reply = CompletionFormat(
        service.model_name,
        service.tokenizer,
        [prompt for prompt in prompts for _ in range(body.n)],
        echo=body.echo,
        logprobs=body.logprobs is not None,
    )
    generation = await service.generate([ids for _, ids in prompts], options)
    return GenerationResponse(
        generation, reply, body.stream_options if body.stream else None, service.threads
    )
