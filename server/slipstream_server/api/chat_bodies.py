"""What the bodies of OpenAI's and Anthropic's chat routes have in common."""

from typing import Any

from pydantic import ValidationInfo, field_validator

from slipstream_server.errors import InvalidRequest
from slipstream_server.service.sampling_params import SamplingParams
from slipstream_server.service.unknown_keys import note_ignored

MAX_MESSAGES, MAX_TOOLS = 10_000, 1024
IN_CHAT_COMPLETIONS = "/v1/chat/completions has it"


class OneAnswer(SamplingParams):
    """For a route whose reply has no place for more answers, or for a prompt's scores."""

    @field_validator("n", "prompt_logprobs", "prompt_logprobs_start")
    @classmethod
    def _fits_the_reply(cls, value: int, info: ValidationInfo) -> int:
        if (name := info.field_name) != "n" or value > 1:
            message = f"{name} is not supported: {IN_CHAT_COMPLETIONS}"
            raise InvalidRequest(message, param=name, code="unsupported")
        return value


def effort_variables(effort: str | None) -> dict[str, Any]:
    """The chat template's variables for an effort of reasoning."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def left_out(kind: str) -> str:
    """The line that stands for a tool's picture or file. What a tool returned stays in an agent's
    history, so a refusal would end the whole session."""
    note_ignored("a tool result's part of the type", kind)
    return f"[{kind} left out: you can read only text]"
