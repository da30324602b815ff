"""What `LLM` gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal

from slipstream_server.api.openai.replies import message_json
from slipstream_server.service.deltas import TokenDelta
from slipstream_server.text.tools.output_parser import OutputParser


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text, which a token limit may have cut short.


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # Prompt tokens that came from the prefix cache.
    completion_tokens: int


@dataclass(frozen=True, kw_only=True)
class Result:
    """One answer to one prompt."""

    text: str  # Without the reasoning, the tool calls or the stop string.
    token_ids: list[int]  # All that were generated.
    finish_reason: Literal["stop", "length", "tool_calls"]
    logprobs: list[float]  # One for each token, or none if they were not asked for.
    top_logprobs: list[dict[int, float]]  # Likewise. By token id, most likely first.
    reasoning: str
    tool_calls: list[ToolCall]
    usage: Usage
    weights_version: int = 0  # The number of updates before the weights that made it.
    prompt_token_ids: list[int] = field(default_factory=list)
    # If they were asked for, one for each of prompt_token_ids[prompt_logprobs_start:].
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top_logprobs: list[dict[int, float]] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The answer as a conversation's next message."""
        calls = [
            {"id": x.id, "type": "function", "function": {"name": x.name, "arguments": x.arguments}}
            for x in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in extras.items() if v}


def result_of(answer: TokenDelta, parser: OutputParser, prompt: list[int], version: int) -> Result:
    """`answer` is all of one choice's deltas, joined."""
    assert answer.finish_reason and answer.prompt
    message = message_json(parser.add(answer.text, answer.finish_reason), stream=False)
    return Result(
        text=message.get("content", ""),
        token_ids=list(answer.tokens),
        finish_reason=parser.finish_reason(answer.finish_reason),
        logprobs=[entry.chosen for entry in answer.logprobs],
        top_logprobs=[dict(entry.top) for entry in answer.logprobs],
        reasoning=message.get("reasoning_content", ""),
        tool_calls=[ToolCall(id=x["id"], **x["function"]) for x in message.get("tool_calls", ())],
        usage=Usage(
            prompt_tokens=len(prompt),
            cached_tokens=answer.prompt.cached_tokens,
            completion_tokens=len(answer.tokens),
        ),
        weights_version=version,
        prompt_token_ids=list(prompt),
        prompt_logprobs=[entry.chosen for entry in answer.prompt.logprobs],
        prompt_top_logprobs=[dict(entry.top) for entry in answer.prompt.logprobs],
    )
