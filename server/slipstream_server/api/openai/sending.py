"""Sends a generation over HTTP, whole or as server-sent events, and aborts it on a disconnect."""

import abc
import asyncio
import time
from collections.abc import AsyncIterator, Callable

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from slipstream_server.api.guards.http_connection import WRITE_CHUNK
from slipstream_server.api.json_responses import error_response, json_response
from slipstream_server.api.openai.replies import Formatter, Json, usage_json
from slipstream_server.api.openai.requests import GenerationBody
from slipstream_server.errors import ServiceError
from slipstream_server.service.deltas import TokenDelta
from slipstream_server.service.generation import Generation
from slipstream_server.service.request_log import as_service_error, name_reply
from slipstream_server.service.thread_pool import LARGE_BYTES, ThreadPool, request_size

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Tells nginx not to buffer the stream.
]
_LARGE_ENTRIES, _ENTRY_BYTES = 2000, 32  # An entry is a token, or one of its top logprobs.
# A proxy cuts a stream that is silent for long. Ours is silent for at most twice these seconds.
_KEEP_ALIVE_SECONDS = 5
_KEEP_ALIVE = b": keep-alive\n\n"  # Clients of server-sent events ignore such a comment.


class AbortingResponse(Response, abc.ABC):
    """Aborts its generation as soon as the client disconnects.

    Starlette notices a disconnect only when it next writes, which may be never for a request that
    is queued or not streamed.
    """

    def __init__(self, generation: Generation, *, streamed: bool) -> None:
        super().__init__()
        self._generation = generation
        self._streamed = streamed

    @abc.abstractmethod
    async def _whole(self) -> Json:
        """May raise, since no status has been sent yet."""

    @abc.abstractmethod
    def _events(self) -> AsyncIterator[bytes]:
        """What to write for each batch of deltas, even if empty. A failure must be an event."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = asyncio.create_task(
            self._send_events(send, scope[WRITE_CHUNK])
            if self._streamed
            else self._send_whole(scope, receive, send)
        )
        # The body has been read, so the next message can only be the disconnect.
        disconnect = asyncio.ensure_future(receive())
        timeout = _KEEP_ALIVE_SECONDS if self._streamed else None
        try:
            while not (answer.done() or disconnect.done()):
                self._generation.poll()
                await asyncio.wait(
                    [answer, disconnect], timeout=timeout, return_when=asyncio.FIRST_COMPLETED
                )
            if answer.done():
                answer.result()
        finally:
            answer.cancel()
            disconnect.cancel()
            self._generation.close()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = json_response(await self._whole())
        except ServiceError as error:
            response = error_response(error)
        self._generation.close()  # From here on, the middleware counts the reply's bytes.
        await response(scope, receive, send)

    async def _send_events(self, send: Send, write_chunk: Callable[[bytes], bool]) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        sent_at = time.monotonic()
        async for body in self._events():
            if body or time.monotonic() - sent_at >= _KEEP_ALIVE_SECONDS:
                # The middleware sends a large body in parts, as fast as the client reads them.
                if len(body := body or _KEEP_ALIVE) > LARGE_BYTES or not write_chunk(body):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                sent_at = time.monotonic()
        await send({"type": "http.response.body"})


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


def data_event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"
