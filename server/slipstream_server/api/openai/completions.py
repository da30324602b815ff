"""The handlers of /v1/chat/completions and /v1/completions."""

from starlette.responses import Response

from slipstream_server.api.openai.replies import ChatFormatter, CompletionFormatter
from slipstream_server.api.openai.requests import ChatBody, CompletionBody
from slipstream_server.api.openai.sending import GenerationResponse
from slipstream_server.service.chat import prepare_chat
from slipstream_server.service.service import Service


async def chat(service: Service, body: ChatBody) -> Response:
    service.inputs.check_logprobs(body.top_logprobs, "top_logprobs")
    logprobs = body.top_logprobs if body.logprobs else None
    prepared = await prepare_chat(service, await service.threads.run(body.chat), body, logprobs)
    formatter = ChatFormatter(
        service.name_in_reply(body.model),
        service.tokenizer,
        prepared.new_parser,
        body.offers,
        stream=body.stream,
        logprobs=body.logprobs,
        prompt=prepared.prompt,
        token_ids=body.return_token_ids,
        prompt_logprobs=body.prompt_logprobs,
    )
    generation = await service.generate([prepared.prompt], prepared.options, body.model)
    return GenerationResponse(generation, formatter, body, service.threads)


async def complete(service: Service, body: CompletionBody) -> Response:
    service.inputs.check_counts(len(body.prompt), body.n)
    if body.prompt[1:]:  # Refuse an oversized batch before spending seconds to tokenize it.
        size = sum(len(x.encode() if isinstance(x, str) else x) for x in body.prompt)
        what = "token ids and bytes of text in its prompts, over all its completions"
        service.caps.check("max_request_tokens", size * body.n, what, "prompt")
    if body.has_structured_output:  # A large schema would block the event loop.
        options = await service.threads.run(body.options, service.defaults)
    else:
        options = body.options(service.defaults)
    prompts: list[tuple[str | None, list[int]]] = []
    for prompt in body.prompt:
        text, ids = None, prompt
        if isinstance(prompt, str):
            text = prompt
            ids = await service.inputs.encode(text, add_special_tokens=body.add_special_tokens)
        service.inputs.check_length(len(ids))
        prompts.append((text, ids))
    formatter = CompletionFormatter(
        service.name_in_reply(body.model),
        service.tokenizer,
        [prompt for prompt in prompts for _ in range(body.n)],
        echo=body.echo,
        logprobs=body.logprobs,
        token_ids=body.return_token_ids,
        prompt_logprobs=body.prompt_logprobs,
        skip_special_tokens=body.skip_special_tokens,
    )
    generation = await service.generate([ids for _, ids in prompts], options, body.model)
    return GenerationResponse(generation, formatter, body, service.threads)
