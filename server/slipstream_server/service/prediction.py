"""OpenAI's `prediction`: the answer that a client expects, which speculation takes as a draft."""

from typing import Any, Literal

from pydantic import Field, field_validator

from slipstream_server.service.request_model import RequestModel


class _TextPart(RequestModel):
    type: Literal["text"]
    text: str


class Prediction(RequestModel):
    type: Literal["content"] = "content"
    content: list[_TextPart] = Field(fail_fast=True)

    @field_validator("content", mode="before")
    @classmethod
    def _one_part_or_many(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content)
