"""Parsed output as a message's content blocks, and the events that build them."""

import contextlib
from collections.abc import Iterator

import pydantic_core

from slipstream_server.api.json_responses import Json
from slipstream_server.text.tools.types import CallArguments, CallStart, Piece, Reasoning

# Clients drop a thinking block that has no signature. This server verifies none.
_SIGNATURE = "c2xpcHN0cmVhbQ=="


class ContentBlocks:
    """`add` and `close` yield the events that tell a client of the change."""

    def __init__(self, *, shows_thinking: bool) -> None:
        self._shows_thinking = shows_thinking
        self._blocks: list[tuple[Piece, list[str]]] = []  # Each has its first piece, and its text.

    def __len__(self) -> int:
        return len(self._blocks)

    def add(self, piece: Piece) -> Iterator[Json]:
        goes_on = self._blocks and type(self._blocks[-1][0]) is type(piece)
        if isinstance(piece, CallStart) or not (goes_on or isinstance(piece, CallArguments)):
            yield from self.close()
            self._blocks.append((piece, []))
            yield self._event("start", content_block=_block(piece, "", signature=""))
        if isinstance(piece, CallStart) or (
            isinstance(piece, Reasoning) and not self._shows_thinking
        ):
            return
        self._blocks[-1][1].append(piece.text)
        match piece:
            case CallArguments():
                delta = {"type": "input_json_delta", "partial_json": piece.text}
            case Reasoning():
                delta = {"type": "thinking_delta", "thinking": piece.text}
            case _:
                delta = {"type": "text_delta", "text": piece.text}
        yield self._event("delta", delta=delta)

    def close(self) -> Iterator[Json]:
        """Ends the last block, if there is one."""
        if self._blocks:
            if isinstance(self._blocks[-1][0], Reasoning):
                yield self._event(
                    "delta", delta={"type": "signature_delta", "signature": _SIGNATURE}
                )
            yield self._event("stop")

    def content(self) -> list[Json]:
        return [_block(first, "".join(texts), _SIGNATURE) for first, texts in self._blocks]

    def _event(self, step: str, **keys: Json) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._blocks) - 1, **keys}


def _block(first: Piece, text: str, signature: str) -> Json:
    if isinstance(first, CallStart):
        return {"type": "tool_use", "id": first.id, "name": first.name, "input": _input(text)}
    if isinstance(first, Reasoning):
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "text", "text": text}


def _input(arguments: str) -> Json:
    """Of a call that was cut short, the values that are whole, as a client makes of a stream."""
    with contextlib.suppress(ValueError):
        found = pydantic_core.from_json(arguments, allow_partial=True, allow_inf_nan=False)
        if isinstance(found, dict):
            return found
    return {}
