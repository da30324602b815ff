"""What `LLM` gives back."""

from dataclasses import dataclass
from typing import Any, Literal

from slipstream_server.service.generation import Delta
from slipstream_server.text.tools.answer_reader import AnswerReader
from slipstream_server.text.tools.types import CallArguments, CallStart, Content, Reasoning


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text, which a token limit may have cut short.


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # Those of the prompt that were not computed again.
    completion_tokens: int


@dataclass(frozen=True, kw_only=True)
class Result:
    """One answer to one prompt."""

    text: str  # Without the reasoning, the calls or what stopped it.
    token_ids: list[int]  # All that were generated.
    finish_reason: Literal["stop", "length", "tool_calls"]
    logprobs: list[float]  # One for each token, or none if they were not asked for.
    top_logprobs: list[dict[int, float]]  # Likewise. By token id, most likely first.
    reasoning: str
    tool_calls: list[ToolCall]
    usage: Usage

    @property
    def message(self) -> dict[str, Any]:
        """The answer as a conversation's next message."""
        calls = [
            {"id": x.id, "type": "function", "function": {"name": x.name, "arguments": x.arguments}}
            for x in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in extras.items() if v}


def result_of(answer: Delta, reader: AnswerReader, prompt_tokens: int) -> Result:
    """From a choice's joined deltas."""
    assert answer.finish_reason and answer.prompt
    pieces = reader.add(answer.text, final=True)
    fragments = [piece for piece in pieces if isinstance(piece, CallArguments)]
    calls = [
        ToolCall(
            id=start.id,
            name=start.name,
            arguments="".join(each.text for each in fragments if each.index == start.index),
        )
        for start in pieces
        if isinstance(start, CallStart)
    ]
    return Result(
        text="".join(piece.text for piece in pieces if isinstance(piece, Content)),
        token_ids=list(answer.tokens),
        finish_reason=reader.finish_reason(answer.finish_reason),
        logprobs=[entry.chosen for entry in answer.logprobs],
        top_logprobs=[dict(entry.top) for entry in answer.logprobs],
        reasoning="".join(piece.text for piece in pieces if isinstance(piece, Reasoning)),
        tool_calls=calls,
        usage=Usage(
            prompt_tokens=prompt_tokens,
            cached_tokens=answer.prompt.cached_tokens,
            completion_tokens=len(answer.tokens),
        ),
    )
