"""The tokenizer over HTTP, in vLLM's shapes, for clients that have none of their own."""

from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator
from starlette.responses import Response

from slipstream_server.api.json_responses import json_response
from slipstream_server.api.openai.requests import ChatBody
from slipstream_server.api.openai.unsupported_keys import IN_A_BODY
from slipstream_server.service.chat import prepare_chat
from slipstream_server.service.request_model import RequestModel, parse
from slipstream_server.service.service import Service
from slipstream_server.service.unknown_keys import UnsupportedKey, check_keys
from slipstream_server.text.tokenizers.detokenizer import Detokenizer

# Clients tokenize a text in order to truncate it, so it may exceed the context up to this length.
# A longer one could take gigabytes.
_ANY_CONTEXT_CHARACTERS = 2**20


class TokenizeBody(RequestModel):
    """A `prompt`, or `messages` with any other keys of a chat request, such as `tools`."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    prompt: str | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        if self.prompt is not None:
            check_keys(self.model_extra or {}, self.known_keys(), IN_A_BODY)
        return self


class DetokenizeBody(RequestModel):
    unsupported_keys = {"skip_special_tokens": UnsupportedKey()}  # noqa: RUF012  (It is a class variable.)

    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]


async def tokenize(service: Service, body: TokenizeBody) -> Response:
    tokenizer, special = service.tokenizer, body.add_special_tokens

    def reply(tokens: list[int]) -> Response:
        spelled = (tokenizer.token_bytes(x).decode(errors="backslashreplace") for x in tokens)
        return json_response(
            {
                "count": len(tokens),
                "max_model_len": service.limits.max_model_len,
                "tokens": tokens,
                "token_strs": list(spelled) if body.return_token_strs else None,
            }
        )

    if (prompt := body.prompt) is None:  # Parse it as a chat request, so that the two routes agree.
        keys = {"messages": body.messages, **(body.model_extra or {})}
        keys["add_special_tokens"] = special and "add_special_tokens" in body.model_fields_set
        chat = await service.threads.run(parse, ChatBody, keys, service.caps)
        tokens = (await prepare_chat(service, await service.threads.run(chat.chat), chat)).prompt
    elif len(prompt) > _ANY_CONTEXT_CHARACTERS:
        tokens = await service.inputs.encode(prompt, add_special_tokens=special)
    else:  # These ids may far exceed a context, so they must not wait for a second thread.
        return await service.threads.run(
            lambda: reply(tokenizer.encode(prompt, add_special_tokens=special))
        )
    return await service.threads.run(reply, tokens) if body.return_token_strs else reply(tokens)


async def detokenize(service: Service, body: DetokenizeBody) -> Response:
    def decode() -> str:
        service.inputs.check_ids(body.tokens, "tokens")
        detokenizer = Detokenizer(service.tokenizer, starts_text=True, keep_special=True)
        return "".join(map(detokenizer.add, body.tokens)) + detokenizer.flush()

    return json_response({"prompt": await service.threads.run(decode)})


def tokenizer_info(service: Service) -> Response:
    # lm-evaluation-harness takes a reply without the key eos_token for no tokenizer at all.
    info: dict[str, Any] = dict.fromkeys(("bos_token", "eos_token", "pad_token"))
    info |= service.tokenizer.special_tokens
    info["chat_template"] = service.template.source
    info["model_max_length"] = service.limits.max_model_len
    return json_response(info)
