"""Streamed requests to an OpenAI-compatible server."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from slipstream_bench.load.client import (
    KEY_ADVICE,
    LoadMessage,
    RequestFailed,
    ServedModel,
    Stream,
    TokenCounts,
    Tools,
    check_choices,
    joined,
)
from slipstream_bench.load.draft_counts import DraftCounts, draft_counts_in
from slipstream_bench.load.workload import Workload
from slipstream_engine.errors import SetupError, first_line

_LIST_SECONDS = 30
_METRICS_SECONDS = 5
# aiohttp refuses a line of twice this size. A server may send a whole answer as one event.
_BUFFER_BYTES = 2**24


class _Delta(msgspec.Struct):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    index: int | None = None
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def content(self) -> str | None:
        delta = self.delta
        return (delta.content or delta.reasoning_content or delta.reasoning) if delta else self.text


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


@contextlib.asynccontextmanager
async def connect(url: str, workload: Workload, key: str | None) -> AsyncIterator["OpenAiClient"]:
    headers = {"Content-Type": "application/json"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    address = url if "://" in url else f"http://{url}"
    async with aiohttp.ClientSession(
        # aiohttp's default limit would cap the concurrency at 100. Connections are not reused,
        # since one that the server has meanwhile closed would count as a failed request.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(),
        headers=headers,
        read_bufsize=_BUFFER_BYTES,
    ) as session:
        yield OpenAiClient(session, address.rstrip("/").removesuffix("/v1") + "/v1", workload)


class OpenAiClient:
    def __init__(self, session: aiohttp.ClientSession, root: str, workload: Workload) -> None:
        self._session = session
        self._root = root
        self._chats = workload.api == "chat"
        self._n = workload.n
        self._settings: dict[str, Any] = {
            **workload.request_settings,
            **({"n": workload.n} if workload.n > 1 else {}),
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    async def describe(self, model: str | None) -> ServedModel:
        url, timeout = f"{self._root}/models", aiohttp.ClientTimeout(total=_LIST_SECONDS)
        try:
            async with self._session.get(url, timeout=timeout, allow_redirects=False) as response:
                entries = []
                if not (model and response.status == 404):  # Not every server has a list.
                    await _check_status(response)
                    entries = (await response.json(content_type=None))["data"]
                listed = [ServedModel.from_entry(x) for x in entries if isinstance(x["id"], str)]
        except aiohttp.InvalidURL as error:
            raise SetupError(f"{url} is no valid address") from error
        except aiohttp.ClientResponseError as error:
            raise SetupError(f"{url} does not speak HTTP/1; for gRPC, write grpc://") from error
        except (RequestFailed, aiohttp.ClientError, TimeoutError) as error:
            raise SetupError(f"cannot read {url}: {first_line(error)}") from error
        except (ValueError, KeyError, TypeError) as error:
            raise SetupError(f"{url} did not answer with OpenAI's list of models") from error
        if not (model or listed):
            raise SetupError("the server lists no model; name one with --model")
        unlisted = ServedModel(model or "", "server", {})
        served = next((each for each in listed if model in (None, each.model_id)), unlisted)
        self._settings["model"] = served.model_id
        return served

    async def draft_counts(self) -> DraftCounts | None:
        url = self._root.removesuffix("v1") + "metrics"
        timeout = aiohttp.ClientTimeout(total=_METRICS_SECONDS)
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self._session.get(url, timeout=timeout, allow_redirects=False) as response:
                if response.status == 200:
                    return draft_counts_in(await response.text(errors="replace"))
        return None

    async def send(
        self,
        messages: Sequence[LoadMessage],
        max_tokens: int,
        stream: Stream,
        tools: Tools = (),
        adapter: str | None = None,
    ) -> TokenCounts:
        body = self._settings | {"max_tokens": max_tokens} | ({"model": adapter} if adapter else {})
        if self._chats:
            body["messages"] = [{"role": x.role, "content": x.content, **x.more} for x in messages]
            body |= {"tools": tools} if tools else {}
        else:
            body["prompt"] = joined(messages)
        url = f"{self._root}/{'chat/' * self._chats}completions"
        data = msgspec.json.encode(body)
        try:
            # A redirect would take the key and the prompts to a server that the user did not name.
            async with self._session.post(url, data=data, allow_redirects=False) as response:
                await _check_status(response)
                return await _read(response, stream.choices(self._n))
        except aiohttp.ClientError as error:
            raise RequestFailed("connection", first_line(error)) from error
        except (msgspec.DecodeError, RecursionError, ValueError, HttpProcessingError) as error:
            raise RequestFailed("unreadable event", first_line(error)) from error


async def _read(response: aiohttp.ClientResponse, streams: Sequence[Stream]) -> TokenCounts:
    usage, opened, finished = None, [False] * len(streams), [False] * len(streams)
    async for line in response.content:
        # A line without its ending was cut off, and is reported as a broken stream below.
        is_event = line.startswith(b"data:") and line.endswith(b"\n")
        if not is_event or (data := line[5:].strip()) in (b"", b"[DONE]"):
            continue
        if (chunk := _CHUNKS.decode(data)).error:
            raise RequestFailed("error in the stream", _message(chunk.error))
        usage = chunk.usage or usage
        for choice in chunk.choices or ():
            if (ending := choice.finish_reason) in ("error", "abort"):
                raise RequestFailed("error in the stream", f"it ended in {ending}")
            at = (choice.index or 0) if len(streams) > 1 else 0
            if not 0 <= at < len(streams):
                raise RequestFailed("unreadable event", f"it is for choice {at} of {len(streams)}")
            # A special token has no text, but is still timed. A chat's opening chunk, which has
            # only the role, is not a token, and neither is an empty chunk after the end.
            is_opening = not (opened[at] or ending) and choice.delta and choice.delta.role
            if (text := choice.content) or not (finished[at] or is_opening):
                streams[at].add(text or "")
            opened[at] = True
            if ending:
                finished[at], streams[at].reached_limit = True, ending == "length"
    if usage:  # Without it, the stream may just have broken off.
        check_choices(streams)
    if not all(finished):
        raise RequestFailed("broken stream", "it broke off before a finish reason")
    if usage is None:
        raise RequestFailed("no usage", "the server sent none, so its tokens cannot be counted")
    details = usage.prompt_tokens_details or _PromptDetails()
    return TokenCounts(usage.prompt_tokens, details.cached_tokens, usage.completion_tokens)


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = await response.text(errors="replace")
        try:
            text = _message(msgspec.json.decode(text)["error"])
        except (msgspec.DecodeError, KeyError, TypeError):
            text = text[:200]
        if response.status == 401:
            text = f"{KEY_ADVICE}. It says: {text}"
        elif 300 <= response.status < 400:
            place = response.headers.get("Location")
            text = f"it redirects to {place}; if you mean that server, give its address"
        raise RequestFailed(f"HTTP {response.status}", text)


def _message(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)
