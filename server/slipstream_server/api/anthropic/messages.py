"""The handlers of /v1/messages and /v1/messages/count_tokens."""

import uuid
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

from starlette.responses import Response

from slipstream_server.api.anthropic.blocks import ContentBlocks
from slipstream_server.api.anthropic.body import CountBody, MessagesBody
from slipstream_server.api.json_responses import MESSAGES_PATH, Json, error_response, json_response
from slipstream_server.api.streaming import AbortingResponse, named_event
from slipstream_server.service.chat import PreparedChat, prepare_chat
from slipstream_server.service.deltas import TokenDelta
from slipstream_server.service.generation import Generation
from slipstream_server.service.request_log import as_service_error, name_reply
from slipstream_server.service.service import Service
from slipstream_server.text.tools.output_parser import OutputParser
from slipstream_server.text.tools.types import Content


async def count_tokens(service: Service, body: CountBody) -> Response:
    return json_response({"input_tokens": len((await _prepare(service, body)).prompt)})


async def create(service: Service, body: MessagesBody) -> Response:
    prepared = await _prepare(service, body)
    options, room = prepared.options, service.limits.max_model_len - len(prepared.prompt)
    # Agents ask for tens of thousands of tokens, whatever the context, and Anthropic's API then
    # answers as far as the context reaches.
    if room > 0 and (options.max_tokens or 0) > room:
        options = replace(options, max_tokens=room)
    generation = await service.generate([prepared.prompt], options, body.model)
    is_cut = options is not prepared.options
    return _MessageReply(service, body, generation, prepared.new_parser(), is_cut=is_cut)


async def _prepare(service: Service, body: CountBody) -> PreparedChat:
    chat = await service.threads.run(body.chat, service.template)
    return await prepare_chat(service, chat, body)


class _MessageReply(AbortingResponse):
    def __init__(
        self,
        service: Service,
        body: MessagesBody,
        generation: Generation,
        parser: OutputParser,
        *,
        is_cut: bool,  # Whether the context ends before max_tokens does.
    ) -> None:
        super().__init__(generation, streamed=body.stream)
        self._id, self._model = f"msg_{uuid.uuid4().hex}", service.name_in_reply(body.model)
        name_reply(self._id)
        self._parser, self._tokenizer, self._stops = parser, service.tokenizer, body.stop
        self._at_length = "model_context_window_exceeded" if is_cut else "max_tokens"
        is_omitted = body.thinking and body.thinking.display == "omitted"
        self._blocks = ContentBlocks(shows_thinking=not is_omitted)
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    async def _whole(self) -> Json:
        (answer,) = await self._generation.whole()
        list(self._read(answer))
        return self._message()

    async def _events(self) -> AsyncIterator[bytes]:
        try:
            async for deltas in self._generation:
                yield b"".join(named_event(x) for delta in deltas for x in self._read(delta))
        except Exception as error:
            yield named_event(error_response(as_service_error(error)).content(MESSAGES_PATH))

    def _read(self, delta: TokenDelta) -> Iterator[Json]:
        if delta.prompt:  # Only now is it known how much of the prompt the cache had.
            message = self._message()
            message["usage"]["output_tokens"] = 0
            yield {"type": "message_start", "message": message}
        for piece in self._parser.add(delta.text, delta.finish_reason):
            yield from self._blocks.add(piece)
        if delta.finish_reason:
            if not self._blocks:  # Clients read the first block unchecked.
                yield from self._blocks.add(Content(""))
            yield from self._blocks.close()
            reason = self._parser.finish_reason(delta.finish_reason)
            stop = self._stop_sequence(delta) if reason == "stop" else None
            names = {"stop": "end_turn", "tool_calls": "tool_use", "length": self._at_length}
            self._ending["stop_reason"] = "stop_sequence" if stop else names[reason]
            self._ending["stop_sequence"] = stop
            yield {"type": "message_delta", "delta": self._ending, "usage": self._usage()}
            yield {"type": "message_stop"}

    def _stop_sequence(self, last: TokenDelta) -> str | None:
        """One of the client's own. One that begins a special token has become a stop id."""
        if found := self._generation.stop_strings.get(0):
            return found if found in self._stops else None
        if not self._tokenizer.is_special(token := last.tokens[-1]):
            return None
        spelling = self._tokenizer.token_bytes(token).decode(errors="replace")
        return next((x for x in self._stops if x[1:] and spelling.startswith(x)), None)

    def _message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": self._blocks.content(),
            **self._ending,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        """Here the three counts of input add up to the prompt."""
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
        }
