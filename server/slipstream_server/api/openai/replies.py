"""Formats deltas as OpenAI's JSON, for completions and for chat."""

import abc
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import msgspec

from slipstream_engine.contract import Logprobs
from slipstream_server.api.json_responses import Json
from slipstream_server.api.openai.custom_calls import CustomCall, CustomCalls
from slipstream_server.api.openai.tools import Offer
from slipstream_server.service.deltas import TokenDelta
from slipstream_server.service.generation import TokenUsage
from slipstream_server.text.tokenizers.base import Tokenizer
from slipstream_server.text.tokenizers.detokenizer import Detokenizer
from slipstream_server.text.tools.output_parser import OutputParser
from slipstream_server.text.tools.types import CallArguments, CallStart, Content, Piece, Reasoning

# JSON has no infinity. This is what OpenAI sends for a token that cannot occur.
_LOWEST_LOGPROB = -9999.0


class Formatter(abc.ABC):
    """Formats one reply. A reply that is not streamed has one delta for each choice."""

    def __init__(self, id_prefix: str, kind: str, model: str, *, token_ids: bool) -> None:
        identifier, created = f"{id_prefix}-{uuid.uuid4().hex}", int(time.time())
        # The keys that the reply, or each chunk of it, starts with.
        self.envelope = {"id": identifier, "object": kind, "created": created, "model": model}
        self.opening: Json = {}  # More such keys, which in a stream only the first chunk has.
        self.token_ids = token_ids  # If so, a token that adds no text must be sent too.
        self.echoes = False  # Whether the reply repeats its prompts, or scores them.

    @abc.abstractmethod
    def choice(self, delta: TokenDelta) -> Json:
        """The delta as an item of `choices`. It is empty if there is nothing to send yet."""


class CompletionFormatter(Formatter):
    def __init__(
        self,
        model: str,
        tokenizer: Tokenizer,
        prompts: Sequence[tuple[str | None, Sequence[int]]],  # Each choice's text, if any, and ids.
        *,
        echo: bool,
        logprobs: int | None,
        token_ids: bool,
        prompt_logprobs: int | None,
        skip_special_tokens: bool,
    ) -> None:
        super().__init__("cmpl", "text_completion", model, token_ids=token_ids)
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._echo = echo
        self.echoes = echo or token_ids or prompt_logprobs is not None
        self._logprobs = logprobs
        self._prompt_logprobs = prompt_logprobs
        # For text_offset: each choice's text so far, measured token by token.
        self._lengths = [0] * len(prompts)
        self._measures = [
            Detokenizer(tokenizer, starts_text=False, keep_special=not skip_special_tokens)
            for _ in prompts
        ]

    def choice(self, delta: TokenDelta) -> Json:
        text = delta.text
        scored: list[tuple[int, Logprobs | None]] = []
        offsets: list[int] = []
        if self._echo and delta.prompt:
            given, ids = self._prompts[delta.choice]
            decoded, offsets = self._decode_prompt(ids, given)
            text = (given or decoded) + text
            self._lengths[delta.choice] = len(given or decoded)
            scored += _aligned(ids, delta.prompt.logprobs)
        logprobs = None
        if self._logprobs is not None:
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
        choice: Json = {
            "index": delta.choice,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }
        if self.token_ids:
            choice["prompt_token_ids"] = self._prompts[delta.choice][1] if delta.prompt else None
            choice["token_ids"] = delta.tokens
        if self._prompt_logprobs is not None and delta.prompt:
            choice["prompt_logprobs"] = _prompt_logprobs_json(
                self._tokenizer,
                self._prompts[delta.choice][1],
                delta.prompt.logprobs,
                self._prompt_logprobs,
            )
        return choice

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
        for candidate, logprob in (*entry.top[: self._logprobs], (token, entry.chosen)):
            top.setdefault(_token_text(self._tokenizer, candidate), _finite(logprob))
        return top


class ChatFormatter(Formatter):
    def __init__(
        self,
        model: str,
        tokenizer: Tokenizer,
        new_parser: Callable[[], OutputParser],
        offers: Sequence[Offer],
        *,
        stream: bool,
        logprobs: bool,
        prompt: Sequence[int],
        token_ids: bool,
        prompt_logprobs: int | None,
    ) -> None:
        kind = "chat.completion.chunk" if stream else "chat.completion"
        super().__init__("chatcmpl", kind, model, token_ids=token_ids)
        if self.token_ids:
            self.opening["prompt_token_ids"] = prompt
        self.echoes = prompt_logprobs is not None
        self._prompt = prompt
        self._prompt_logprobs = prompt_logprobs
        self._tokenizer = tokenizer
        self._parsers: dict[int, OutputParser] = defaultdict(new_parser)
        self._custom_calls: dict[int, CustomCalls] = defaultdict(lambda: CustomCalls(offers))
        self._stream = stream
        self._logprobs = logprobs

    def choice(self, delta: TokenDelta) -> Json:
        parser, finish = self._parsers[delta.choice], delta.finish_reason
        if self._prompt_logprobs is not None and delta.prompt and delta.choice == 0:
            self.opening["prompt_logprobs"] = _prompt_logprobs_json(
                self._tokenizer, self._prompt, delta.prompt.logprobs, self._prompt_logprobs
            )
        # The role goes with the first token. Benchmarks would time an earlier chunk as a token.
        message: Json = {"role": "assistant"} if delta.prompt else {}
        pieces = parser.add(delta.text, finish)
        pieces = self._custom_calls[delta.choice].convert(pieces, final=finish is not None)
        message |= message_json(pieces, stream=self._stream)
        # vLLM has renamed this field, and clients read either name.
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]
        if finish and not parser.call_count:
            message.setdefault("content", "")
        if not self._stream:
            message = {"role": "assistant", "content": None, "refusal": None} | message
        logprobs = None
        if self._logprobs:
            content = [self._scored(*x) for x in zip(delta.tokens, delta.logprobs, strict=True)]
            logprobs = {"content": content, "refusal": None}
        if not (message or logprobs or finish or self.token_ids):
            return {}
        choice: Json = {
            "index": delta.choice,
            "delta" if self._stream else "message": message,
            "logprobs": logprobs,
            "finish_reason": finish and parser.finish_reason(finish),
        }
        return choice | {"token_ids": delta.tokens} if self.token_ids else choice

    def _scored(self, token: int, entry: Logprobs) -> msgspec.Raw:
        """It is encoded at once, since its dicts would take five times the memory."""
        top = {"top_logprobs": [self._entry(*candidate) for candidate in entry.top]}
        return msgspec.Raw(msgspec.json.encode(self._entry(token, entry.chosen) | top))

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": _token_text(self._tokenizer, token),
            "logprob": _finite(logprob),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


def message_json(pieces: list[Piece], *, stream: bool) -> Json:
    """Parsed output as the keys of a chat message, or of a streamed delta of one."""
    message: Json = {}
    calls: dict[int, Json] = {}  # Clients expect each call at most once in a chunk.
    for piece in pieces:
        match piece:
            case Reasoning(text):
                message["reasoning_content"] = message.get("reasoning_content", "") + text
            case Content(text):
                message["content"] = message.get("content", "") + text
            case CustomCall(index, identifier, name, text):
                custom = {"name": name, "input": text}
                calls[index] = {"id": identifier, "type": "custom", "custom": custom}
            case CallStart(index, identifier, name):
                function = {"name": name, "arguments": ""}
                calls[index] = {"id": identifier, "type": "function", "function": function}
            case CallArguments(index, text):
                call = calls.setdefault(index, {"function": {"arguments": ""}})
                call["function"]["arguments"] += text
    listed = [{"index": at} | call if stream else call for at, call in calls.items()]
    return message | {"tool_calls": listed} if listed else message


def usage_json(usage: TokenUsage) -> Json:
    counts: Json = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    if usage.has_prediction:
        counts["completion_tokens_details"] = {
            "accepted_prediction_tokens": usage.accepted_prediction_tokens,
            "rejected_prediction_tokens": usage.rejected_prediction_tokens,
        }
    return counts


def _aligned(
    prompt: Sequence[int], scored: Sequence[Logprobs]
) -> Iterator[tuple[int, Logprobs | None]]:
    """Each token with its logprobs. The scored ones are the last."""
    return zip(prompt, [*[None] * (len(prompt) - len(scored)), *scored], strict=True)


def _prompt_logprobs_json(
    tokenizer: Tokenizer, prompt: Sequence[int], scored: Sequence[Logprobs], alternatives: int
) -> msgspec.Raw:
    """In vLLM's shape. A token's rank is known only if it is among the alternatives."""

    def described(token: int, logprob: float, rank: int | None) -> Json:
        text = _token_text(tokenizer, token)
        return {"logprob": _finite(logprob), "rank": rank, "decoded_token": text}

    def position(token: int, entry: Logprobs | None) -> bytes:
        if entry is None:
            return b"null"
        found = {token: described(token, entry.chosen, None)}  # Clients expect it to come first.
        for rank, (other, logprob) in enumerate(entry.top[:alternatives], 1):
            found[other] = described(other, logprob, rank)
        return msgspec.json.encode(found)  # At once, since dicts take five times the memory.

    return msgspec.Raw(b"[%s]" % b",".join(position(*x) for x in _aligned(prompt, scored)))


def _token_text(tokenizer: Tokenizer, token: int) -> str:
    """A partial character is written as its bytes, so that different tokens stay different keys."""
    raw = tokenizer.token_bytes(token)
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)
