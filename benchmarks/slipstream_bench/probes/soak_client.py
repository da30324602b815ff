"""Sends the soak's requests, and classifies how each one ended."""

import asyncio
import bisect
import contextlib
import itertools
import json
import random
from dataclasses import dataclass
from typing import Any

import aiohttp
import grpc

from slipstream_bench.probes.soak_faults import odd_request
from slipstream_protos import jetstream_pb2 as pb
from slipstream_protos import jetstream_pb2_grpc as pb_grpc

# Any other outcome is a fault.
EXPECTED_OUTCOMES = (
    "answered",
    "near-tie",
    "refused",
    "bad input refused",
    "odd input served",
    "hung up",
    "lost in mid-stream",
)
_NEAR_TIE = 1e-3  # A gap between logprobs that float32's rounding can close.
_TIMEOUT_SECONDS = 180
_BAD_BODIES = [
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": [18446744073709551616]}',
    b'{"prompt": "\\ud80"}',
    b'{"prompt": "\xff"}',
    b'{"prompt": ""',
    b'{"prompt": [], "max_tokens": 1}',
    b'{"prompt": "a", "n": 100000}',
    b'{"prompt": "a", "guided_regex": "(unclosed"}',
    b'{"prompt": ' + b"[" * 5000,
]
_BAD_CALLS: list[dict[str, Any]] = [
    {},
    {"token_content": {"token_ids": [-1]}},
    {"text_content": {"text": "a"}, "top_p": float("inf")},
]
_OUTCOME_OF_STATUS: dict[object, str] = {
    400: "bad input refused",
    429: "refused",
    grpc.StatusCode.INVALID_ARGUMENT: "bad input refused",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "refused",
}


class _Ended(Exception):
    """The message is the outcome."""


@dataclass(frozen=True)
class Question:
    """A prompt, with its greedy answer from an idle server."""

    text: str
    is_chat: bool
    pieces: list[str]  # The text of each token.
    margins: list[float]  # Each token's lead in logprob over the next best.

    def judge(self, answer: str, tokens: int) -> str:
        expected = "".join(self.pieces[:tokens])
        if answer == expected:
            return "answered"
        ends = list(itertools.accumulate(map(len, self.pieces[:tokens])))
        pairs = enumerate(itertools.zip_longest(answer, expected))
        at = bisect.bisect_right(ends, next(index for index, (x, y) in pairs if x != y))
        return "near-tie" if min(self.margins[at:tokens][:1], default=1) < _NEAR_TIE else "wrong"


class SoakClient:
    def __init__(self, session: aiohttp.ClientSession, channel: grpc.aio.Channel) -> None:
        self._session = session
        self._stub = pb_grpc.OrchestratorStub(channel)

    async def learn(self, text: str, is_chat: bool, tokens: int) -> Question:
        wanted = {"logprobs": True, "top_logprobs": 2} if is_chat else {"logprobs": 2}
        async with self._post(text, is_chat, tokens, **wanted) as response:
            (choice,) = (await response.json())["choices"]
        found = choice["logprobs"]
        if is_chat:
            pieces = [entry["token"] for entry in found["content"]]
            tops = [[x["logprob"] for x in entry["top_logprobs"]] for entry in found["content"]]
        else:
            pieces, tops = found["tokens"], [list(x.values()) for x in found["top_logprobs"]]
        # A stop token and part of a character have no text of their own.
        pieces = pieces[: -1 if choice["finish_reason"] == "stop" else None]
        pieces = list(itertools.takewhile(lambda piece: not piece.startswith("bytes:"), pieces))
        return Question(text, is_chat, pieces, [top[0] - top[1] for top in tops])

    async def ask(self, rng: random.Random, question: Question, tokens: int) -> str:
        """Sends one request of a random kind, and returns its outcome."""
        kind, way = rng.random(), rng.choice(["stream", "whole", "grpc"])
        tokens = min(tokens, len(question.pieces))
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                if kind < 0.2:
                    return await self._send_bad(rng, way)
                if kind > 0.98:
                    return await self._send_odd(rng)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(rng.uniform(0, 0.5) if kind < 0.35 else None):
                        return question.judge(await self._answer(question, tokens, way), tokens)
                return "hung up"
        except _Ended as ended:
            is_misjudged = kind >= 0.2 and str(ended) == "bad input refused"
            return "good input refused" if is_misjudged else str(ended)
        except TimeoutError:
            return "never ended"
        except aiohttp.ClientError:
            return "broke off"

    async def _send_bad(self, rng: random.Random, way: str) -> str:
        if way == "grpc":
            await self._call(pb.DecodeRequest(**rng.choice(_BAD_CALLS)))
        else:
            body = rng.choice(_BAD_BODIES)
            async with self._session.post("/v1/completions", data=body) as response:
                await _check_status(response)
        return "bad input taken"

    async def _send_odd(self, rng: random.Random) -> str:
        path, body = odd_request(rng)
        async with self._session.post(path, json=body) as response:
            await _check_status(response)
        return "odd input served"

    async def _answer(self, question: Question, tokens: int, way: str) -> str:
        if way == "grpc" and not question.is_chat:
            text = pb.DecodeRequest.TextContent(text=question.text)
            return await self._call(
                pb.DecodeRequest(text_content=text, max_tokens=tokens, has_bos=True)
            )
        streams = way == "stream"
        async with self._post(question.text, question.is_chat, tokens, stream=streams) as response:
            await _check_status(response)
            body = await response.text()
        choices = _stream_choices(body) if streams else json.loads(body)["choices"]
        parts = (x.get("delta") or x.get("message") or x for x in choices)
        return "".join(part.get("content") or part.get("text") or "" for part in parts)

    def _post(self, text: str, is_chat: bool, tokens: int, **more: Any) -> Any:
        chat = {"messages": [{"role": "user", "content": text}]}
        body = {"max_tokens": tokens, "temperature": 0, "add_special_tokens": False, **more}
        path = "/v1/chat/completions" if is_chat else "/v1/completions"
        return self._session.post(path, json=body | (chat if is_chat else {"prompt": text}))

    async def _call(self, request: pb.DecodeRequest) -> str:
        call, samples = self._stub.Decode(request), []
        try:
            async for reply in call:
                samples += reply.stream_content.samples
        except grpc.aio.AioRpcError as error:
            _check_ends([bool(sample.finish_reason) for sample in samples] + [True])
            raise _ended_by(error.code(), error.details() or "", had_begun=bool(samples)) from None
        finally:
            call.cancel()
        _check_ends([bool(sample.finish_reason) for sample in samples])
        return "".join(sample.text for sample in samples)


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise _ended_by(response.status, (await response.json())["error"]["message"])


def _stream_choices(body: str) -> list[Any]:
    *blocks, done, _ = (x for x in body.split("\n\n") if not x.startswith(":"))
    events = [json.loads(block.removeprefix("data: ")) for block in blocks]
    _check_ends([bool(x.get("error") or x["choices"][0]["finish_reason"]) for x in events])
    if done != "data: [DONE]":
        raise _Ended("broke off")
    if error := events[-1].get("error"):
        raise _ended_by(500, error["message"], had_begun=len(events) > 1)
    return [event["choices"][0] for event in events]


def _check_ends(ends: list[bool]) -> None:
    if sum(ends) != 1 or not ends[-1]:
        raise _Ended("did not end exactly once")


def _ended_by(status: object, message: str, *, had_begun: bool = False) -> _Ended:
    """One replica always stays up, so only a stream that had begun may be lost."""
    if had_begun and "has stopped serving" in message:
        return _Ended("lost in mid-stream")
    return _Ended(_OUTCOME_OF_STATUS.get(status, f"error {status}"))
