"""Deltas in OpenAI's JSON, for completions and for chat."""

import time
import uuid
from collections.abc import Sequence
from typing import Any, Protocol

from slipstream_engine.contract import Logprobs
from slipstream_server.generation import Delta, Usage
from slipstream_server.text.stream import Detokenizer
from slipstream_server.text.tokenizer import Tokenizer

Json = dict[str, Any]

# JSON has no infinity. This is what OpenAI sends for a token that cannot occur.
_LOWEST_LOGPROB = -9999.0


class Format(Protocol):
    """One reply's format. A whole reply is rendered as one delta for each choice."""

    @property
    def envelope(self) -> Json:
        """The keys that the reply, or each chunk of it, starts with."""

    def choice(self, delta: Delta) -> Json: ...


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
    def __init__(self, model: str, tokenizer: Tokenizer, *, stream: bool, logprobs: bool) -> None:
        kind = "chat.completion.chunk" if stream else "chat.completion"
        self.envelope = _envelope("chatcmpl", kind, model)
        self._key = "delta" if stream else "message"
        self._tokenizer = tokenizer
        self._logprobs = logprobs

    def choice(self, delta: Delta) -> Json:
        # The role goes with the first token. Sent earlier, benchmarks would time it as one.
        message = {"role": "assistant"} if delta.prompt else {}
        message["content"] = delta.text
        logprobs = None
        if self._logprobs:
            content = [
                self._entry(token, entry.chosen)
                | {"top_logprobs": [self._entry(*candidate) for candidate in entry.top]}
                for token, entry in zip(delta.tokens, delta.logprobs, strict=True)
            ]
            logprobs = {"content": content}
        return {
            "index": delta.choice,
            self._key: message,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": _token_text(self._tokenizer, token),
            "logprob": _finite(logprob),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


def usage_json(usage: Usage) -> Json:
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
