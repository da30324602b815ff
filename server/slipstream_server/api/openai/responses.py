"""/v1/responses, without stored state."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator

import msgspec
from starlette.responses import Response

from slipstream_server.api.json_responses import Json
from slipstream_server.api.openai.custom_calls import CustomCalls
from slipstream_server.api.openai.responses_body import ResponsesBody
from slipstream_server.api.openai.responses_output import OutputItems, Status
from slipstream_server.api.openai.tools import Offer
from slipstream_server.api.streaming import AbortingResponse, named_event
from slipstream_server.errors import InvalidRequest
from slipstream_server.service.chat import prepare_chat
from slipstream_server.service.deltas import TokenDelta
from slipstream_server.service.generation import Generation
from slipstream_server.service.pending import current_reservation
from slipstream_server.service.request_log import as_service_error, name_reply
from slipstream_server.service.service import Service
from slipstream_server.text.tools.output_parser import OutputParser
from slipstream_server.text.tools.types import Content, Reasoning

_ECHO_COPIES = 4  # Its own, those of a stream's first two events, and the encoder's spare room.


async def respond(service: Service, body: ResponsesBody) -> Response:
    prepared = await prepare_chat(service, await service.threads.run(body.chat), body)
    sampling = prepared.options.base_request.sampling
    envelope = {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": service.name_in_reply(body.model),
        "store": False,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        **_held(body.echo()),
    }
    parser = prepared.new_parser()
    generation = await service.generate([prepared.prompt], prepared.options, body.model)
    return _ResponsesReply(generation, parser, body.offers, envelope, streamed=body.stream)


def _held(echo: Json) -> Json:
    """Encodes and counts what a reply repeats of its request, which may be megabytes."""
    encoded = {key: msgspec.Raw(msgspec.json.encode(value)) for key, value in echo.items()}
    if hold := current_reservation.get():
        hold(_ECHO_COPIES * sum(map(len, encoded.values())))
    return encoded


class _ResponsesReply(AbortingResponse):
    def __init__(
        self,
        generation: Generation,
        parser: OutputParser,
        offers: list[Offer],
        envelope: Json,
        *,
        streamed: bool,
    ) -> None:
        super().__init__(generation, streamed=streamed)
        name_reply(envelope["id"])
        self._parser = parser
        self._envelope = envelope
        self._custom_calls = CustomCalls(offers)
        self._output = OutputItems(offers)
        self._status: Status = "in_progress"
        self._held_tokens = 0  # Those since the last piece, which count as part of the next.
        self._reasoning_tokens = 0

    async def _whole(self) -> Json:
        await self._generation.finished()
        async for deltas in self._generation:
            for delta in deltas:
                self._read(delta)
        return self._response()

    async def _events(self) -> AsyncIterator[bytes]:
        numbers = itertools.count()

        def encode(event: Json) -> bytes:
            return named_event(event | {"sequence_number": next(numbers)})

        def announce(kind: str, response: Json) -> bytes:
            return encode({"type": f"response.{kind}", "response": response})

        yield announce("created", self._response()) + announce("in_progress", self._response())
        try:
            async for deltas in self._generation:
                yield b"".join(encode(event) for delta in deltas for event in self._read(delta))
        except Exception as raised:
            error = as_service_error(raised)
            code = "invalid_prompt" if isinstance(error, InvalidRequest) else "server_error"
            failure = {"status": "failed", "error": {"code": code, "message": str(error)}}
            yield announce("failed", self._response() | failure)
        else:
            yield announce(self._status, self._response())

    def _read(self, delta: TokenDelta) -> list[Json]:
        pieces = self._parser.add(delta.text, delta.finish_reason)
        pieces = self._custom_calls.convert(pieces, final=delta.finish_reason is not None)
        self._held_tokens += len(delta.tokens)
        if any(isinstance(piece, Reasoning) for piece in pieces):
            self._reasoning_tokens += self._held_tokens
        if pieces:
            self._held_tokens = 0
        events = [event for piece in pieces for event in self._output.add(piece)]
        if delta.finish_reason:
            self._status = "incomplete" if delta.finish_reason == "length" else "completed"
            if self._status == "completed" and not self._output.items():
                events += self._output.add(Content(""))  # Clients read the first item unchecked.
            events += self._output.close("incomplete" if self._parser.call_is_cut else self._status)
        return events

    def _response(self) -> Json:
        cut_short = self._status == "incomplete"
        return self._envelope | {
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": self._output.items(),
            "usage": None if self._status == "in_progress" else self._usage(),
        }

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
