"""What /v1/chat/completions and /v1/completions do with a body."""

from starlette.responses import Response

from slipstream_server.chat import prepare_chat
from slipstream_server.openai.replies import ChatFormat, CompletionFormat
from slipstream_server.openai.requests import ChatBody, CompletionBody
from slipstream_server.openai.sending import GenerationResponse
from slipstream_server.service import Service, check_choice_count


async def chat(service: Service, body: ChatBody) -> Response:
    logprobs = body.top_logprobs if body.logprobs else None
    prepared = await prepare_chat(service, body.chat(), body, logprobs)
    reply = ChatFormat(
        service.model_name,
        service.tokenizer,
        prepared.new_reader,
        stream=body.stream,
        logprobs=body.logprobs,
    )
    generation = await service.generate([prepared.prompt], prepared.options)
    return GenerationResponse(generation, reply, body.stream_options if body.stream else None)


async def complete(service: Service, body: CompletionBody) -> Response:
    check_choice_count(len(body.prompt) * body.n)
    prompts = [
        (prompt, await service.encode(prompt, add_special_tokens=body.add_special_tokens))
        if isinstance(prompt, str)
        else (None, prompt)
        for prompt in body.prompt
    ]
    reply = CompletionFormat(
        service.model_name,
        service.tokenizer,
        [prompt for prompt in prompts for _ in range(body.n)],
        echo=body.echo,
        logprobs=body.logprobs is not None,
    )
    options = body.options(service.defaults)
    generation = await service.generate([ids for _, ids in prompts], options)
    return GenerationResponse(generation, reply, body.stream_options if body.stream else None)
