"""A custom tool takes plain text, which the model writes as the one argument of a function."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

import pydantic_core

from slipstream_server.api.openai.tools import CUSTOM_INPUT, Offer
from slipstream_server.text.tools.types import CallArguments, CallStart, Piece


@dataclass(frozen=True)
class CustomCall(CallStart):
    """A whole call. No arguments follow it."""

    input: str


def as_arguments(text: str) -> str:
    """An earlier call's input, as the model wrote it."""
    return json.dumps({CUSTOM_INPUT: text}, ensure_ascii=False)


class CustomCalls:
    """Holds back each call of a custom tool in one answer, until its arguments have ended."""

    def __init__(self, offers: Sequence[Offer]) -> None:
        self._names = {offer.tool.name for offer in offers if offer.is_custom}
        self._held: CallStart | None = None
        self._fragments: list[str] = []

    def convert(self, pieces: list[Piece], *, final: bool) -> list[Piece]:
        if not self._names:
            return pieces
        converted: list[Piece] = []
        for piece in pieces:
            if self._held and isinstance(piece, CallArguments):
                self._fragments.append(piece.text)
                continue
            converted += self._release()
            if isinstance(piece, CallStart) and piece.name in self._names:
                self._held = piece
            else:
                converted.append(piece)
        return converted + self._release() if final else converted

    def _release(self) -> list[Piece]:
        call, text, self._held, self._fragments = self._held, "".join(self._fragments), None, []
        if call is None:
            return []
        # A grammar holds the arguments to their schema, but a length limit may cut them short.
        with contextlib.suppress(ValueError):
            arguments = pydantic_core.from_json(text, allow_partial="trailing-strings")
            text = str(arguments.get(CUSTOM_INPUT, ""))
        return [CustomCall(call.index, call.id, call.name, text)]
