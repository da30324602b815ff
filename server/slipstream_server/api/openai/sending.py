"""Sends the choices of a completion or a chat, whole or as chunks."""

from collections.abc import AsyncIterator

import msgspec

from slipstream_server.api.json_responses import Json, error_response
from slipstream_server.api.openai.replies import Formatter, usage_json
from slipstream_server.api.openai.requests import GenerationBody
from slipstream_server.api.streaming import AbortingResponse, data_event
from slipstream_server.service.deltas import TokenDelta
from slipstream_server.service.generation import Generation
from slipstream_server.service.request_log import as_service_error, name_reply
from slipstream_server.service.thread_pool import ThreadPool, request_size

_LARGE_ENTRIES, _ENTRY_BYTES = 2000, 32  # An entry is a token, or one of its top logprobs.


class GenerationResponse(AbortingResponse):
    """A reply made of choices, as completions and chat have them."""

    def __init__(
        self,
        generation: Generation,
        formatter: Formatter,
        body: GenerationBody,
        threads: ThreadPool,
    ) -> None:
        super().__init__(generation, streamed=body.stream)
        name_reply(str(formatter.envelope["id"]))
        self._formatter = formatter
        self._threads = threads
        self._options = body.stream_options

    async def _whole(self) -> Json:
        generation, choices = self._generation, []
        answers, usage = await generation.whole(), generation.usage

        def encode_next() -> bytes:  # One at a time, which takes far less memory.
            return msgspec.json.encode(self._formatter.choice(next(answers)))

        echoed = self._formatter.echoes * usage.prompt_tokens * generation.options.n
        is_large = self._is_large(usage.completion_tokens, echoed)
        for _ in generation.ids:
            choice = await self._threads.run(encode_next) if is_large else encode_next()
            generation.hold(len(choice))
            choices.append(msgspec.Raw(choice))
        if scored := self._formatter.opening.get("prompt_logprobs"):
            generation.hold(len(scored))
        return self._formatter.envelope | {
            **self._formatter.opening,
            "choices": choices,
            "usage": usage_json(self._generation.usage),
        }

    def _is_large(self, tokens: int, prompt_tokens: int) -> bool:
        """Whether encoding so many on the event loop would delay the other streams."""
        options = self._generation.options
        entries = tokens * options.entries_per_token
        entries += prompt_tokens * (1 + (options.base_request.prompt_logprobs or 0))
        if entries > _LARGE_ENTRIES:
            request_size.set(entries * _ENTRY_BYTES)
        return entries > _LARGE_ENTRIES

    async def _events(self) -> AsyncIterator[bytes]:
        envelope, usage, options = self._formatter.envelope, self._generation.usage, self._options
        # All of a usual chunk but its choice is the same each time.
        before = b'data: %s,"choices":[' % msgspec.json.encode(envelope).removesuffix(b"}")
        after = b'],"usage":null}\n\n' if options.include_usage else b"]}\n\n"

        first_keys, token_ids = self._formatter.opening, self._formatter.token_ids
        always_has_usage = options.include_usage and options.continuous_usage_stats
        choice_of, as_json = self._formatter.choice, msgspec.json.encode

        def chunk(choice: Json) -> bytes:
            nonlocal first_keys
            # The openai package counts a later choice's logprobs twice if its first chunk has any.
            if (
                choice["logprobs"]
                and "role" in choice.get("delta", ())
                and self._generation.ids[1:]
            ):
                role = {"role": choice["delta"].pop("role")}
                opening = choice | {"delta": role, "logprobs": None, "finish_reason": None}
                opening.pop("token_ids", None)
                return chunk(opening) + chunk(choice)
            more, first_keys = first_keys, {}
            if always_has_usage:
                more = more | {"usage": usage_json(usage)}
            usual = {"usage": None} if options.include_usage else {}
            return data_event(envelope | {"choices": [choice]} | usual | more)

        def encode(deltas: list[TokenDelta]) -> bytes:
            chunks: list[bytes] = []
            for delta in deltas:
                says_something = delta.text or delta.logprobs or delta.finish_reason or token_ids
                if not ((says_something or delta.prompt) and (choice := choice_of(delta))):
                    continue
                if delta.prompt or first_keys or always_has_usage:
                    chunks.append(chunk(choice))
                else:
                    chunks += before, as_json(choice), after
            return b"".join(chunks)

        ending = b""
        try:
            async for deltas in self._generation:
                if not (self._formatter.echoes and any(x.prompt for x in deltas)):
                    yield encode(deltas)
                    continue
                for delta in deltas:  # Each may repeat a long prompt.
                    if delta.prompt and self._is_large(0, usage.prompt_tokens * len(deltas)):
                        body = await self._threads.run(encode, [delta])
                    else:
                        body = encode([delta])
                    self._generation.hold(len(body))
                    yield body
                    self._generation.hold(-len(body))
            if options.include_usage:
                ending = data_event(envelope | {"choices": [], "usage": usage_json(usage)})
        except Exception as error:
            ending = b"data: %s\n\n" % error_response(as_service_error(error)).body
        yield ending + b"data: [DONE]\n\n"
