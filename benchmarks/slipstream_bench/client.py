"""One streamed request to an OpenAI-compatible server, timed."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from slipstream_engine.errors import SetupError, first_line


@dataclass(frozen=True, kw_only=True)
class Answer:
    """Times are seconds from sending. Counts are the server's own, never a tokenizer's."""

    first_token: float
    last_token: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


class RequestFailed(Exception):
    pass


class _Choice(msgspec.Struct):
    text: str | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_CHUNKS = msgspec.json.Decoder(_Chunk)


def api_root(base_url: str) -> str:
    """Takes a server's address with or without its scheme and its /v1."""
    url = base_url if "://" in base_url else f"http://{base_url}"
    return url.rstrip("/").removesuffix("/v1") + "/v1"


async def list_models(session: aiohttp.ClientSession, root: str) -> list[dict[str, Any]]:
    try:
        async with session.get(f"{root}/models") as response:
            await _check_status(response)
            models: list[dict[str, Any]] = (await response.json(content_type=None))["data"]
            return [model for model in models if isinstance(model["id"], str)]
    except (RequestFailed, aiohttp.ClientError, TimeoutError) as error:
        raise SetupError(f"cannot read {root}/models: {first_line(error)}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{root}/models did not answer with OpenAI's list of models") from error


async def complete(session: aiohttp.ClientSession, root: str, body: dict[str, Any]) -> Answer:
    data = msgspec.json.encode(body | {"stream": True, "stream_options": {"include_usage": True}})
    first_token = last_token = usage = None
    sent = time.perf_counter()
    try:
        async with session.post(f"{root}/completions", data=data) as response:
            await _check_status(response)
            async for chunk in _chunks(response):
                if chunk.error:
                    raise RequestFailed(f"the stream ended in an error: {_message(chunk.error)}")
                usage = chunk.usage or usage
                # A chunk with neither text nor an ending, such as an opening one, is no token.
                for choice in chunk.choices or ():
                    if first_token is None and (choice.text or choice.finish_reason):
                        first_token = time.perf_counter() - sent
                    if choice.finish_reason:
                        last_token = time.perf_counter() - sent
    except TimeoutError as error:
        raise RequestFailed(
            f"no whole answer in {session.timeout.total:g} s; see --timeout"
        ) from error
    except (aiohttp.ClientError, msgspec.DecodeError) as error:
        raise RequestFailed(first_line(error)) from error
    if first_token is None or last_token is None:
        raise RequestFailed("the stream broke off before a finish reason")
    if usage is None:
        raise RequestFailed("the server sent no usage, so its tokens cannot be counted")
    details = usage.prompt_tokens_details or _PromptDetails()
    return Answer(
        first_token=first_token,
        last_token=last_token,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=details.cached_tokens or 0,
        output_tokens=usage.completion_tokens,
    )


async def _chunks(response: aiohttp.ClientResponse) -> AsyncIterator[_Chunk]:
    async for line in response.content:
        field, _, value = line.partition(b":")
        if field == b"data" and value.strip() not in (b"", b"[DONE]"):
            yield _CHUNKS.decode(value)


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = await response.text(errors="replace")
        try:
            text = _message(msgspec.json.decode(text)["error"])
        except (msgspec.DecodeError, KeyError, TypeError):
            text = text[:200]
        raise RequestFailed(f"HTTP {response.status}: {text}")


def _message(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)
