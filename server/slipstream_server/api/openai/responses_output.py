"""Parsed output as the Responses API's output items, and the events that build them."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Literal

from slipstream_server.api.json_responses import Json
from slipstream_server.api.openai.custom_calls import CustomCall
from slipstream_server.api.openai.tools import Offer
from slipstream_server.text.tools.types import (
    CallArguments,
    CallStart,
    Content,
    Piece,
    Reasoning,
    is_json,
)

Status = Literal["in_progress", "completed", "incomplete"]


class _Item:
    """One item, whose text grows."""

    def __init__(self, first: Piece, index: int, called: Offer | None) -> None:
        self.first = first
        self._called = called
        self._index = index
        self._fragments: list[str] = []
        match first:
            case CustomCall():
                prefix, self._stream = "ctc", "custom_tool_call_input"
            case CallStart():
                prefix, self._stream = "fc", "function_call_arguments"
            case Reasoning():
                prefix, self._stream = "rs", "reasoning_text"
            case _:
                prefix, self._stream = "msg", "output_text"
        self._id = f"{prefix}_{uuid.uuid4().hex}"

    def open(self) -> Iterator[Json]:
        yield self._item_event("added", self.json("in_progress"))
        if not isinstance(self.first, CallStart):
            yield self._event("content_part.added", part=self._part())

    def add(self, text: str) -> Json:
        self._fragments.append(text)
        return self._text_event("delta", delta=text)

    def close(self, status: Status) -> Iterator[Json]:
        if isinstance(self.first, CustomCall):
            yield self._text_event("done", input=self.text())
        elif self._called:
            yield self._text_event("done", name=self._called.name, arguments=self.text())
        else:
            yield self._text_event("done", text=self.text())
            yield self._event("content_part.done", part=self._part())
        yield self._item_event("done", self.json(status))

    def json(self, status: Status) -> Json:
        item = {"id": self._id, "status": status}
        if isinstance(self.first, CallStart) and (called := self._called):
            item |= {"call_id": self.first.id, "name": called.name}
            item |= {"namespace": called.namespace} if called.namespace else {}
            if called.is_custom:
                return {"type": "custom_tool_call", **item, "input": self.text()}
            return {"type": "function_call", **item, "arguments": self.text()}
        content = [] if status == "in_progress" else [self._part()]
        if isinstance(self.first, Reasoning):
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def text(self) -> str:
        return "".join(self._fragments)

    def _part(self) -> Json:
        part: Json = {"type": self._stream, "text": self.text()}
        return part | {"annotations": []} if isinstance(self.first, Content) else part

    def _item_event(self, step: str, item: Json) -> Json:
        return {"type": f"response.output_item.{step}", "output_index": self._index, "item": item}

    def _text_event(self, step: str, **keys: object) -> Json:
        event = self._event(f"{self._stream}.{step}", **keys)
        return event | {"logprobs": []} if isinstance(self.first, Content) else event

    def _event(self, kind: str, **keys: object) -> Json:
        place = {"item_id": self._id, "output_index": self._index}
        part = {} if isinstance(self.first, CallStart) else {"content_index": 0}
        return {"type": f"response.{kind}", **place, **part, **keys}


class OutputItems:
    """Each method returns the events that tell a client of the change."""

    def __init__(self, offers: Sequence[Offer]) -> None:
        self._offers = {offer.tool.name: offer for offer in offers}
        self._closed: list[Json] = []
        self._open: _Item | None = None

    def add(self, piece: Piece) -> list[Json]:
        events, item = [], self._open
        continued = CallStart if isinstance(piece, CallArguments) else type(piece)
        if item is None or isinstance(piece, CallStart) or not isinstance(item.first, continued):
            events += self.close("completed")
            called = self._offers[piece.name] if isinstance(piece, CallStart) else None
            item = self._open = _Item(piece, len(self._closed), called)
            events += item.open()
        if isinstance(piece, CustomCall):
            events.append(item.add(piece.input))
        elif not isinstance(piece, CallStart) and piece.text:
            events.append(item.add(piece.text))
        return events

    def close(self, status: Status) -> list[Json]:
        """Ends the last item."""
        item, self._open = self._open, None
        if item is None:
            return []
        # Agents run a completed call. A custom one's input is plain text.
        if type(item.first) is CallStart and not is_json(item.text()):
            status = "incomplete"
        self._closed.append(item.json(status))
        return list(item.close(status))

    def items(self) -> list[Json]:
        return self._closed + ([self._open.json("incomplete")] if self._open else [])
