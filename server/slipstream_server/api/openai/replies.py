"""Deltas in OpenAI's JSON, for completions and for chat."""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from slipstream_engine.contract import Logprobs
from slipstream_server.service.generation import Delta, TokenUsage
from slipstream_server.text.tokenizers.detokenizer import Detokenizer
from slipstream_server.text.tokenizers.tokenizer import Tokenizer
from slipstream_server.text.tools.answer_reader import AnswerReader
from slipstream_server.text.tools.types import CallArguments, CallStart, Content, Piece, Reasoning

Json = dict[str, Any]

# JSON has no infinity. This is what OpenAI sends for a token that cannot occur.
_LOWEST_LOGPROB = -9999.0


class Format(Protocol):
    """One reply's format. A whole reply is rendered as one delta for each choice."""

    @property
    def envelope(self) -> Json:
        """The keys that the reply, or each chunk of it, starts with."""

    def choice(self, delta: Delta) -> Json:
        """Empty if there is nothing to send yet."""

    def echoed_tokens(self, delta: Delta) -> int:
        """How much of the prompt `choice` would go through."""


class CompletionFormat:
    def __init__(
        self,
        model: str,
        tokenizer: Tokenizer,
        prompts: Sequence[tuple[str | None, Sequence[int]]],  # Each choice's text, if any, and ids.
        *,
        echo: bool,
        logprobs: bool,
    ) -> None:
        self.envelope = _envelope("cmpl", "text_completion", model)
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._echo = echo
        self._logprobs = logprobs
        # For text_offset: each choice's text so far, measured token by token.
        self._lengths = [0] * len(prompts)
        self._measures = [Detokenizer(tokenizer, starts_text=False) for _ in prompts]

    def choice(self, delta: Delta) -> Json:
        text = delta.text
        scored: list[tuple[int, Logprobs | None]] = []
        offsets: list[int] = []
        if self._echo and delta.prompt:
            given, ids = self._prompts[delta.choice]
            decoded, offsets = self._decode_prompt(ids, given)
            text = (given or decoded) + text
            self._lengths[delta.choice] = len(given or decoded)
            scored += zip(ids, (None, *delta.prompt.logprobs), strict=False)
        logprobs = None
        if self._logprobs:
            scored += zip(delta.tokens, delta.logprobs, strict=True)
            for token in delta.tokens:
                offsets.append(self._lengths[delta.choice])
                self._lengths[delta.choice] += len(self._measures[delta.choice].add(token))
            logprobs = {
                "tokens": [_token_text(self._tokenizer, token) for token, _ in scored],
                "token_logprobs": [entry and _finite(entry.chosen) for _, entry in scored],
                "top_logprobs": [entry and self._top(token, entry) for token, entry in scored],
                "text_offset": offsets,
            }
        return {
            "index": delta.choice,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }

    def echoed_tokens(self, delta: Delta) -> int:
        return len(self._prompts[delta.choice][1]) if self._echo and delta.prompt else 0

    def _decode_prompt(self, ids: Sequence[int], given: str | None) -> tuple[str, list[int]]:
        """The text of the ids, and where each starts in it."""
        detokenizer = Detokenizer(self._tokenizer, starts_text=True, keep_special=True)
        text, offsets = "", []
        for token in ids:
            offsets.append(len(text))
            piece = detokenizer.add(token)
            # The tokenizer may have added a special token that the given text does not have.
            added = given and self._tokenizer.is_special(token)
            if not added or (given or "").startswith(piece, len(text)):
                text += piece
        return text + detokenizer.flush(), offsets

    def _top(self, token: int, entry: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for candidate, logprob in (*entry.top, (token, entry.chosen)):
            top.setdefault(_token_text(self._tokenizer, candidate), _finite(logprob))
        return top


class ChatFormat:
    def __init__(
        self,
        model: str,
        tokenizer: Tokenizer,
        new_reader: Callable[[], AnswerReader],
        *,
        stream: bool,
        logprobs: bool,
    ) -> None:
        kind = "chat.completion.chunk" if stream else "chat.completion"
        self.envelope = _envelope("chatcmpl", kind, model)
        self._tokenizer = tokenizer
        self._readers: dict[int, AnswerReader] = defaultdict(new_reader)
        self._stream = stream
        self._logprobs = logprobs

    def choice(self, delta: Delta) -> Json:
        reader, finish = self._readers[delta.choice], delta.finish_reason
        # The role goes with the first token. Sent earlier, benchmarks would time it as one.
        message: Json = {"role": "assistant"} if delta.prompt else {}
        message |= self._message(reader.add(delta.text, final=finish is not None))
        if finish and not reader.call_count:
            message.setdefault("content", "")
        if not self._stream:
            message = {"role": "assistant", "content": None, "refusal": None} | message
        logprobs = None
        if self._logprobs:
            content = [
                self._entry(token, entry.chosen)
                | {"top_logprobs": [self._entry(*candidate) for candidate in entry.top]}
                for token, entry in zip(delta.tokens, delta.logprobs, strict=True)
            ]
            logprobs = {"content": content, "refusal": None}
        if not (message or logprobs or finish):
            return {}
        return {
            "index": delta.choice,
            "delta" if self._stream else "message": message,
            "logprobs": logprobs,
            "finish_reason": finish and reader.finish_reason(finish),
        }

    def echoed_tokens(self, delta: Delta) -> int:
        return 0

    def _message(self, pieces: list[Piece]) -> Json:
        message: Json = {}
        calls: dict[int, Json] = {}  # Clients expect a call once in a chunk.
        for piece in pieces:
            match piece:
                case Reasoning(text):
                    message["reasoning_content"] = message.get("reasoning_content", "") + text
                case Content(text):
                    message["content"] = message.get("content", "") + text
                case CallStart(index, identifier, name):
                    function = {"name": name, "arguments": ""}
                    calls[index] = {"id": identifier, "type": "function", "function": function}
                case CallArguments(index, text):
                    call = calls.setdefault(index, {"function": {"arguments": ""}})
                    call["function"]["arguments"] += text
        listed = [{"index": at} | call if self._stream else call for at, call in calls.items()]
        return message | {"tool_calls": listed} if listed else message

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": _token_text(self._tokenizer, token),
            "logprob": _finite(logprob),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


def usage_json(usage: TokenUsage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _envelope(prefix: str, kind: str, model: str) -> Json:
    identifier = f"{prefix}-{uuid.uuid4().hex}"
    return {"id": identifier, "object": kind, "created": int(time.time()), "model": model}


def _token_text(tokenizer: Tokenizer, token: int) -> str:
    """Parts of characters are spelled as bytes, which keeps them apart as keys."""
    raw = tokenizer.token_bytes(token)
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)
